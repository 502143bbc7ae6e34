"""Alignment by sclite, with every token escaped so that none is read as markup."""

import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.parallel import cores, ordered_map
from espnet_ext.data.table import canonical
from espnet_ext.scoring.counts import Counts
from espnet_ext.scoring.metric import WORD_METRIC, Metric, check_length
from espnet_ext.scoring.sctk import run_sctk
from espnet_ext.scoring.segmentation import split_at_agreement

# sclite's time and memory grow with the product of an utterance's two lengths.
_MAX_SEGMENT_LENGTH = 1000
# It also holds about 1 KB for every token that it has read. A report is kept whole for longer, on fewer cores.
_TOKENS_A_CALL, _TOKENS_A_REPORT, _REPORTS_AT_ONCE = 20_000, 1_000_000, 2
_LONGEST_TOKEN = 200
_SPACE = "<space>"
_PATH = re.compile(r'<PATH id="\([^\n]*-(\d+)\)"[^\n]*>\n(.*?)\n?</PATH>', re.DOTALL)


@lru_cache(1 << 16)
def _escaped(token: str) -> str:
    if token == " ":
        return _SPACE
    safe = re.sub(r"[^\w']", lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), token)
    return safe if len(safe) <= _LONGEST_TOKEN else f"{safe[:20]}_{hashlib.sha256(token.encode()).hexdigest()}"


class Pair(NamedTuple):
    id: str
    speaker: str
    reference: str
    hypothesis: str


@dataclass(frozen=True, slots=True)
class Alignment:
    """One utterance's path in sclite's SGML: steps such as `S,"ref","hyp"`, joined by colons."""

    path: str

    @property
    def counts(self) -> Counts:
        correct, substituted, deleted, inserted = (f":{self.path}".count(f":{step},") for step in "CSDI")
        return Counts(correct + substituted + deleted, substituted, deleted, inserted)

    def steps(self) -> Iterator[tuple[str, str, str]]:
        for step in filter(None, self.path.split(":")):
            kind, reference, hypothesis = (unquote(part.strip('"')) for part in step.split(","))
            yield kind, reference, hypothesis


def match(reference: Mapping[str, str], hypothesis: Mapping[str, str], name: str = "the hypothesis") -> None:
    """Refuses a hypothesis with other utterances than the reference's.

    Scoring a missing one as empty is not enough: leaving out a runaway would lower the error rate.
    """
    problems = []
    if missing := sorted(reference.keys() - hypothesis.keys()):
        problems.append(f"{name} lacks {some_of(missing)} (write an id alone for an empty hypothesis)")
    if extra := sorted(hypothesis.keys() - reference.keys()):
        problems.append(f"{name} has unknown utterances: {some_of(extra)}")
    if problems:
        raise UserError("; ".join(problems))


def pairs_of(
    reference: Mapping[str, str], hypothesis: Mapping[str, str], speakers: Mapping[str, str] | None = None
) -> list[Pair]:
    match(reference, hypothesis)
    return [Pair(key, (speakers or {}).get(key, "all"), reference[key], hypothesis[key]) for key in sorted(reference)]


class _Segment(NamedTuple):
    """An utterance, or a part of a long one, with its escaped tokens joined by spaces."""

    pair_index: int
    pair: Pair
    texts: tuple[str, ...]
    lengths: tuple[int, ...]


def align(pairs: Sequence[Pair], metric: Metric = WORD_METRIC, report: Path | None = None) -> Iterator[Alignment]:
    """Each pair's alignment. `report` receives sclite's own summary and alignments."""
    for pair in pairs:
        check_length(pair.id, pair.reference)
        check_length(pair.id, pair.hypothesis)
    for _, segments in groupby(_align_segments(_split_pairs(pairs, metric), report), itemgetter(0)):
        yield Alignment(":".join(path for _, path in segments if path))


def _split_pairs(pairs: Sequence[Pair], metric: Metric) -> Iterator[_Segment]:
    @lru_cache(1 << 16)
    def encode_token(token: str) -> str:
        return _escaped(metric.fold_case(token))

    for pair_index, pair in enumerate(pairs):
        sides = [
            list(map(encode_token, metric.split_text(canonical(text)))) for text in (pair.reference, pair.hypothesis)
        ]
        for spans in split_at_agreement(sides, _MAX_SEGMENT_LENGTH):
            tokens = [side[span] for side, span in zip(sides, spans, strict=True)]
            yield _Segment(pair_index, pair, tuple(map(" ".join, tokens)), tuple(map(len, tokens)))


def _align_segments(segments: Iterable[_Segment], report: Path | None) -> Iterator[tuple[int, str]]:
    """Each segment's `pair_index` and alignment path."""
    batches = _batch_segments(segments, _TOKENS_A_REPORT if report else _TOKENS_A_CALL)
    workers = min(cores(), _REPORTS_AT_ONCE) if report else cores()
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_bytes(b"")
    for paths, summary in ordered_map(partial(_run_sclite, summarise=bool(report)), batches, workers):
        if report:
            with report.open("ab") as file:
                file.write(summary)
        yield from paths


def _batch_segments(segments: Iterable[_Segment], max_tokens: int) -> Iterator[list[_Segment]]:
    batch, token_count = [], 0
    for segment in segments:
        batch.append(segment)
        token_count += sum(segment.lengths) + 1
        if token_count >= max_tokens:
            yield batch
            batch, token_count = [], 0
    if batch:
        yield batch


def _run_sclite(segments: Sequence[_Segment], summarise: bool) -> tuple[list[tuple[int, str]], bytes]:
    # sclite takes the speaker up to the first dash or underscore, and folds ids: the number keeps them apart.
    ids = [
        f"({_escaped(pair.speaker)[:60].replace('_', '%5F')}-{_escaped(pair.id).replace('%2D', '-')[:99]}-{number})"
        for number, pair in enumerate(segment.pair for segment in segments)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for side, name in enumerate(("ref.trn", "hyp.trn")):
            lines = (f"{segment.texts[side]} {key}\n" for segment, key in zip(segments, ids, strict=True))
            Path(scratch, name).write_text("".join(lines), encoding="utf-8")
        outputs = ["sgml", *(["sum", "rsum", "pralign"] if summarise else [])]
        inputs = ["-r", "ref.trn", "trn", "-h", "hyp.trn", "trn", "-i", "rm", "-s", "-e", "utf-8", "-f", "0"]
        run_sctk("sclite", [*inputs, "-o", *outputs], scratch)
        paths = dict(_PATH.findall(Path(scratch, "hyp.trn.sgml").read_text(encoding="utf-8")))
        summary = b"".join(Path(scratch, f"hyp.trn.{end}").read_bytes() for end in ("sys", "raw", "pra") if summarise)
    aligned = []
    for number, segment in enumerate(segments):
        path = paths.get(str(number), "").replace("\n", "")
        counts = Alignment(path).counts
        if (counts.words, counts.words - counts.deletions + counts.insertions) != segment.lengths:
            raise UserError(f"sclite lost tokens of '{segment.pair.id}', so no score is given")
        aligned.append((segment.pair_index, path))
    return aligned, summary
