"""Views, and the speech vocabulary in which they are written."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from espnet_ext.data.sequences import Ints

# A view is an ordered list of tags, in angle brackets, and stream names.
View = tuple[str, ...]

TRANSCRIBE = "<|transcribe|>"
JOINT = "joint"  # The name of one search through all of a system's views.


def is_tag(part: str) -> bool:
    return part.startswith("<")


def streams_in(views: Iterable[View]) -> list[str]:
    return list(dict.fromkeys(part for view in views for part in view if not is_tag(part)))


class Prompt(NamedTuple):
    ids: Ints
    spans: list[tuple[int, int]]  # Where each stream's tokens start and end.


class Vocabulary:
    """A row for each tag and a disjoint block for each stream. It is apart from the LLM's text vocabulary."""

    def __init__(self, blocks: Mapping[str, int]) -> None:
        self.blocks = dict(blocks)
        self.offsets = dict(zip(self.blocks, accumulate(self.blocks.values(), initial=0), strict=False))
        self.size = sum(self.blocks.values())

    @classmethod
    def of(cls, views: Iterable[View], stream_sizes: Mapping[str, int]) -> "Vocabulary":
        parts = [TRANSCRIBE, *(part for view in views for part in view)]
        return cls({part: 1 if is_tag(part) else stream_sizes[part] for part in parts})

    def render(self, view: View, tokens: Mapping[str, Ints]) -> Prompt:
        """The one way that training and decoding write an utterance."""
        pieces, spans, length = [], [], 0
        for part in (*view, TRANSCRIBE):
            piece = np.zeros(1, np.int64) if is_tag(part) else tokens[part].astype(np.int64)
            if not is_tag(part):
                spans.append((length, length + len(piece)))
            pieces.append(piece + self.offsets[part])
            length += len(piece)
        return Prompt(np.concatenate(pieces), spans)
