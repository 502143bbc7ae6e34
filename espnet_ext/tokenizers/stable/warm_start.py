"""Teaches the voters and the restorer to carry Whisper's own states, before any training on text.

From a random start, hours of speech are not enough for the ASR loss to find useful bits. This takes minutes, since only
the last feed-forward block below the voters learns, from states that are computed once.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import seed_of
from espnet_ext.common.progress import progress
from espnet_ext.data.directory import Utterance
from espnet_ext.tokenizers.encoders.blocks import PackedSelfAttention
from espnet_ext.tokenizers.stable.model import VotingWhisper
from espnet_ext.tokenizers.stable.options import POOLING, WarmStartOptions
from espnet_ext.tokenizers.stable.voting import pooled, soft_vote
from espnet_ext.training.checkpoints import Checkpoints
from espnet_ext.training.schedule import cosine_factor

_CROP, _WARMUP = 64, 0.05


def _frames(model: VotingWhisper, utterances: Sequence[Utterance], seed: int) -> list[Tensor]:
    """For every frame: the block's clean input, its noisy input, the state to restore, and its place in time."""
    layer, dtype = model.options.layer, model.compute.dtype
    block = model.original.transformer.blocks[layer - 1]

    def attend(x: Tensor) -> Tensor:
        return x + block.attend(block.attention_norm(x), PackedSelfAttention([len(x)], None, model.compute))

    def of(utterance: Utterance) -> list[Tensor]:
        wave, random = utterance.load(), np.random.default_rng(seed_of(seed, utterance.id))
        waves = [wave, model.noise(wave, random)] if model.options.minority else [wave]
        inputs = [attend(model.states(waveform, [layer - 1])[layer - 1]) for waveform in waves]
        target = model.to_restore(inputs[0] + block.feed_forward(block.feed_forward_norm(inputs[0])))
        return [
            *(x.to(dtype) for x in (inputs[0], inputs[-1], target)),
            torch.arange(len(target), device=target.device),
        ]

    found = progress(model.compute.map(of, utterances), "states for the warm start", len(utterances))
    return [torch.cat(column) for column in zip(*found, strict=True)]


def _projections(model: VotingWhisper, x: Tensor) -> Tensor:
    """Voters, crops, frames, bits. The block's output is never formed: the voters' weights go into its last product."""
    block, (weight, bias) = model.last_block, model.voters()
    rows = weight.flatten(0, 1)
    with model.autocast():
        fed = pooled(F.gelu(block.fc1(block.final_layer_norm(x.float())))) @ (rows @ block.fc2.weight).T
    projected = fed + (pooled(x.float()) + block.fc2.bias) @ rows.T + bias.flatten()
    return projected.unflatten(2, bias.shape).movedim(2, 0)


@torch.no_grad()
def _start_on_main_axes(model: VotingWhisper, targets: Tensor) -> None:
    """Mixed by a rotation, so that every bit carries about as much."""
    sample, bits = pooled(targets[:100_000].float()), model.options.bits
    variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
    rotation = torch.linalg.qr(torch.randn(bits, bits))[0].to(axes.device)
    model.weight[:] = rotation @ (axes[:, -bits:] / variances[-bits:].sqrt()).T * len(axes) ** 0.5


def warm_start(
    model: VotingWhisper, utterances: Sequence[Utterance], options: WarmStartOptions, seed: int, saving: Checkpoints
) -> None:
    block, voters, device = model.last_block, model.options.voters, model.compute.device
    learning = torch.nn.ModuleList([block.fc1, block.fc2, model.restorer])
    groups = [{"params": [*learning.parameters(), model.bias], "share": 1}, {"params": [model.weight], "share": 5}]
    optimizer = torch.optim.AdamW(groups, options.lr, (0.9, 0.98), fused=True)
    parts = {"learning": learning, "voters": torch.nn.ParameterList([model.weight, model.bias]), "optimizer": optimizer}
    if (first := saving.restore(parts) or 0) == options.steps:
        return
    clean, noisy, targets, times = _frames(model, utterances[: options.utterances], seed)
    if not first:
        _start_on_main_axes(model, targets)
    for step in progress(range(first, options.steps), "warm start", options.steps, first):
        if saving.due:
            saving.save(parts, step=step)
        random = np.random.default_rng([seed, step])
        starts = POOLING * random.integers(len(clean) // POOLING, size=(options.crops, 1))
        crops = torch.from_numpy((starts + np.arange(_CROP)) % len(clean)).to(device)
        projections = _projections(model, clean[crops])
        if minority := model.options.minority:
            hears_noise = torch.from_numpy(random.random((voters, options.crops, 1, 1)).argsort(0) < minority)
            projections = torch.where(hears_noise.to(device), _projections(model, noisy[crops]), projections)
        with model.autocast():
            restored = model.restorer(soft_vote(projections), model.original.positions[times[crops]])
        losses = model.voting_losses(projections.flatten(1, 2))
        loss = model.weighted(losses | {"loss_restoring": F.mse_loss(restored, targets[crops].float())})
        if not math.isfinite(loss.item()):
            raise UserError("the warm start's loss is not finite: lower the tokenizer's warm_start.lr")
        for group in optimizer.param_groups:
            group["lr"] = options.lr * group["share"] * cosine_factor(step, options.steps + 1, _WARMUP)
        loss.backward()
        optimizer.step()
        model.zero_grad()
    saving.save(parts, step=options.steps)
