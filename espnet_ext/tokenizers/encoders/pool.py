"""Loads each encoder once, and runs it once for each batch and speed, for all tokenizers that read its layers."""

import re
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from espnet_ext.common.checkpoint import ENCODER_FILES, check_digest, find_checkpoint
from espnet_ext.common.compute import Compute, upload_concatenated
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import read_json
from espnet_ext.data.audio import SAMPLE_RATE, Wave, conform
from espnet_ext.tokenizers.encoders import upstream, wav2vec2, whisper
from espnet_ext.tokenizers.encoders.auto_model import AutoModelEncoder
from espnet_ext.tokenizers.encoders.base import Encoder
from espnet_ext.tokenizers.encoders.blocks import Weights
from espnet_ext.tokenizers.encoders.options import TRANSFORMERS_UPSTREAMS, EncoderOptions
from espnet_ext.tokenizers.encoders.upstream_loading import load_upstream


def load_encoder(
    options: EncoderOptions, compute: Compute, stop: int = sys.maxsize, revision: str | None = None
) -> tuple[Encoder, dict[str, Any]]:
    """The encoder, with no block past `stop`, and the record of its weights."""
    if options.in_transformers_layout:
        return _load_checkpoint(options, compute, stop, revision)
    assert options.upstream is not None
    loaded = load_upstream(options.upstream, options.checkpoint)
    name = options.checkpoint or options.upstream
    located = str(Path(name).resolve()) if Path(name).is_file() else name
    record = {"name": located, "revision": None, "digest": upstream.weights_digest(loaded)}
    if family := upstream.as_wav2vec2(loaded):
        weights = Weights(renamed(loaded.upstream.model.state_dict(), upstream.RENAMES), compute)
        return wav2vec2.Wav2Vec2Encoder(family[0], weights, family[1], stop), record
    return upstream.UpstreamEncoder(loaded, compute), record


def _load_checkpoint(
    options: EncoderOptions, compute: Compute, stop: int, revision: str | None
) -> tuple[Encoder, dict[str, Any]]:
    assert options.checkpoint is not None
    checkpoint = find_checkpoint(options.checkpoint, ENCODER_FILES, revision)
    config = checkpoint.config
    if options.upstream and config["model_type"] != TRANSFORMERS_UPSTREAMS[options.upstream]:
        raise UserError(
            f"'{checkpoint.name}' is a {config['model_type']} model, which the upstream {options.upstream} "
            "would misread: leave 'upstream' out"
        )
    encoder: Encoder
    if config["model_type"] == "whisper":
        weights = Weights(renamed(checkpoint.weights(), whisper.RENAMES), compute)
        encoder = whisper.WhisperEncoder(config, weights, options.pad_to_window, stop)
    elif wav2vec2.is_supported(config):
        tensors = renamed(checkpoint.weights(), [(rf"^{config['model_type']}\.", "")])
        standardises = read_json(checkpoint.folder / "preprocessor_config.json").get("do_normalize", True)
        weights = Weights(tensors, compute, config["layer_norm_eps"])
        encoder = wav2vec2.Wav2Vec2Encoder(config, weights, 1e-7 if standardises else None, stop)
    else:
        encoder = AutoModelEncoder(checkpoint, compute)
    return encoder, checkpoint.record()


def renamed(tensors: Mapping[str, Tensor], renames: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


class _SharedEncoder:
    def __init__(self, options: EncoderOptions, compute: Compute, stored: dict[str, Any] | None) -> None:
        self.options, self.compute, self.stored = options, compute, stored
        self.layers: set[int] = set()
        self._loaded: tuple[Encoder, dict[str, Any]] | None = None
        self._lock = threading.Lock()
        self._last = threading.local()

    def add(self, layer: int) -> None:
        if layer not in self.layers:
            self.layers.add(layer)
            self._loaded, self._last = None, threading.local()

    def load(self) -> tuple[Encoder, dict[str, Any]]:
        with self._lock:
            if self._loaded is None:
                deepest, revision = max(self.layers), self.stored["revision"] if self.stored else None
                encoder, record = load_encoder(self.options, self.compute, deepest, revision)
                if deepest > encoder.depth:
                    raise UserError(f"'{record['name']}' has layers 0 to {encoder.depth}, not {deepest}")
                if self.stored:
                    check_digest(self.stored, record["digest"])
                self._loaded = encoder, record
            return self._loaded

    def get_states(self, waves: Sequence[Wave], speed: float) -> dict[int, list[Tensor]]:
        """Each thread keeps the results for its last batch, which is known by the identity of its arrays."""
        if list(map(id, getattr(self._last, "waves", ()))) != list(map(id, waves)):
            self._last.waves, self._last.states = list(waves), {}
        states: dict[float, dict[int, list[Tensor]]] = self._last.states
        if speed not in states:
            played = [conform(wave, round(SAMPLE_RATE * speed)) for wave in waves] if speed != 1 else waves
            samples = upload_concatenated(played, self.compute.device, torch.float32)
            states[speed] = self.load()[0].encode_batch(samples.split(list(map(len, played))), self.layers)
        return states[speed]


class Layer:
    """One layer of a shared encoder, which is loaded at first use."""

    def __init__(self, shared: _SharedEncoder, index: int, speed: float) -> None:
        self._shared, self.index, self.speed = shared, index, speed

    def __call__(self, wave: Wave) -> Tensor:
        return self.encode_batch([wave])[0]

    def encode_batch(self, waves: Sequence[Wave]) -> list[Tensor]:
        """Float32 features (frames, dimensions) of each of `waves`."""
        return self._shared.get_states(waves, self.speed)[self.index]

    @property
    def hop(self) -> int:
        """Samples of the original audio in a frame."""
        return round(self.speed * self._shared.load()[0].hop_at(self.index))

    @property
    def record(self) -> dict[str, Any]:
        return self._shared.load()[1]


class EncoderPool:
    def __init__(self, compute: Compute, moved: Mapping[str, str] | None = None, untrusted: Path | None = None) -> None:
        """`moved` maps the stored name of a base model to where it is now. `untrusted` is a packed model's folder."""
        self.compute, self.moved, self.untrusted = compute, moved or {}, untrusted
        self._encoders: dict[object, _SharedEncoder] = {}

    def layer(self, options: EncoderOptions, stored: dict[str, Any] | None = None) -> Layer:
        """With `stored`, the record kept when a tokenizer was fitted, only those very weights are accepted."""
        if options.layer == "auto":
            raise UserError("'layer: auto' needs the layer probe of a recipe")
        if stored and options.checkpoint:
            options = options.model_copy(update={"checkpoint": self.moved.get(stored["name"], stored["name"])})
        if self.untrusted and options.checkpoint and not options.in_transformers_layout:
            self._refuse_foreign(options.checkpoint, self.untrusted)
        key = options.model, stored["digest"] if stored else None
        shared = self._encoders.setdefault(key, _SharedEncoder(options, self.compute, stored))
        shared.add(int(options.layer))
        return Layer(shared, int(options.layer), options.speed)

    def _refuse_foreign(self, checkpoint: str, pack: Path) -> None:
        """S3PRL evaluates parts of a checkpoint as code, so a packed model may not bring or fetch its own."""
        foreign = checkpoint.startswith("http") or Path(checkpoint).resolve().is_relative_to(pack.resolve())
        if foreign and checkpoint not in self.moved.values():
            raise UserError(
                f"the S3PRL checkpoint {checkpoint} could run code. If you trust it, name it with --base-model OLD=NEW"
            )
