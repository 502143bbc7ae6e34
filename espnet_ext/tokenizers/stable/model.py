"""Whisper with Voting-LFQ inside its encoder, and the losses of noise-aware consensus training."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.compute import Compute, attention
from espnet_ext.common.errors import UserError
from espnet_ext.data.audio import Wave
from espnet_ext.data.noise import RandomNoise
from espnet_ext.tokenizers.encoders.blocks import Weights
from espnet_ext.tokenizers.encoders.pool import renamed
from espnet_ext.tokenizers.encoders.whisper import RENAMES, WhisperEncoder
from espnet_ext.tokenizers.stable.examples import SpokenText, WhisperText
from espnet_ext.tokenizers.stable.options import POOLING, StableOptions
from espnet_ext.tokenizers.stable.restorer import Restorer
from espnet_ext.tokenizers.stable.voting import pooled, project, soft_vote, voting_losses
from espnet_ext.training.base import Model

_SILENT_FRAMES = 160
_ROUND_FRAMES = 32  # Silence up to a round length spares building kernels for every length.


def _through(layers: Sequence[Any], x: Tensor) -> Tensor:
    """Whisper's encoder layers, with the attention that is quickest on this device."""
    for layer in layers:
        own, normal = layer.self_attn, layer.self_attn_layer_norm(x)
        heads = [
            f(normal).unflatten(2, (own.num_heads, -1)).transpose(1, 2) for f in (own.q_proj, own.k_proj, own.v_proj)
        ]
        x = x + own.out_proj(attention(*heads).transpose(1, 2).flatten(2))
        x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
    return x


