"""Splits the transcripts of a long utterance where they agree, since SCTK's time and memory are quadratic."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

# sclite and rover overflow their stack on long input, however short the other transcripts are.
_MAX_SEGMENT_TOKENS = 5000
# A split with this many matching tokens on both sides is as safe as any.
_MAX_MARGIN = 25


def split_at_agreement(sequences: Sequence[Sequence[str]], max_length: int) -> Iterator[list[slice]]:
    """Consecutive segments that cover all `sequences`, each as one slice for each sequence.

    In a segment, the product of the two greatest lengths is at most `max_length` squared.
    """
    lengths = [len(sequence) for sequence in sequences]
    if _is_small(lengths, max_length):
        yield [slice(0, length) for length in lengths]
        return
    symbol_ids: dict[str, int] = {}
    encoded = [[symbol_ids.setdefault(token, len(symbol_ids)) for token in sequence] for sequence in sequences]
    pending = [[slice(0, length) for length in lengths]]
    while pending:
        spans = pending.pop()
        if _is_small([span.stop - span.start for span in spans], max_length):
            yield spans
            continue
        offsets = _find_split([sequence[span] for sequence, span in zip(encoded, spans, strict=True)])
        pending.append([slice(span.start + offset, span.stop) for span, offset in zip(spans, offsets, strict=True)])
        pending.append([slice(span.start, span.start + offset) for span, offset in zip(spans, offsets, strict=True)])


def _is_small(lengths: Sequence[int], max_length: int) -> bool:
    second_longest, longest = sorted(lengths)[-2:]
    return longest <= _MAX_SEGMENT_TOKENS and longest * second_longest <= max_length**2


def _find_split(sequences: Sequence[list[int]]) -> list[int]:
    """An offset into each sequence: the point of best agreement in the middle half of a pivot sequence."""
    pivot = _select_pivot(sequences)
    projections = [_project_boundaries(pivot, sequence) for sequence in sequences]
    candidates = np.arange(max(1, len(pivot) // 4), len(pivot) - max(1, len(pivot) // 4) + 1)
    margins = np.stack([margin[candidates] for _, margin in projections])
    best = candidates[np.lexsort((-abs(2 * candidates - len(pivot)), margins.sum(0), margins.min(0)))[-1]]
    return [int(offsets[best]) for offsets, _ in projections]


def _select_pivot(sequences: Sequence[list[int]]) -> list[int]:
    """The medoid of the long sequences, so that an empty or looping hypothesis does not guide the others."""
    min_length = max(2, sorted(map(len, sequences))[-2] // 2)
    candidates = [sequence for sequence in sequences if len(sequence) >= min_length]
    return min(
        candidates, key=lambda pivot: (sum(Levenshtein.distance(pivot, other) for other in candidates), len(pivot))
    )


def _project_boundaries(pivot: list[int], sequence: list[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token boundary of `pivot`: its offset in `sequence`, and the matching tokens on its weaker side."""
    offsets, margins = np.zeros((2, len(pivot) + 1), np.int64)
    for tag, start, stop, target_start, target_stop in Levenshtein.opcodes(pivot, sequence).as_list():
        steps = np.arange(stop - start + 1)
        offsets[start : stop + 1] = np.minimum(target_start + steps, target_stop)
        if tag == "equal":
            margins[start : stop + 1] = np.minimum(steps, steps[::-1]).clip(max=_MAX_MARGIN)
    return offsets, margins
