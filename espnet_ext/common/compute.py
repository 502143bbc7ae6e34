"""The device, its fastest safe precision, and matrix products with frozen weights."""

import ctypes
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.common.parallel import ordered_map
from espnet_ext.common.quantization import Int8Linear, is_worth_quantizing

T = TypeVar("T")
R = TypeVar("R")

TRITON_VARIABLE = "ESPNET_EXT_TRITON"
_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GPU_WORKERS = 2  # One prepares its batch on the host while the GPU runs the other's.
_MIN_ITEMS_PER_WORKER = 4  # With fewer, cores would idle while the last item finishes.


@dataclass(frozen=True)
class Compute:
    """Where and in what precision to compute.

    Attributes:
        fused_kernels: use our Triton kernels, each of which has a plain PyTorch counterpart.
        int8: quantize the large frozen matrix products of inference. All else is in `dtype`, which is then float32.
    """

    device: torch.device
    dtype: torch.dtype
    fused_kernels: bool = False
    int8: bool = False

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Compute":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device.split(":")[0] not in ("cpu", "cuda"):
            raise unknown("device", device, ["auto", "cpu", "cuda", "cuda:N"])
        place = torch.device(device)
        if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
            raise UserError(f"device {device} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs")
        if precision != "auto" and precision not in _PRECISIONS:
            raise unknown("precision", precision, ["auto", *_PRECISIONS])
        _keep_freed_memory()
        # cuDNN's attention builds a plan for every new sequence length, which takes longer than a training step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        dtype = _PRECISIONS.get(precision) or native_dtype(place)
        is_half = dtype != torch.float32
        return cls(
            place, dtype, is_half and _is_triton_enabled(place), precision == "auto" and not is_half and _has_avx2()
        )

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Ordered map without gradients. Many items get one core each, which scales best; a few share all cores."""

        def run_without_gradients(item: T) -> R:
            with torch.inference_mode():
                return function(item)

        if self.is_gpu:
            yield from share_cores(run_without_gradients, items, _GPU_WORKERS, 1)
            return
        threads, remaining = torch.get_num_threads(), iter(items)
        first_items = list(islice(remaining, _MIN_ITEMS_PER_WORKER * threads))
        workers = max(1, len(first_items) // _MIN_ITEMS_PER_WORKER)
        yield from share_cores(run_without_gradients, chain(first_items, remaining), workers)


def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()


def is_ampere_or_newer(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _is_triton_enabled(device: torch.device) -> bool:
    """Triton needs Ampere or newer, and builds its launcher with a C compiler against Python's headers."""
    return (
        os.environ.get(TRITON_VARIABLE) == "1"
        and is_ampere_or_newer(device)
        and find_spec("triton") is not None
        and any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
        and os.path.isfile(os.path.join(sysconfig.get_paths()["include"], "Python.h"))
    )


def upload(values: NDArray[Any] | Sequence[int], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies host values to `device` without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)).to(dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_concatenated(parts: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """As `upload`, for one-dimensional arrays end to end."""
    buffer = torch.empty(sum(map(len, parts)), dtype=dtype, pin_memory=device.type == "cuda")
    np.concatenate(parts, out=buffer.numpy(), casting="unsafe")
    return buffer.to(device, non_blocking=True)


def get_offsets(lengths: Sequence[int]) -> NDArray[np.int32]:
    """The boundaries of sequences that lie end to end, as attention kernels take them."""
    return np.cumsum([0, *lengths], dtype=np.int32)


def round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def share_cores(function: Callable[[T], R], items: Iterable[T], workers: int, each: int = 0) -> Iterator[R]:
    """Maps on `workers` threads, which each compute on `each` cores, or else on an equal share of them."""
    if workers == 1:
        yield from map(function, items)
        return
    threads = torch.get_num_threads()
    try:
        yield from ordered_map(function, items, workers, _workers(workers, each or threads // workers))
    finally:
        torch.set_num_threads(threads)


@cache
def _workers(count: int, each: int) -> ThreadPoolExecutor:
    def take_cores() -> None:
        torch.get_num_threads()  # A thread's first look at this resets it to the process's setting.
        torch.set_num_threads(each)

    # They live as long as the process, since oneDNN and malloc keep their caches by thread.
    return ThreadPoolExecutor(count, initializer=take_cores)


os.register_at_fork(after_in_child=_workers.cache_clear)  # A child has none of the threads.


def native_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if is_ampere_or_newer(device) else torch.float16
    # Emulated bf16 is slower than fp32. oneDNN's own check honours a cap on its instruction set.
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class FrozenLinear:
    """x @ weight.T + bias. On a CPU the weight is laid out once for oneDNN, not at every call.

    A row's result does not depend on the other rows, which keeps hypotheses independent of their batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, compute: Compute, prepack: bool = True) -> None:
        """Without `prepack`, `self.weight` stays a plain matrix, and rounding may depend on the number of rows."""
        self.dtype = compute.dtype
        self.bias = None if bias is None else bias.detach().to(compute.device, compute.dtype)
        self.packed = (
            prepack and compute.device.type == "cpu" and not compute.fused_kernels and _onednn_handles(self.dtype)
        )
        self.quantized = (
            Int8Linear(weight, self.bias) if self.packed and compute.int8 and is_worth_quantizing(weight) else None
        )
        if self.quantized is None:
            self.weight = weight.detach().to(compute.device, compute.dtype).contiguous()
            if self.packed:
                self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 256)

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        x = x.to(self.dtype)
        if gelu and x.is_cuda and self.bias is not None and self.dtype != torch.float32:
            # cuBLASLt's epilogue uses the tanh form, whose error is below half precision's rounding.
            return torch._addmm_activation(self.bias, x, self.weight.T, use_gelu=True)
        if not self.packed:
            y = F.linear(x, self.weight, self.bias)
            return F.gelu(y) if gelu else y
        if len(x) == 1:  # A single row would take another kernel, which rounds differently.
            return self(torch.cat([x, x]), gelu)[:1]
        if self.quantized is not None:
            return torch.ops.aten.gelu_(self.quantized(x)) if gelu else self.quantized(x)
        activation: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *activation)
        return product


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention over batch, head, position, width. `bias` is added to the scores."""
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, key, value, bias)
    # Two oneDNN products take less than half the time of the fused CPU kernel, which doesn't use oneDNN.
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
    return (scores if bias is None else scores.add_(bias)).softmax(-1) @ value


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, so each new tensor would fault all its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """After loading, when the weights' first copies are gone for good."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _onednn_handles(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