class VotingWhisper(Model):
    """Voters read standardised states, and the layers above get theirs back at Whisper's own scale."""

    mean: Tensor
    spread: Tensor

    def __init__(self, whisper: Checkpoint, options: StableOptions, compute: Compute) -> None:
        from transformers import WhisperForConditionalGeneration

        super().__init__()
        config, self.options, self.compute = whisper.config, options, compute
        depth, width, warm = config["encoder_layers"], config["d_model"], options.warm_start
        if options.layer > depth:
            raise UserError(f"'{whisper.name}' has layers 1 to {depth}, not {options.layer}")
        self.text = WhisperText(whisper, options.language)
        self.original = WhisperEncoder(config, Weights(renamed(whisper.weights(), RENAMES), compute), False, depth)
        # Whisper ends a transcript where it sees the silence that pads its window.
        self.silence = self.states(np.zeros(self.original.window, np.float32), [depth])[depth]
        self.whisper = WhisperForConditionalGeneration.from_pretrained(whisper.folder, dtype=torch.float32)
        encoder = self.whisper.model.encoder.requires_grad_(False)
        for module in (*encoder.layers[options.train.frozen_layers :], encoder.layer_norm):
            module.requires_grad_(True)
        if options.train.frozen_decoder:
            self.whisper.model.decoder.requires_grad_(False)

        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        # Voters that began apart would not agree on what each bit means.
        self.weight = nn.Parameter(torch.randn(options.bits, width) + 0.1 * torch.randn(options.voters, 1, width))
        self.bias = nn.Parameter(torch.zeros(options.voters, options.bits))
        self.restorer = Restorer(options.bits, width, warm.width if warm else 0)
        self.shares = {
            "loss_text": 1.0,
            "loss_consensus": options.consensus_weight,
            "loss_commitment": options.commitment_weight,
            "loss_entropy": options.entropy_weight,
        } | ({"loss_restoring": warm.restoring_weight} if warm else {})
        self.statistics = ["loss", "acc", *self.shares]

    @cached_property
    def noise(self) -> RandomNoise:
        return RandomNoise(self.options.noise)

    @property
    def last_block(self) -> Any:
        return self.whisper.model.encoder.layers[self.options.layer - 1]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.compute.device.type, self.compute.dtype, self.compute.dtype != torch.float32)

    def padded(self, wave: Wave) -> Tensor:
        longer = np.pad(wave, (0, -len(wave) % (_ROUND_FRAMES * self.original.hop)))[: self.original.window]
        return torch.from_numpy(longer).to(self.compute.device)

    @torch.no_grad()
    def states(self, wave: Wave, layers: Sequence[int]) -> dict[int, Tensor]:
        """Those of Whisper as it was before training."""
        return self.original(self.padded(wave), layers)

    def standardise_by(self, waves: Sequence[Wave]) -> None:
        layer, positions = self.options.layer, self.original.positions
        states = torch.cat([(x := self.states(wave, [layer])[layer]) - positions[: len(x)] for wave in waves])
        self.mean.copy_(states.mean(0))
        self.spread.copy_(states.std(0).clamp(min=1e-3))

    def to_restore(self, states: Tensor) -> Tensor:
        """Standardised, and less the utterance's mean, so that no bits go to the voice or the room."""
        timeless = (states - self.original.positions[: len(states)]) / self.spread
        return timeless - timeless.mean(0)

    def voters(self) -> tuple[Tensor, Tensor]:
        """Weights and biases that read the states as they are."""
        weight = self.weight / (self.spread * len(self.spread) ** 0.5)
        return weight, self.bias - weight @ (self.mean + self.original.positions.mean(0))

    def encoded(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """From each frame's bits, what the text decoder attends to, and the restored states on the way there."""
        encoder, frames = self.whisper.model.encoder, POOLING * len(codes)
        positions = self.original.positions[: frames : POOLING // self.restorer.frames]
        with self.autocast():
            restored = self.restorer(codes, positions)
            x = _through(encoder.layers[self.options.layer :], (self.mean + self.spread * restored + positions)[None])
        return torch.cat([encoder.layer_norm(x[0]), self.silence[frames:][:_SILENT_FRAMES]]), restored

    def voting_losses(self, projections: Tensor) -> dict[str, Tensor]:
        losses = voting_losses(projections, self.options.entropy_temperature)
        return {f"loss_{name}": value for name, value in losses._asdict().items()}

    def weighted(self, losses: Mapping[str, Tensor]) -> Tensor:
        return torch.stack(
            [share * losses[name] for name, share in self.shares.items() if share and name in losses]
        ).sum()

    def forward(self, examples: Sequence[SpokenText], **_: Any) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        sums, projections = zip(*map(self._one, examples), strict=True)
        count = sum(len(example.text) + 1 for example in examples)
        stats = {name: torch.stack([own[name] for own in sums]).sum() / count for name in sums[0]}
        stats |= self.voting_losses(torch.cat(projections, 1))
        loss = self.weighted(stats)
        return loss, {name: value.detach() for name, value in (stats | {"loss": loss}).items()}, torch.tensor(count)

    def _one(self, example: SpokenText) -> tuple[dict[str, Tensor], Tensor]:
        """One utterance's losses, summed over its target tokens, and its voters' projections."""
        options, frozen = self.options, self.options.train.frozen_layers
        wave, random = example.utterance.load(), np.random.default_rng(example.seed)
        clean = self.states(wave, [frozen, options.layer] if options.warm_start else [frozen])
        noisy = [self.states(self.noise(wave, random), [frozen])[frozen]] if options.minority else []
        with self.autocast():
            layers = self.whisper.model.encoder.layers[frozen : options.layer]
            states = pooled(_through(layers, torch.stack([clean[frozen], *noisy])))
        hears_noise = torch.from_numpy(random.permutation(options.voters) < options.minority).long()
        projections = project(states[hears_noise], *self.voters())
        encoded, restored = self.encoded(soft_vote(projections))

        written = torch.tensor([*self.text.prompt, *example.text, self.text.end], device=self.compute.device)
        first, decoder = len(self.text.prompt), self.whisper.model.decoder
        with self.autocast():
            decoded = decoder(input_ids=written[None, :-1], encoder_hidden_states=encoded[None], use_cache=False)
            logits, targets = self.whisper.proj_out(decoded.last_hidden_state[0, first - 1 :]).float(), written[first:]
        sums = {
            "loss_text": F.cross_entropy(logits, targets, reduction="sum"),
            "acc": (logits.argmax(1) == targets).sum(),
        }
        if options.warm_start:
            sums["loss_restoring"] = F.mse_loss(restored, self.to_restore(clean[options.layer])) * len(targets)
        return sums, projections
