"""Trains the drafter by itself, before the LLM. That takes a small part of the time of one LLM epoch."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import seed_of
from espnet_ext.common.progress import progress
from espnet_ext.decoder.ctc import compute_ctc_loss
from espnet_ext.decoder.draft import DraftedSpeech
from espnet_ext.decoder.embedding import SpeechEmbedding
from espnet_ext.decoder.examples import Batches
from espnet_ext.decoder.options import DraftOptions
from espnet_ext.training.checkpoints import Checkpoints
from espnet_ext.training.schedule import cosine_factor

_WARMUP, _WEIGHT_DECAY, _CLIP = 0.1, 0.1, 1.0


def train_drafter(
    speech: DraftedSpeech,
    batches: Batches,
    vectors: Mapping[str, Tensor],
    options: DraftOptions,
    compute: Compute,
    saving: Checkpoints,
) -> None:
    """It sees the same (utterance, view) pairs as the LLM, so that a sampler's budget holds for both."""
    batches, device = dataclasses.replace(batches, batch_size=options.batch_size), compute.device
    embedding = SpeechEmbedding(batches.vocabulary, vectors, options.width, 0.3).to(device)
    drafter = speech.drafter.train().requires_grad_(True)
    parameters = [*embedding.parameters(), *drafter.parameters()]
    optimizer = torch.optim.AdamW(parameters, options.lr, weight_decay=_WEIGHT_DECAY, fused=True)
    per_epoch = len(batches.of_epoch(1))
    steps = options.epochs * per_epoch
    parts = {"embedding": embedding, "drafter": drafter, "optimizer": optimizer}
    first, epoch, losses = saving.restore(parts) or 0, batches.of_epoch(1), []
    for step in progress(range(first, steps), "training the drafter", steps, first):
        if saving.due:
            saving.save(parts, step=step)
        if epoch.number != step // per_epoch + 1:
            epoch = batches.of_epoch(step // per_epoch + 1)
        torch.manual_seed(seed_of(batches.seed, step))  # So that a run that was resumed draws the same noise.
        optimizer.param_groups[0]["lr"] = options.lr * cosine_factor(step, steps + 1, _WARMUP)
        batch = epoch[step % per_epoch]
        spans = [example.prompt.ids[start:stop] for example in batch for start, stop in example.prompt.spans]
        ids, mask, indices = drafter.pack(spans, device)
        with torch.autocast(device.type, torch.bfloat16, enabled=compute.dtype == torch.bfloat16):
            x = embedding.look_up(ids)
            scores = drafter(x + options.noise * x.detach().std() * torch.randn_like(x), mask, indices)
        lengths = options.outputs * np.array([len(span) for span in spans])
        total = compute_ctc_loss(scores, lengths.cumsum() - lengths, lengths, batch, speech.spelling)
        loss = total / sum(len(example.text) + 1 for example in batch)
        optimizer.zero_grad()
        loss.backward()
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(parameters, _CLIP, foreach=True)):
            raise UserError("the drafter's gradient is not finite: lower decoder.draft.lr")
        optimizer.step()
        losses.append(loss.item())
    if losses:
        saving.save(parts, step=steps)
        logging.info(f"The drafter's loss at the end: {statistics.mean(losses[-per_epoch:]):.3f}")
    drafter.requires_grad_(False).zero_grad()
    speech.table.copy_(embedding.exported()["rows"])
