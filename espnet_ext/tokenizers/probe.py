"""The layer probe: a linear CTC head over characters for every layer of a frozen encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.progress import progress
from espnet_ext.data.directory import Utterance
from espnet_ext.tokenizers.encoders.base import Encoder

_BATCH, _RATE = 8, 2e-2


class _Features:
    """Every layer's features of some utterances, from one pass, kept on disk as frames by layers by dimensions."""

    def __init__(self, encoder: Encoder, utterances: Sequence[Utterance], compute: Compute, file: Path) -> None:
        layers = range(encoder.depth + 1)

        def stacked(utterance: Utterance) -> Tensor:
            states = encoder(torch.from_numpy(utterance.load()).to(compute.device), layers)
            if len({state.shape for state in states.values()}) > 1:
                raise UserError("the layer probe needs an encoder whose layers all have one width and frame rate")
            return torch.stack([states[layer] for layer in layers], 1).cpu()

        self.file, self.device, self.offsets = file, compute.device, [0]
        total = squares = torch.zeros((), dtype=torch.float64)
        with file.open("wb") as out:
            for states in progress(compute.map(stacked, utterances), "probe features", len(utterances)):
                out.write(states.bfloat16().view(torch.int16).numpy().tobytes())
                self.offsets.append(self.offsets[-1] + len(states))
                total, squares = total + states.sum(0), squares + states.square().sum(0)
        self.mean = (total / self.offsets[-1]).float().to(self.device)
        self.scale = ((squares / self.offsets[-1]).float().to(self.device) - self.mean.square()).clamp(min=1e-8).sqrt()

    def __getitem__(self, index: int) -> Tensor:
        start, stop, size = self.offsets[index], self.offsets[index + 1], self.mean.numel()
        bits = np.fromfile(self.file, np.int16, (stop - start) * size, offset=2 * start * size)
        return torch.from_numpy(bits).view(torch.bfloat16).view(-1, *self.mean.shape).to(self.device)


def probe_layers(
    encoder: Encoder,
    train: Sequence[Utterance],
    dev: Sequence[Utterance],
    text: Mapping[str, str],
    steps: int,
    seed: int,
    compute: Compute,
    scratch: Path,
) -> list[dict[str, str]]:
    """Each layer's greedy hypotheses for `dev`. `text` holds the transcripts of `train`."""
    alphabet = ["", *sorted({letter for utterance in train for letter in text[utterance.id]})]
    index = {letter: place for place, letter in enumerate(alphabet)}
    labels = [torch.tensor([index[letter] for letter in text[u.id]], dtype=torch.long) for u in train]
    features = _Features(encoder, train, compute, scratch / "train")
    (layers, width), generator = features.mean.shape, torch.Generator().manual_seed(seed)
    weight = torch.zeros(layers, width, len(alphabet), device=compute.device, requires_grad=True)
    bias = torch.zeros(layers, 1, len(alphabet), device=compute.device, requires_grad=True)
    mean, scale = features.mean.to(compute.dtype), features.scale.to(compute.dtype)

    def scores(x: Tensor) -> Tensor:
        standardised = x.to(compute.dtype).sub_(mean).div_(scale).transpose(0, 1)
        return (torch.bmm(standardised, weight.to(compute.dtype)).float() + bias).log_softmax(2).transpose(0, 1)

    optimizer = torch.optim.Adam([{"params": [weight], "lr": _RATE}, {"params": [bias], "lr": 10 * _RATE}])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in progress(range(steps), "probe training"):
        batch = torch.randint(len(train), (_BATCH,), generator=generator).tolist()
        frames = [features[i] for i in batch]
        lengths = torch.tensor([len(x) for x in frames])
        padded = pad_sequence(list(scores(torch.cat(frames)).split(lengths.tolist()))).flatten(1, 2)
        targets = torch.cat([labels[i].repeat(layers) for i in batch]).to(compute.device)
        sizes = (
            lengths.repeat_interleave(layers),
            torch.tensor([len(labels[i]) for i in batch]).repeat_interleave(layers),
        )
        optimizer.zero_grad()
        F.ctc_loss(padded, targets, *sizes, zero_infinity=True).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()

    held_out = _Features(encoder, dev, compute, scratch / "dev")
    hypotheses: list[dict[str, str]] = [{} for _ in range(layers)]
    with torch.no_grad():
        for number, utterance in enumerate(dev):
            for of_layer, path in zip(hypotheses, scores(held_out[number]).argmax(2).T, strict=True):
                of_layer[utterance.id] = "".join(alphabet[place] for place in path.unique_consecutive().tolist())
    return hypotheses
