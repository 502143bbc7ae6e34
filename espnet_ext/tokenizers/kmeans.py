"""Lloyd's algorithm with half-precision distances, and exact labelling."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from espnet_ext.common.compute import Compute, FrozenLinear
from espnet_ext.common.errors import UserError
from espnet_ext.common.parallel import ordered_map
from espnet_ext.common.progress import progress

_ROWS, _READ_THREADS = 1024, 4
_FEWEST_POINTS = 10  # For each cluster, in a pass.


class Codebook:
    def __init__(self, centroids: Tensor, compute: Compute) -> None:
        self.scores = FrozenLinear(centroids, centroids.float().square().sum(1) / -2, compute)

    def nearest(self, points: Tensor) -> Tensor:
        scores = self.scores(points)
        if not scores.is_cpu:
            return scores.argmax(1)
        if scores.dtype != torch.bfloat16:
            return torch.from_numpy(scores.numpy().argmax(1))
        # NumPy's argmax is vectorised, and bf16 orders as int16 does unless a whole row is negative.
        bits = scores.view(torch.int16).numpy()
        best = bits.argmax(1)
        negative = np.flatnonzero(bits[np.arange(len(bits)), best] < 0)
        best[negative] = bits[negative].argmin(1)
        return torch.from_numpy(best)


def read_normalised(sample: Path, width: int, standardize: bool, compute: Compute) -> tuple[Tensor, Tensor, Tensor]:
    """A file of float32 rows as (points, mean, scale): centred, and of unit mean squared length.

    `standardize` scales each dimension by its own spread; otherwise distances keep their proportions.
    """

    count, block_rows = sample.stat().st_size // (4 * width), 4 * _ROWS

    def read_block(first_row: int) -> Tensor:
        block = torch.empty(min(block_rows, count - first_row), width, pin_memory=compute.is_gpu)
        with sample.open("rb") as file:
            file.seek(4 * first_row * width)
            file.readinto(block.numpy())
        return block

    def blocks() -> Iterator[Tensor]:
        first_rows = range(0, count, block_rows)
        on_host = ordered_map(read_block, first_rows, _READ_THREADS) if compute.is_gpu else map(read_block, first_rows)
        return (block.to(compute.device, non_blocking=True) for block in on_host)

    total, squares = torch.zeros(2, width, dtype=torch.float64, device=compute.device)
    for block in blocks():
        exact = block.double()
        total += exact.sum(0)
        squares += exact.square_().sum(0)
    if not squares.isfinite().all():
        raise UserError("the encoder's features are not finite: set 'precision: fp32'")
    variance = (squares / count - (total / count) ** 2).clamp(min=1e-12)
    mean = (total / count).float()
    scale = (width * (variance if standardize else variance.mean().expand(width))).sqrt().float()
    points = torch.empty(count, width, dtype=compute.dtype, device=compute.device)
    for rows, block in zip(points.split(block_rows), blocks(), strict=True):
        rows.copy_(block.sub_(mean).div_(scale))
    return points, mean.cpu(), scale.cpu()


def strides(iterations: int, points_a_cluster: int) -> list[int]:
    """Early passes only place the centroids roughly, so they see every fourth or second point."""
    wanted = [4] * (iterations // 2) + [2] * (iterations // 4)
    widest = max(stride for stride in (1, 2, 4) if stride == 1 or points_a_cluster >= _FEWEST_POINTS * stride)
    return [min(stride, widest) for stride in wanted] + [1] * (iterations - len(wanted))


def _add_rows(sums: Tensor, indices: Tensor, rows: Tensor) -> None:
    """In a fixed order on either device: on a GPU `index_add_` uses atomics, and on a CPU `index_put_` does."""
    if sums.is_cpu:
        sums.index_add_(0, indices, rows)
    else:
        sums.index_put_((indices,), rows, accumulate=True)


def fit_kmeans(points: Tensor, clusters: int, iterations: int, seed: int, compute: Compute) -> Tensor:
    """Float32 centroids of `points`, which should be centred and of about unit length to survive half precision."""
    if len(points) < clusters:
        raise UserError(f"K-means has {len(points)} frames for {clusters} clusters: lower kmeans.clusters")
    points = points.to(compute.device, compute.dtype)
    generator = torch.Generator().manual_seed(seed)
    centroids = points[torch.randperm(len(points), generator=generator)[:clusters]].float()
    sums = torch.zeros(clusters, points.shape[1], device=compute.device)
    labels = torch.full((len(points),), clusters, device=compute.device)  # No point is assigned yet.
    rows = _ROWS if points.is_cpu else 64 * _ROWS
    for stride in progress(strides(iterations, len(points) // clusters), "K-means"):
        nearest = labels.clone()
        found = compute.map(Codebook(centroids, compute).nearest, points[::stride].split(rows))
        nearest[::stride] = torch.cat(list(found))
        moved = (nearest != labels).nonzero()[:, 0]
        if len(moved) == 0 and stride == 1:
            break
        for block in moved.split(rows):
            values = points[block].float()
            _add_rows(sums, nearest[block], values)
            was_assigned = labels[block] < clusters
            _add_rows(sums, labels[block][was_assigned], values[was_assigned].neg_())
        labels = nearest
        counts = torch.bincount(labels, minlength=clusters)[:clusters]
        centroids = sums / counts.clamp(min=1)[:, None]
        empty = (counts == 0).nonzero()[:, 0]
        centroids[empty] = points[torch.randint(len(points), (len(empty),), generator=generator)].float()
    return centroids.cpu()
