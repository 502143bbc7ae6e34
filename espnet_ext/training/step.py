"""One batch's loss and gradients, in passes of bounded size, summed over cores and ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from espnet_ext.common.compute import share_cores
from espnet_ext.training.base import Example, Model

# Two cores with a pass each beat two cores on one pass, whose small operations don't divide.
# With many more, the passes would wait for Python's lock and hold too much memory.
_MOST_CONCURRENT_PASSES = 2


def passes(examples: Sequence[Example], tokens: int, multiple: int) -> list[list[Example]]:
    """Groups of about equal size and at most about `tokens`, in a number that `multiple` divides."""
    count = multiple * -(-sum(example.length for example in examples) // (tokens * multiple))
    groups, sizes = [list[Example]() for _ in range(count)], [0] * count
    for example in sorted(examples, key=lambda example: -example.length):
        smallest = sizes.index(min(sizes))
        groups[smallest].append(example)
        sizes[smallest] += example.length
    return [group for group in groups if group]


def run_batch(model: Model, batch: Sequence[Example], tokens: int, scaler: Any = None) -> tuple[Tensor, int]:
    """The values of `model.statistics` for the whole batch, still on the device, and the batch's target count.

    With a `scaler`, it leaves the batch's gradients.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    targets = sum(len(example.text) + 1 for example in batch)
    names = model.statistics
    parameters = [] if scaler is None else [p for p in model.parameters() if p.requires_grad]

    def one_pass(examples: list[Example]) -> list[Tensor]:
        with torch.set_grad_enabled(scaler is not None):
            loss, stats, count = model(examples)
            share = int(count) / targets
            gradients = (
                torch.autograd.grad(scaler.scale(loss * share), parameters, materialize_grads=True)
                if parameters
                else ()
            )
        return [torch.stack([stats[name] for name in names]) * share, *gradients]

    on_cpu = model.compute.device.type == "cpu"
    workers = min(_MOST_CONCURRENT_PASSES, torch.get_num_threads()) if on_cpu else 1
    groups = passes(batch[rank::ranks], max(1, tokens // workers), workers)
    sums: list[Tensor] = []
    for result in share_cores(one_pass, groups, workers):
        if sums:
            torch._foreach_add_(sums, result)
        else:  # Autograd may return one tensor for two parameters, or a strided view.
            sums = _make_distinct(result)
    sums = sums or [torch.zeros(len(names), device=model.compute.device), *map(torch.zeros_like, parameters)]
    if ranks > 1:
        flat = torch.cat([tensor.flatten() for tensor in sums])
        dist.all_reduce(flat)
        sums = [part.view_as(like) for like, part in zip(sums, flat.split([t.numel() for t in sums]), strict=True)]
    for parameter, gradient in zip(parameters, sums[1:], strict=True):
        parameter.grad = gradient
    return sums[0], targets


def run_step(
    model: Model, batch: Sequence[Example], optimizer: torch.optim.Optimizer, scaler: Any, tokens: int, max_norm: float
) -> tuple[Tensor, int]:
    """One update. As `run_batch`, with the gradient norm after the statistics. The host does not wait for a GPU."""
    values, targets = run_batch(model, batch, tokens, scaler)
    scaler.unscale_(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return torch.cat([values, norm[None]]), targets


def _make_distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous tensors that can each be changed in place."""
    addresses = Counter(tensor.data_ptr() for tensor in tensors)
    return [(tensor.clone() if addresses[tensor.data_ptr()] > 1 else tensor).contiguous() for tensor in tensors]
