"""Whisper's encoder from its weights."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.functional import melscale_fbanks

from espnet_ext.data.audio import SAMPLE_RATE
from espnet_ext.tokenizers.encoders.base import Encoder
from espnet_ext.tokenizers.encoders.blocks import Transformer, Weights, patches

_FFT, _MEL_HOP = 400, 160
RENAMES = [
    (r"^(model\.)?encoder\.", ""),
    (r"self_attn_layer_norm", "layer_norm"),
    (r"self_attn", "attention"),
    (r"fc1", "feed_forward.intermediate_dense"),
    (r"fc2", "feed_forward.output_dense"),
]


class WhisperEncoder(Encoder):
    """With `pad_to_window` the input is 30 s long, as in Whisper's training; frames past the audio are cut."""

    def __init__(self, config: Mapping[str, Any], weights: Weights, pad_to_window: bool, stop: int) -> None:
        self.depth, self.pad_to_window = config["encoder_layers"], pad_to_window
        self.positions = weights["embed_positions.weight"].float()
        self.window = len(self.positions) * self.hop
        bands = config["num_mel_bins"]
        filters = melscale_fbanks(_FFT // 2 + 1, 0, SAMPLE_RATE / 2, bands, SAMPLE_RATE, "slaney", "slaney")
        self.filters = filters.to(weights.compute.device)
        self.taper = torch.hann_window(_FFT, device=weights.compute.device)
        self.convolutions = [(weights.linear("conv1"), 1), (weights.linear("conv2"), 2)]
        self.transformer = Transformer(weights, self.depth, config["encoder_attention_heads"], True, stop)

    def compute_batch_states(self, waves: Sequence[Tensor], layers: Collection[int]) -> dict[int, list[Tensor]]:
        frame_counts = [-(-len(wave) // self.hop) for wave in waves]
        inputs = list(map(self._embed_waveform, waves, frame_counts))
        states = self.transformer(torch.cat(inputs), list(map(len, inputs)), layers)
        return {layer: [x[:n] for x, n in zip(states[layer], frame_counts, strict=True)] for layer in layers}

    def _embed_waveform(self, wave: Tensor, frames: int) -> Tensor:
        x = self._log_mel(F.pad(wave, (0, (self.window if self.pad_to_window else frames * self.hop) - len(wave))))
        for convolution, stride in self.convolutions:
            x = convolution(patches(F.pad(x, (0, 0, 1, 1)), 3, stride), gelu=True)
        return x + self.positions[: len(x)]

    def _log_mel(self, wave: Tensor) -> Tensor:
        spectrum = torch.stft(wave, _FFT, _MEL_HOP, window=self.taper, return_complex=True)[:, :-1]
        level = ((spectrum.real.square() + spectrum.imag.square()).T @ self.filters).clamp(min=1e-10).log10()
        return (level.maximum(level.max() - 8) + 4) / 4
