"""Words with confidences as tokens of a scoring unit, and ROVER's winning tokens as words again."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from espnet_ext.scoring.metric import UNSPACED_CHARACTER, Metric


class TokenSequence(NamedTuple):
    """`separators[i]` is the text before `tokens[i]`, which is empty inside a word."""

    tokens: Sequence[str]
    confidences: Sequence[float]
    separators: Sequence[str]


def split_words(words: Sequence[str], confidences: Sequence[float], metric: Metric) -> TokenSequence:
    """Each token has its word's confidence."""
    if metric.unit == "word":
        return TokenSequence(words, confidences, [" "] * len(words))
    tokens, token_confidences, separators = [], [], []
    for word, confidence in zip(words, confidences, strict=True):
        for separator, token in metric.split_with_separators(f" {word}"):
            tokens.append(token)
            token_confidences.append(confidence)
            separators.append(separator)
    return TokenSequence(tokens, token_confidences, separators)


def join_tokens(
    tokens: list[str], confidences: list[float], sources: Sequence[TokenSequence], metric: Metric
) -> tuple[list[str], list[float]]:
    """Words with the spacing of the `sources` that `tokens` came from, and the mean confidence of each word."""
    if metric.unit == "word":
        return tokens, confidences
    words: list[str] = []
    word_confidences: list[list[float]] = []
    for index, separator in enumerate(_vote_on_separators(tokens, sources, metric)):
        if not words or separator.startswith(" ") or _needs_space(tokens[index - 1], separator, tokens[index], metric):
            words.append("")
            word_confidences.append([])
        words[-1] += separator.lstrip(" ") + tokens[index]
        word_confidences[-1].append(confidences[index])
    return words, [fmean(values) for values in word_confidences]


def _needs_space(previous_token: str, separator: str, token: str, metric: Metric) -> bool:
    """Whether two tokens would otherwise merge into one word of a spaced script."""
    return metric.unit == "mixed" and not separator and not UNSPACED_CHARACTER.search(previous_token + token)


def _vote_on_separators(tokens: Sequence[str], sources: Sequence[TokenSequence], metric: Metric) -> list[str]:
    """The most frequent separator before each token, among the sources that have the token. Ties go to the earliest."""
    folded_tokens = [metric.fold_case(token) for token in tokens]
    votes: list[list[str]] = [[] for _ in tokens]
    for source in sources:
        alignment = Levenshtein.opcodes(folded_tokens, [metric.fold_case(token) for token in source.tokens])
        for block in alignment.as_matching_blocks():
            # The separator before a source's first token says nothing about its spacing.
            for offset in range(block.b == 0, block.size):
                votes[block.a + offset].append(source.separators[block.b + offset])
    return [Counter(separators).most_common(1)[0][0] if separators else "" for separators in votes]
