"""Utterances that share audio: overlapping segments, other encodings of a recording, and copies of a file."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from espnet_ext.common.files import file_digest
from espnet_ext.data.audio import files_behind
from espnet_ext.data.corpus.files import has_audio_suffix, is_generic_directory
from espnet_ext.data.corpus.items import Item, make_utterance


class _Span(NamedTuple):
    start: float
    end: float
    channel: str
    item_index: int


def _group_by_recording(items: Sequence[Item]) -> list[list[_Span]]:
    """wav/a.wav, wav/a.mp3, mp3/a.mp3 and links to them are one recording."""

    @cache
    def get_recording_key(source: str) -> tuple[str, ...]:
        if not has_audio_suffix(source):
            return (source,)
        *directories, name = os.path.realpath(source).split(os.sep)
        return *("" if is_generic_directory(d) else d for d in directories), os.path.splitext(name)[0]

    recordings = defaultdict(list)
    for index, item in enumerate(items):
        utterance, channel = make_utterance(item.entry), "".join(item.entry.segment.split()[3:]).replace("-1", "")
        span = _Span(utterance.start, utterance.end or math.inf, channel, index)
        recordings[get_recording_key(item.entry.audio)].append(span)
    return list(recordings.values())


def find_overlaps(items: Sequence[Item]) -> Iterator[tuple[int, int]]:
    """Index pairs of overlapping utterances: enough to connect all that overlap, and to show any overlap of two splits.

    Different channels don't overlap, and an utterance without a channel, or with Kaldi's -1, is on all of them.
    """
    for spans in _group_by_recording(items):
        last_ending: dict[tuple[str, str], _Span] = {}
        for span in sorted(spans):
            for other in last_ending.values():
                if span.start < other.end and (span.channel == other.channel or not (span.channel and other.channel)):
                    yield other.item_index, span.item_index
            key = span.channel, items[span.item_index].split
            if key not in last_ending or span.end > last_ending[key].end:
                last_ending[key] = span


def find_copies(items: Sequence[Item]) -> Iterator[tuple[int, int]]:
    """Index pairs with one transcript, of identical files or of different pipes on one file (speed perturbation).

    Only files of equal size and transcript are read.
    """
    candidates = defaultdict(list)
    for index, item in enumerate(items):
        source = item.entry.audio
        file = next(filter(has_audio_suffix, files_behind(source)), "") if source.endswith("|") else source
        if os.path.isfile(file):
            candidates[os.path.getsize(file), item.entry.text].append((file, index))
    get_digest = cache(file_digest)
    for group in candidates.values():
        if len({items[index].entry.audio for _, index in group}) > 1:
            digests = sorted((get_digest(Path(file)), index) for file, index in group)
            yield from ((first[1], second[1]) for first, second in pairwise(digests) if first[0] == second[0])
