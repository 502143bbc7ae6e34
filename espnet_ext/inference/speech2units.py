"""A packed model's tokenizer alone."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self, overload

import numpy as np

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.data.audio import SAMPLE_RATE, AudioError
from espnet_ext.data.directory import MAX_UTTERANCE_SECONDS
from espnet_ext.inference.cutting import Piece, cut_at_pauses
from espnet_ext.inference.inputs import Audio, Batch, blocks_of, one_or_many
from espnet_ext.inference.packed import PackedModel
from espnet_ext.inference.recordings import TokenizedSegment, tokenize_recordings
from espnet_ext.tokenizers.base import Units


class Speech2Units:
    """Audio to frame-level unit ids, before de-duplication and BPE."""

    def __init__(self, model: PackedModel, view: str | None = None) -> None:
        names = list(dict.fromkeys(name for names in model.index.streams.values() for name in names))
        if view is None and len(names) > 1:
            raise UserError(f"this model has several tokenizers: choose a view from {', '.join(names)}")
        if view is not None and view not in names:
            raise unknown("view with one tokenizer", view, names)
        self.compute, self.tokenizer = model.compute, model.tokenizer(view or names[0])
        self.n_units = self.tokenizer.n_units

    @classmethod
    def from_pretrained(
        cls,
        model_tag: str | Path,
        view: str | None = None,
        device: str = "auto",
        precision: str | None = None,
        base_models: Mapping[str, str] | None = None,
    ) -> Self:
        """Takes the arguments of `Speech2Text.from_pretrained`."""
        return cls(PackedModel(model_tag, device, precision, base_models), view)

    @overload
    def __call__(self, speech: Audio, sample_rate: int = SAMPLE_RATE) -> Units: ...
    @overload
    def __call__(self, speech: Batch, sample_rate: int = SAMPLE_RATE) -> list[Units]: ...
    def __call__(self, speech: Audio | Batch, sample_rate: int = SAMPLE_RATE) -> Units | list[Units]:
        return one_or_many(speech, lambda recordings: self.each(recordings, sample_rate))

    def each(self, recordings: Iterable[Audio], sample_rate: int = SAMPLE_RATE) -> Iterator[Units | AudioError]:
        """Results in order, with an error in the place of a recording that can't be read."""

        def segment(audio: Audio) -> Iterator[Piece]:
            return cut_at_pauses(blocks_of(audio, sample_rate), MAX_UTTERANCE_SECONDS, 60)

        rows: list[Units] = []
        for event in tokenize_recordings(recordings, segment, [self.tokenizer], self.compute):
            if isinstance(event, TokenizedSegment):
                rows += event.units
            else:
                yield event or np.concatenate(rows)
                rows = []
