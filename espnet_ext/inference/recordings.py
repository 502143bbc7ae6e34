"""Recordings to units, segment by segment, in order and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from espnet_ext.common.compute import Compute
from espnet_ext.data.audio import AudioError, Wave
from espnet_ext.inference.cutting import Piece
from espnet_ext.inference.inputs import Audio
from espnet_ext.tokenizers.base import Tokenizer, Units
from espnet_ext.tokenizers.batching import map_waveforms, prefetch, tokenize_batch


class TokenizedSegment(NamedTuple):
    start: float
    seconds: float
    units: Sequence[Units]  # One row for each tokenizer.


_Event = tuple[tuple[float, float] | AudioError | None, Wave | None]


def tokenize_recordings(
    recordings: Iterable[Audio],
    segment: Callable[[Audio], Iterable[Piece]],
    tokenizers: Sequence[Tokenizer],
    compute: Compute,
) -> Iterator[TokenizedSegment | AudioError | None]:
    """Each recording's segments, as `segment` cuts them, and then None or the error that ended the recording."""

    def iter_events(audio: Audio) -> Iterator[_Event]:
        try:
            yield from (((piece.start, piece.seconds), piece.wave) for piece in segment(audio))
            yield None, None
        except AudioError as error:
            yield error, None

    def read_ahead(audio: Audio) -> Iterator[_Event]:
        """Reads a short recording whole, and only the start of a long one."""
        events = iter_events(audio)
        return chain(list(islice(events, 2)), events)

    events = chain.from_iterable(prefetch(read_ahead, recordings, compute))
    for key, units in map_waveforms(lambda _, waves: tokenize_batch(tokenizers, waves), events, compute):
        yield TokenizedSegment(*key, units or ()) if isinstance(key, tuple) else key
