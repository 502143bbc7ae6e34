"""Stages 6 and 7: train each system's decoder, and decode each of its views."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
from espnet_ext.common.files import read_json, write_json, write_lines
from espnet_ext.common.progress import note, progress
from espnet_ext.data.sequences import Sequences
from espnet_ext.data.table import read_lines
from espnet_ext.data.validation import SILENCE
from espnet_ext.decoder.evidence import MAX_CALIBRATION_UTTERANCES, calibrate_min_evidence
from espnet_ext.decoder.examples import Heard, SetFiles
from espnet_ext.recipe.artifact import Artifact, DeviceShardedArtifact, Input, Whole
from espnet_ext.recipe.methods import System
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.recipe.stages.sounds import Noisy, NonSpeech, Recorded, Sounds, added_to
from espnet_ext.recipe.stages.streams import BpeModel, TokensOfSet
from espnet_ext.recipe.stages.tokenizers import FittedTokenizer
from espnet_ext.scoring.rover import Words, write_decode
from espnet_ext.training.placement import Placement
from espnet_ext.views.stream import Stream
from espnet_ext.views.view import View, streams_in

if TYPE_CHECKING:
    from espnet_ext.decoder.recognition import Decoder

SUPPRESSED, MIN_EVIDENCE = "suppressed", "min_evidence.json"


@dataclass(frozen=True)
class TrainedDecoder(Whole):
    """The dev set is only watched, never learnt from or selected on, so changing it retrains nothing."""

    name: str
    stage = 6
    costly = True
    resumes = True

    @property
    def directory(self) -> Path:
        return self.run.exp / self.name / "train"

    @property
    def system(self) -> System:
        return self.run.experiment.systems[self.name]

    def options(self) -> dict[str, Any]:
        system, llm = self.system, self.system.decoder.llm
        digest = self.run.source(f"llm/{llm}", lambda: find_checkpoint(llm, LLM_FILES).digest)
        return {
            "views": [" ".join(view) for view in system.training_views],
            "sampler": system.sampler,
            "decoder": system.decoder.plain() | {"llm": digest},
            "train": system.train.plain(),
            "seed": self.run.config.seed,
            "precision": self.run.config.precision,
        }

    def inputs(self) -> dict[str, Input]:
        run, train = self.run, self.run.options.train_set
        inputs = {f"training {file}": Input(CheckedSet(run, train), file) for file in ("text", "utt2dur")}
        for stream in self.system.streams:
            inputs[f"{stream} tokens"] = Input(TokensOfSet(run, stream, Recorded(train)))
            inputs |= {f"{stream} tokens of {one.name}": Input(TokensOfSet(run, stream, one)) for one in self._added}
            inputs[f"{stream} BPE model"] = Input(BpeModel(run, stream))
            inputs |= {f"{one.name} tokenizer": Input(one) for one in self._tokenizers(stream)}
        return inputs

    def also_needs(self) -> list[Artifact]:
        return [TokensOfSet(self.run, stream, Recorded(self.run.options.valid_set)) for stream in self.system.streams]

    def tracks(self, file: str) -> bool:
        return file.startswith("model/") or file in ("dropped", "curves.json")

    @property
    def llm_record(self) -> dict[str, Any]:
        return dict(read_json(self.directory / "model" / "decoder.json")["llm"])

    @property
    def meeting_file(self) -> Path:
        return self.workspace / ".ranks"

    def prepare(self) -> None:
        super().prepare()
        self.meeting_file.unlink(missing_ok=True)

    def _tokenizers(self, stream: str) -> list[FittedTokenizer]:
        return [FittedTokenizer(self.run, name) for name in self.run.experiment.streams[stream].tokenizers]

    @property
    def _added(self) -> list[Sounds]:
        return added_to(self.run.options.train_set, self.system.augment)

    def _files(self, name: str, added: Sequence[Sounds] = ()) -> SetFiles:
        def tokens(sounds: Sounds) -> dict[str, Path]:
            return {stream: TokensOfSet(self.run, stream, sounds).directory for stream in self.system.streams}

        checked = CheckedSet(self.run, name).directory
        noisy = [tokens(one) for one in added if isinstance(one, Noisy)]
        non_speech = next((tokens(one) for one in added if isinstance(one, NonSpeech)), {})
        return SetFiles(checked / "text", checked / "utt2dur", tokens(Recorded(name)), noisy, non_speech)

    def _token_vectors(self) -> dict[str, NDArray[np.float32]]:
        """For the streams whose tokenizers have centroids. The others start at random."""
        if self.system.decoder.embedding_init != "centroids":
            return {}
        vectors = {}
        for stream in self.system.streams:
            files = [tokenizer.directory / "unit_vectors.npy" for tokenizer in self._tokenizers(stream)]
            if all(file.is_file() for file in files):
                vectors[stream] = Stream(BpeModel(self.run, stream).directory).token_vectors([*map(np.load, files)])
            else:
                note(f"{stream} has no unit vectors, so its embeddings start at random")
        return vectors

    def fill(self, workspace: Path) -> None:
        from espnet_ext.decoder.training import DecoderTraining, TrainingJob
        from espnet_ext.training.task import train

        system, config, options = self.system, self.run.config, self.run.options
        self.run.compute()  # Refuses a GPU that isn't there.
        job = TrainingJob(
            system.training_views,
            system.sampler,
            system.decoder,
            system.train,
            config.seed,
            config.precision,
            self._files(options.train_set, self._added),
            self._files(options.valid_set),
            self._token_vectors(),
        )
        placement = Placement(options.ngpu, self.run.node, options.num_nodes, self.meeting_file)
        train(DecoderTraining, job, workspace, config.resources, placement)


@lru_cache(1)
def _loaded(run: Run, system: str) -> "Decoder":
    from espnet_ext.decoder.recognition import Decoder

    trained = TrainedDecoder(run.trainer, system)
    moved = {trained.llm_record["name"]: run.trainer.located(trained.system.decoder.llm)}
    return Decoder(trained.directory / "model", run.compute(), moved)


def decode_directory(run: Run, system: str, view: str, name: str) -> Path:
    return run.exp / system / "decode" / view / name


@dataclass(frozen=True)
class DecodedView(DeviceShardedArtifact):
    system: str
    view: str
    set: str
    stage = 7
    version = 2
    cpu_part_size, gpu_part_size = 256, 2048

    @property
    def directory(self) -> Path:
        return decode_directory(self.run, self.system, self.view, self.set)

    @property
    def _views(self) -> list[View]:
        return self.run.experiment.systems[self.system].searches[self.view]

    @property
    def _tokens(self) -> dict[str, TokensOfSet]:
        return {stream: TokensOfSet(self.run, stream, Recorded(self.set)) for stream in streams_in(self._views)}

    def read_min_evidence(self) -> float:
        """The threshold that this decode applied."""
        return float(read_json(self.directory / MIN_EVIDENCE)["min_evidence"])

    def read_suppressed(self) -> list[str]:
        """The ids of the utterances below that threshold."""
        return [line.strip() for line in read_lines(self.directory / SUPPRESSED)]

    def options(self) -> dict[str, Any]:
        return {
            "view": ", ".join(map(" ".join, self._views)),
            "search": self.run.experiment.systems[self.system].search.plain(),
        }

    def inputs(self) -> dict[str, Input]:
        calibration_tokens = _get_calibration_tokens(self.run, self.system, self.view)
        return {
            "decoder": Input(TrainedDecoder(self.run.trainer, self.system)),
            "audio": Input(CheckedSet(self.run, self.set), "audio"),
            **{f"{stream} tokens": Input(tokens) for stream, tokens in self._tokens.items()},
            **{f"{stream} dev tokens": Input(tokens) for stream, tokens in calibration_tokens.items()},
        }

    def parts(self) -> int:
        return CheckedSet(self.run, self.set).parts_of(self.part_size)

    @classmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        (self,) = together
        streams = {name: Sequences(tokens.directory) for name, tokens in self._tokens.items()}
        listed, threshold = _listing(self.run, self.set), _resolve_min_evidence(self.run, self.system, self.view)
        search = self.run.experiment.systems[self.system].search.with_min_evidence(threshold)
        share = range(len(listed))[part * self.part_size :][: self.part_size]
        audible = [index for index in share if not listed[index].silent]  # A decoder would invent words for the rest.
        utterances = [Heard({n: s[i] for n, s in streams.items()}, listed[i].seconds) for i in audible]
        found = progress(
            _loaded(self.run, self.system).recognise(self._views, utterances, search), "decoding", len(audible)
        )
        rows = [[listed[audible[place]].id, best.words, best.confidences, best.suppressed] for place, best in found]
        rows += [[listed[index].id, [], [], False] for index in share if listed[index].silent]
        write_lines(self.part_file(part), [json.dumps({"min_evidence": threshold, "rows": rows})])

    def merge(self, parts: Sequence[Path]) -> None:
        results = list(map(read_json, parts))
        rows = [row for result in results for row in result["rows"]]
        write_decode(self.workspace, {key: Words(words, confidences) for key, words, confidences, _ in rows})
        write_lines(self.workspace / SUPPRESSED, sorted(key for key, *_, is_suppressed in rows if is_suppressed))
        write_json(self.workspace / MIN_EVIDENCE, {"min_evidence": results[0]["min_evidence"]})


def _get_calibration_tokens(run: Run, system_name: str, view: str) -> dict[str, TokensOfSet]:
    """The dev set's tokens in the streams of `view`, if `search.min_evidence` is calibrated on them."""
    system, dev = run.experiment.systems[system_name], Recorded(run.trainer.options.valid_set)
    if not system.decoder.draft or system.search.min_evidence != "auto":
        return {}
    return {stream: TokensOfSet(run.trainer, stream, dev) for stream in streams_in(system.searches[view])}


@lru_cache(8)
def _resolve_min_evidence(run: Run, system_name: str, view: str) -> float:
    """Every job calibrates for itself, with the decoder that it has loaded, which takes less than launching a job."""
    system, dev_tokens = run.experiment.systems[system_name], _get_calibration_tokens(run, system_name, view)
    streams = {name: Sequences(tokens.directory) for name, tokens in dev_tokens.items()}
    if not streams:
        return system.search.min_blank_margin if system.decoder.draft else 0.0
    count = len(next(iter(streams.values())))
    indices = np.linspace(0, count - 1, min(count, MAX_CALIBRATION_UTTERANCES)).astype(int)
    utterances = [Heard({name: tokens[index] for name, tokens in streams.items()}, 0) for index in indices]
    return calibrate_min_evidence(_loaded(run, system_name).compute_blank_margins(system.searches[view], utterances))


class _Listed(NamedTuple):
    id: str
    seconds: float
    silent: bool


@lru_cache(1)
def _listing(run: Run, name: str) -> list[_Listed]:
    digests = CheckedSet(run, name).table("audio")
    return [
        _Listed(key, seconds, digests[key].startswith(SILENCE))
        for key, seconds in CheckedSet(run, name).seconds().items()
    ]
