"""Cuts a long recording at its pauses. Pieces don't overlap, so no word can be doubled."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from espnet_ext.data.audio import SAMPLE_RATE, Wave

_FRAME = SAMPLE_RATE // 100
_PAUSE_FRAMES = 30
_SHORTEST_PIECE = SAMPLE_RATE
_PAUSE_DEPTH = 4  # A pause is at most this many times as loud as the quietest stretch in reach: 6 dB.


class Piece(NamedTuple):
    start: float
    wave: Wave

    @property
    def seconds(self) -> float:
        return len(self.wave) / SAMPLE_RATE


def cut_at_pauses(blocks: Iterable[Wave], uncut_seconds: float, usual_seconds: float) -> Iterator[Piece]:
    """One piece for a recording of at most `uncut_seconds`; else pieces of about `usual_seconds`, never longer."""
    longest = max(round(uncut_seconds * SAMPLE_RATE), 3 * _SHORTEST_PIECE)
    usual = min(max(round(usual_seconds * SAMPLE_RATE), 2 * _SHORTEST_PIECE), longest)
    held, start, source = np.zeros(0, np.float32), 0, iter(blocks)
    while True:
        while len(held) <= longest and (block := next(source, None)) is not None:
            held = np.concatenate([held, block])
        is_last = len(held) <= (min(usual + _SHORTEST_PIECE, longest) if start else longest)
        cut = len(held) if is_last else _best_cut(held[: min(longest, len(held) - _SHORTEST_PIECE // 2)], usual)
        yield Piece(start / SAMPLE_RATE, held[:cut])
        if is_last:
            return
        held, start = held[cut:], start + cut


def _best_cut(wave: Wave, usual: int) -> int:
    """The middle of the longest pause that begins within `usual` samples, or else of the first one after."""
    frames = wave[: len(wave) // _FRAME * _FRAME].reshape(-1, _FRAME)
    loudness = np.convolve(frames.var(1), np.ones(_PAUSE_FRAMES), "valid")
    first = _SHORTEST_PIECE // _FRAME
    loudness = loudness[first:]
    threshold = max(_PAUSE_DEPTH * loudness.min(), 1e-3 * loudness.max())
    edges = np.flatnonzero(np.diff(loudness <= threshold, prepend=False, append=False)).reshape(-1, 2) + first
    within = edges[: max(1, np.searchsorted(edges[:, 0], usual // _FRAME))]
    begin, end = within[(within[:, 1] - within[:, 0]).argmax()]
    return int(begin + end + _PAUSE_FRAMES) // 2 * _FRAME
