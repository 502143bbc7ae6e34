"""Recognition with a packed model."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Self, overload

from espnet_ext.common.errors import unknown
from espnet_ext.data.audio import SAMPLE_RATE, AudioError
from espnet_ext.decoder.evidence import is_non_speech_by_consensus
from espnet_ext.decoder.examples import Heard
from espnet_ext.decoder.recognition import Decoder
from espnet_ext.inference.cutting import Piece, cut_at_pauses
from espnet_ext.inference.inputs import Audio, Batch, blocks_of, one_or_many
from espnet_ext.inference.packed import PackedModel
from espnet_ext.inference.recordings import TokenizedSegment, tokenize_recordings
from espnet_ext.scoring.rover import ROVER, Voting, Words, rounded, rover
from espnet_ext.scoring.sctk import require_sctk
from espnet_ext.views.stream import Stream
from espnet_ext.views.view import streams_in

_CPU_EVENT_BATCH_SIZE, _GPU_EVENT_BATCH_SIZE = 256, 2048  # A short recording is two events.


@dataclass(frozen=True)
class Segment:
    """The words of one piece of a recording, with the piece's times in seconds."""

    start: float
    end: float
    words: list[str]
    confidences: list[float]
    suppressed: bool = False  # It has no words because the CTC model took it for non-speech.


@dataclass(frozen=True)
class Transcript:
    segments: list[Segment] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [word for segment in self.segments for word in segment.words]

    @property
    def confidences(self) -> list[float]:
        return [value for segment in self.segments for value in segment.confidences]

    @property
    def suppressed_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.suppressed]

    @property
    def text(self) -> str:
        return " ".join(self.words)


class Speech2Text:
    """Audio to text, words and confidences."""

    def __init__(self, model: PackedModel, view: str | None = None) -> None:
        self.index, self.compute = model.index, model.compute
        self.view = view or self.index.default_view
        if self.view not in self.index.choices:
            raise unknown("view", self.view, self.index.choices)
        self._voting = self.index.rover if self.view == ROVER else None
        if self._voting:
            require_sctk()
        everything = self._voting["order"] if self._voting else self.index.views
        names = [self.view] if self.view in self.index.views else everything
        self._views = [self.index.views[name] for name in names]
        searches = {name: [self.index.views[name]] for name in names} if self._voting else {self.view: self._views}
        self._searches = [(views, self.index.get_search_options(name)) for name, views in searches.items()]
        self._streams = {name: Stream(model.folder / "streams" / name) for name in streams_in(self._views)}
        self._tokenizers = {
            name: model.tokenizer(name) for stream in self._streams for name in self.index.streams[stream]
        }
        self._decoder = Decoder(model.folder / "decoder", self.compute, model.moved)

    @classmethod
    def from_pretrained(
        cls,
        model_tag: str | Path,
        view: str | None = None,
        device: str = "auto",
        precision: str | None = None,
        base_models: Mapping[str, str] | None = None,
    ) -> Self:
        """Opens a packed model's folder or Hugging Face id.

        `view` is one view, "rover" or "joint"; by default, whichever was best on the dev set. `base_models` maps
        the stored name of a base model to the folder where it is now.
        """
        return cls(PackedModel(model_tag, device, precision, base_models), view)

    @overload
    def __call__(self, speech: Audio, sample_rate: int = SAMPLE_RATE) -> Transcript: ...
    @overload
    def __call__(self, speech: Batch, sample_rate: int = SAMPLE_RATE) -> list[Transcript]: ...
    def __call__(self, speech: Audio | Batch, sample_rate: int = SAMPLE_RATE) -> Transcript | list[Transcript]:
        """Takes a path or an array at `sample_rate`, or a list of them."""
        return one_or_many(speech, lambda recordings: self.each(recordings, sample_rate))

    def each(self, recordings: Iterable[Audio], sample_rate: int = SAMPLE_RATE) -> Iterator[Transcript | AudioError]:
        """Results in order and in bounded memory, with an error in the place of a recording that can't be read."""

        def segment(audio: Audio) -> Iterator[Piece]:
            pieces = cut_at_pauses(blocks_of(audio, sample_rate), self.index.uncut_seconds, self._decoder.usual_seconds)
            return (piece for piece in pieces if piece.wave.any())  # A decoder would invent words for the rest.

        events, segments = tokenize_recordings(recordings, segment, list(self._tokenizers.values()), self.compute), []
        while batch := list(islice(events, _GPU_EVENT_BATCH_SIZE if self.compute.is_gpu else _CPU_EVENT_BATCH_SIZE)):
            recognised = deque(self._recognise([event for event in batch if isinstance(event, TokenizedSegment)]))
            for event in batch:
                if isinstance(event, TokenizedSegment):
                    segments.append(recognised.popleft())
                else:
                    yield event or Transcript(segments)
                    segments = []

    def _recognise(self, pieces: Sequence[TokenizedSegment]) -> list[Segment]:
        if not pieces:
            return []
        units = [dict(zip(self._tokenizers, piece.units, strict=True)) for piece in pieces]
        tokens = {
            name: stream.encode([[rows[source] for source in self.index.streams[name]] for rows in units])
            for name, stream in self._streams.items()
        }
        heard = [Heard({name: rows[i] for name, rows in tokens.items()}, p.seconds) for i, p in enumerate(pieces)]
        searches = [dict(self._decoder.recognise(views, heard, options)) for views, options in self._searches]
        decodes = [
            {str(index): Words(best.words, rounded(best.confidences)) for index, best in hypotheses.items()}
            for hypotheses in searches
        ]
        voting = self._voting
        final = rover(decodes, Voting(**voting["voting"]), voting["case_sensitive"]) if voting else decodes[0]
        segments, non_speech = [], self._find_non_speech_by_consensus(heard)
        for index, piece in enumerate(pieces):
            words, confidences = ([], []) if index in non_speech else final[str(index)]
            suppressed = not words and (index in non_speech or any(search[index].suppressed for search in searches))
            segments.append(
                Segment(piece.start, piece.start + piece.seconds, list(words), list(confidences), suppressed)
            )
        return segments

    def _find_non_speech_by_consensus(self, utterances: Sequence[Heard]) -> set[int]:
        """Indices into `utterances`. Only a pack of several views with no threshold needs this test."""
        if not (self.index.is_uncalibrated and self._decoder.options.draft and len(self._views) > 1):
            return set()
        outputs = self._decoder.iter_ctc_outputs(self._views, utterances)
        return {index for index, output in enumerate(outputs) if is_non_speech_by_consensus(*output)}
