"""A hypothesis file's errors in the scoring unit and in characters, utterance by utterance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Literal

from espnet_ext.common.files import write_lines
from espnet_ext.data.table import read_table
from espnet_ext.scoring.counts import Counts, total
from espnet_ext.scoring.metric import Metric
from espnet_ext.scoring.sclite import Alignment, Pair, align, pairs_of

# `wer` is the error rate in the metric's unit, whichever that is.
Rate = Literal["wer", "cer"]
SCORE_DIRECTORIES: dict[Rate, str] = {"wer": "score_wer", "cer": "score_cer"}


def write_score(pairs: Sequence[Pair], rate: Rate, metric: Metric, directory: Path) -> None:
    """sclite's own report, and each utterance's alignment for `wer` or counts for `cer`."""
    alignments = align(pairs, metric if rate == "wer" else metric.character_metric, directory / "result.txt")
    rows = (
        f"{pair.id} {alignment.path if rate == 'wer' else ' '.join(map(str, astuple(alignment.counts)))}"
        for pair, alignment in zip(pairs, alignments, strict=True)
    )
    write_lines(directory / "utterances", rows)


def load_alignments(decode: Path) -> dict[str, Alignment]:
    return {key: Alignment(path) for key, path in read_table(decode / SCORE_DIRECTORIES["wer"] / "utterances").items()}


def count_errors(pairs: Sequence[Pair], metric: Metric) -> dict[str, Counts]:
    return {pair.id: alignment.counts for pair, alignment in zip(pairs, align(pairs, metric), strict=True)}


@dataclass(frozen=True)
class Score:
    """Each utterance's counts in the metric's unit, and in characters."""

    tokens: dict[str, Counts]
    characters: dict[str, Counts]

    @classmethod
    def compute(cls, pairs: Sequence[Pair], metric: Metric) -> "Score":
        tokens = count_errors(pairs, metric)
        return cls(tokens, tokens if metric.unit == "char" else count_errors(pairs, metric.character_metric))

    @classmethod
    def load(cls, decode: Path) -> "Score":
        characters = read_table(decode / SCORE_DIRECTORIES["cer"] / "utterances")
        return cls(
            {key: alignment.counts for key, alignment in load_alignments(decode).items()},
            {key: Counts(*map(int, row.split())) for key, row in characters.items()},
        )

    def only(self, keys: Iterable[str]) -> "Score":
        kept = list(keys)
        return Score({key: self.tokens[key] for key in kept}, {key: self.characters[key] for key in kept})

    def summary(self) -> dict[str, Any]:
        by_unit = {"": self.tokens.values(), "char_": self.characters.values()}
        words, characters = map(total, by_unit.values())
        summary: dict[str, Any] = {"utterances": len(self.tokens), "wer": words.rate, "cer": characters.rate}
        summary |= {"words": words.words, "chars": characters.words}
        for (prefix, each), counts in zip(by_unit.items(), (words, characters), strict=True):
            errors = {"sub": counts.substitutions, "del": counts.deletions, "ins": counts.insertions}
            errors["wrong_utterances"] = sum(utterance.errors > 0 for utterance in each)
            summary |= {prefix + name: count for name, count in errors.items()}
        return summary


def oracle(reference: Mapping[str, str], hypotheses: Sequence[Mapping[str, str]], metric: Metric) -> dict[str, str]:
    """Each utterance's hypothesis with the fewest errors; the earliest on a tie."""
    errors = [[a.counts.errors for a in align(pairs_of(reference, each), metric)] for each in hypotheses]
    best = (candidates.index(min(candidates)) for candidates in zip(*errors, strict=True))
    return {key: hypotheses[index][key] for key, index in zip(sorted(reference), best, strict=True)}
