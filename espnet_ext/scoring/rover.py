"""Voting by SCTK's rover.

It only ever sees ASCII stand-ins, equal times, an anchor word at each end and confidences above zero,
because on anything else it drops, rewrites or repeats words and still exits with 0.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.common.parallel import cores, ordered_map
from espnet_ext.data.table import Table, raise_problems, read_text, write_table
from espnet_ext.scoring.metric import RATE_NAMES, Metric, Unit, check_length
from espnet_ext.scoring.sclite import match
from espnet_ext.scoring.sctk import run_sctk
from espnet_ext.scoring.segmentation import split_at_agreement
from espnet_ext.scoring.tokens import TokenSequence, join_tokens, split_words

ROVER = "rover"
METHODS = ("avgconf", "meth1", "maxconf")
CONFIDENCE_FLOOR = 1e-6
START, END = "start", "end"
_UTTERANCES_A_CALL = 1000
_MAX_CHARACTERS_PER_CALL = 1_000_000
_MOST_SYSTEMS = 40
# Divided by the number of systems, since rover's time for each token grows with both.
_SEGMENT_TOKEN_BUDGET = 750


class Words(NamedTuple):
    words: Sequence[str]
    confidences: Sequence[float]


Decode = Mapping[str, Words]


class CompactDecode(Decode):
    """Each utterance as two lines of text, which take a tenth of the memory of its words and numbers."""

    def __init__(self, texts: Mapping[str, str], confidences: Mapping[str, str]) -> None:
        self._texts, self._confidences = texts, confidences

    def __getitem__(self, key: str) -> Words:
        words = self._texts[key].split()
        return Words(words, list(map(float, self._confidences.get(key, "").split())) or [1.0] * len(words))

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


@dataclass(frozen=True)
class Voting:
    """`unit` is what a slot of the word network holds, and `language` gives the case folding."""

    method: str = "avgconf"
    alpha: float = 1.0
    null_confidence: float = 0.0
    unit: Unit = "word"
    language: str | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise unknown("ROVER method", self.method, METHODS)
        if self.unit not in RATE_NAMES:
            raise unknown("ROVER unit", self.unit, RATE_NAMES)
        if not (0 <= self.alpha <= 1 and 0 <= self.null_confidence <= 1):
            raise UserError("ROVER's alpha and null confidence must be between 0 and 1")


def read_decode(text: Path, confidence: Path | None = None) -> Decode:
    texts = read_text(text)
    if confidence is None:
        return CompactDecode(texts, {})
    table = Table.scan(confidence)
    match({key: "" for key, own in texts.items() if own or key in table.values}, table.values, str(confidence))
    for key, line in table.values.items():
        fields, words = line.split(), len(texts[key].split())
        try:
            values = list(map(float, fields))
        except ValueError:
            values = [-1.0] * len(fields)
        if len(values) != words:
            table.problems.append(table.problem(key, f"{len(values)} confidences for {words} words"))
        elif not all(0 <= value <= 1 for value in values):
            table.problems.append(table.problem(key, "confidences must be numbers from 0 to 1, written like 0.75"))
    raise_problems(table.problems)
    return CompactDecode(texts, table.values)


def texts_of(decode: Decode) -> dict[str, str]:
    return {key: " ".join(own.words) for key, own in decode.items()}


def rounded(confidences: Sequence[float]) -> list[float]:
    """Confidences as a file holds them, so that voting gives the same from memory as from disk."""
    return [round(value, 6) for value in confidences]


def write_decode(directory: Path, decode: Decode) -> None:
    write_table(directory / "text", texts_of(decode))
    write_table(directory / "confidence", {key: _line_of(own.confidences) for key, own in decode.items()})


def _line_of(confidences: Sequence[float]) -> str:
    return " ".join(map(str, rounded(confidences)))


class Ballot:
    """Some utterances of several decodes, in rover's terms. A token's id is its index in `spellings`.

    rover reads each segment of a long utterance as an utterance. `utterance_indices` maps segments to `keys`.
    """

    def __init__(self, decodes: Sequence[Decode], keys: Sequence[str], metric: Metric) -> None:
        self.keys, self._metric = keys, metric
        self.spellings: list[list[str]] = []
        self.utterance_indices: list[int] = []
        self._sequences: list[list[TokenSequence]] = []
        self._ctms: list[list[str]] = [[] for _ in decodes]
        for utterance_index, key in enumerate(keys):
            sequences = [split_words(*decode[key], metric) for decode in decodes]
            symbol_table: dict[str, tuple[str, str]] = {}
            symbols = [
                [
                    symbol_table.setdefault(metric.fold_case(token), (f"w{len(symbol_table)}", token))[0]
                    for token in tokens
                ]
                for tokens, _, _ in sequences
            ]
            for spans in split_at_agreement(symbols, _SEGMENT_TOKEN_BUDGET // len(decodes)):
                head = f"u{len(self.utterance_indices):07d} A 0 0"
                for lines, names, sequence, span in zip(self._ctms, symbols, sequences, spans, strict=True):
                    lines.append(f"{head} {START} 1")
                    for name, confidence in zip(names[span], sequence.confidences[span], strict=True):
                        lines.append(f"{head} {name} {max(confidence, CONFIDENCE_FLOOR):.6f}")
                    lines.append(f"{head} {END} 1")
                self.utterance_indices.append(utterance_index)
            self.spellings.append([token for _, token in symbol_table.values()])
            self._sequences.append(sequences)

    def run(self, *arguments: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            for system, lines in enumerate(self._ctms):
                Path(scratch, str(system)).write_text("\n".join(lines) + "\n")
            inputs = [text for system in range(len(self._ctms)) for text in ("-h", str(system), "ctm")]
            run_sctk("rover", [*inputs, "-o", "out", "-s", "-f", "0", *arguments], scratch)
            return Path(scratch, "out").read_text()

    def vote(self, voting: Voting) -> dict[str, Words]:
        chosen: dict[int, list[list[str]]] = defaultdict(list)
        output = self.run("-m", voting.method, "-a", repr(voting.alpha), "-c", repr(voting.null_confidence))
        for name, _, _, _, *rest in map(str.split, output.splitlines()):
            chosen[int(name[1:])].append(rest)
        tokens: list[list[str]] = [[] for _ in self.keys]
        confidences: list[list[float]] = [[] for _ in self.keys]
        for segment_index, index in enumerate(self.utterance_indices):
            if not chosen[segment_index]:
                raise UserError(f"rover lost the utterance '{self.keys[index]}'")
            for symbol, confidence in chosen[segment_index]:
                if symbol not in (START, END):
                    tokens[index].append(self.spellings[index][int(symbol[1:])])
                    confidences[index].append(float(confidence))
        return {
            key: Words(*join_tokens(tokens[index], confidences[index], self._sequences[index], self._metric))
            for index, key in enumerate(self.keys)
        }


def key_chunks(decodes: Sequence[Decode]) -> list[list[str]]:
    """The decodes' common utterances, divided for the cores."""
    if len(decodes) > _MOST_SYSTEMS:
        raise UserError(f"ROVER takes at most {_MOST_SYSTEMS} hypotheses")
    everything = dict.fromkeys(sorted({key for decode in decodes for key in decode}), "")
    for number, decode in enumerate(decodes, 1):
        match(everything, dict.fromkeys(decode, ""), f"hypothesis {number}")
    max_keys = min(_UTTERANCES_A_CALL, max(200, -(-len(everything) // cores())))
    chunks: list[list[str]] = []
    character_count = 0
    for key in everything:
        if not chunks or len(chunks[-1]) >= max_keys or character_count >= _MAX_CHARACTERS_PER_CALL:
            chunks.append([])
            character_count = 0
        chunks[-1].append(key)
        for decode in decodes:
            text = " ".join(decode[key].words)
            check_length(key, text)
            character_count += len(text)
    return chunks


def rover(decodes: Sequence[Decode], voting: Voting, case_sensitive: bool = False) -> Decode:
    """A tie between words goes to the earliest decode, whose spelling is kept too."""
    if len(decodes) == 1:
        return decodes[0]
    metric, texts, confidences = Metric(voting.unit, voting.language, case_sensitive), {}, {}
    for chunk in ordered_map(lambda keys: Ballot(decodes, keys, metric).vote(voting), key_chunks(decodes)):
        texts.update(texts_of(chunk))
        confidences.update({key: _line_of(own.confidences) for key, own in chunk.items()})
    return CompactDecode(texts, confidences)
