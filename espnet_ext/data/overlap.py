"""Finds held-out utterances that share a stretch of one recording with a training utterance."""

import math
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from espnet_ext.common.files import digest_of, file_digest
from espnet_ext.data.audio import SAMPLE_RATE
from espnet_ext.data.directory import Utterance

_ENCODING_SUFFIX = re.compile(r"\.(wav|flac|mp[34]|m4a|aac|og[ag]|opus|webm|mk[av]|sph|aiff?|wma)$", re.IGNORECASE)


class Span(NamedTuple):
    """An utterance's position in its recording. Two spans with a common key are from one recording."""

    id: str
    recording_keys: list[str]
    start: float
    end: float | None
    channel: int | None


def get_recording_keys(source: str, is_segmented: bool) -> list[str]:
    """A file's key ignores its encoding, so `a.wav` and `a.mp3` beside it match. Copies match by content."""
    if not os.path.isfile(source):
        return [digest_of([os.getcwd(), source.split()])[:20]]
    paths = {os.path.abspath(source), os.path.realpath(source)}
    keys = [digest_of(_ENCODING_SUFFIX.sub("", path))[:20] for path in sorted(paths)]
    # The digest of an utterance's samples already identifies a copy of an unsegmented file.
    return [*keys, file_digest(Path(source))[:20]] if is_segmented else keys


def list_spans(utterances: Iterable[Utterance]) -> list[Span]:
    keys: dict[tuple[str, bool], list[str]] = {}
    spans = []
    for utterance in utterances:
        recording = (str(utterance.source), bool(utterance.start or utterance.end))
        if recording not in keys:
            try:
                keys[recording] = get_recording_keys(*recording)
            except OSError:  # Reading the audio reports it.
                keys[recording] = []
        spans.append(Span(utterance.id, keys[recording], utterance.start, utterance.end, utterance.channel))
    return spans


def _get_end(span: Span) -> float:
    return math.inf if span.end is None else span.end


def _get_later_ending(first: Span, second: Span) -> Span:
    return max(first, second, key=_get_end)


class _IntervalIndex:
    """Spans of one channel, sorted by start, with the latest-ending span of each prefix."""

    def __init__(self, spans: list[Span]) -> None:
        spans.sort(key=lambda span: span.start)
        self._starts = [span.start for span in spans]
        self._latest = list(accumulate(spans, _get_later_ending))

    def find_overlap(self, span: Span) -> Span | None:
        """Spans that share less than a sample only touch."""
        count = bisect_left(self._starts, _get_end(span) - 1 / SAMPLE_RATE)
        if count and _get_end(self._latest[count - 1]) > span.start + 1 / SAMPLE_RATE:
            return self._latest[count - 1]
        return None


def find_overlaps(held_out: Iterable[Span], training: Iterable[Span]) -> Iterator[tuple[Span, Span]]:
    """Pairs each held-out span with a training span that overlaps it, if any. Different channels never overlap."""
    held_out = list(held_out)
    relevant: dict[str, dict[int | None, list[Span]]] = {
        key: defaultdict(list) for span in held_out for key in span.recording_keys
    }
    for span in training:
        for key in filter(relevant.__contains__, span.recording_keys):
            relevant[key][span.channel].append(span)
    indices = {key: {c: _IntervalIndex(spans) for c, spans in channels.items()} for key, channels in relevant.items()}
    for span in held_out:
        matches = (
            index.find_overlap(span)
            for key in span.recording_keys
            for channel, index in indices[key].items()
            if None in (channel, span.channel) or channel == span.channel
        )
        if match := next(filter(None, matches), None):
            yield span, match
