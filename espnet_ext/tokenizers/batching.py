"""Feeds waveforms to a device: read ahead on threads, and batched where that pays. This does not import torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from espnet_ext.common.errors import UserError
from espnet_ext.common.parallel import iter_batches, ordered_map
from espnet_ext.data.audio import SAMPLE_RATE, Wave
from espnet_ext.tokenizers.base import Tokenizer, Units

if TYPE_CHECKING:
    from espnet_ext.common.compute import Compute

K = TypeVar("K")
R = TypeVar("R")

_GPU_BATCH_SAMPLES = 400 * SAMPLE_RATE
_MIN_COUNTED_SAMPLES = 4 * SAMPLE_RATE  # Bounds the clips in a batch, since Whisper may pad each one to 30 s.


def prefetch(load: Callable[[K], R], items: Iterable[K], compute: "Compute") -> Iterator[R]:
    """Maps `load` on all cores while a GPU computes, and on one thread where the cores do the computing."""
    return ordered_map(load, items, None if compute.is_gpu else 1)


def map_waveforms(
    function: Callable[[Sequence[K], Sequence[Wave]], Sequence[R]],
    items: Iterable[tuple[K, Wave | None]],
    compute: "Compute",
) -> Iterator[tuple[K, R | None]]:
    """Yields each item's key and result, in order. An item without a waveform passes through with the result None.

    `function` takes the keys and waveforms of a batch, which on a CPU is one waveform.
    """

    def run_batch(batch: list[tuple[K, Wave | None]]) -> list[tuple[K, R | None]]:
        keys, waves = [key for key, wave in batch if wave is not None], [wave for _, wave in batch if wave is not None]
        results = iter(function(keys, waves) if waves else ())
        return [(key, None if wave is None else next(results)) for key, wave in batch]

    def count_samples(item: tuple[K, Wave | None]) -> int:
        return 1 if item[1] is None else max(len(item[1]), _MIN_COUNTED_SAMPLES)

    # A CPU's limit has room for a short waveform and the marker after it, never for two waveforms.
    max_samples = _GPU_BATCH_SAMPLES if compute.is_gpu else _MIN_COUNTED_SAMPLES + 1
    for results in compute.map(run_batch, iter_batches(items, count_samples, max_samples)):
        yield from results


def tokenize_batch(tokenizers: Sequence[Tokenizer], waves: Sequence[Wave]) -> list[tuple[Units, ...]]:
    """For each of `waves`, its checked units from each of `tokenizers`."""
    columns = []
    for tokenizer in tokenizers:
        rows = tokenizer.encode_batch(waves)
        if len(rows) != len(waves):
            raise UserError(f"{type(tokenizer).__name__}.encode_batch gave {len(rows)} rows for {len(waves)} waveforms")
        columns.append([check_units(tokenizer, row) for row in rows])
    return list(zip(*columns, strict=True))


def check_units(tokenizer: Tokenizer, row: Units) -> Units:
    units = np.asarray(row)
    if units.ndim != 1 or (
        len(units) and (units.dtype.kind not in "iu" or units.min() < 0 or units.max() >= tokenizer.n_units)
    ):
        raise UserError(f"{type(tokenizer).__name__}.encode must return one row of integers below {tokenizer.n_units}")
    return units.astype(np.int32)
