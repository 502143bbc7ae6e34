"""The LLM's pointwise and row-wise operations in Triton. `kernels.py` has the plain counterpart of each.

No kernel takes the number of rows, so none is compiled again for a new batch. Inputs are contiguous unless stated.
"""

# mypy: allow-untyped-decorators
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from espnet_ext.common.compute import round_up_to_power_of_two

_POINTWISE_BLOCK, _VOCABULARY_BLOCK = 1024, 8192


@triton.jit
def _add_rms_norm_kernel(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normalized: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    row = tl.load(x + offsets, mask, 0.0) + tl.load(delta + offsets, mask, 0.0).to(tl.float32)
    tl.store(total + offsets, row, mask)
    inverse_rms = tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    tl.store(normalized + offsets, row * inverse_rms * tl.load(weight + columns, mask, 0.0), mask)


@triton.jit
def _add_rms_norm_backward_kernel(
    total: tl.tensor,
    weight: tl.tensor,
    total_grad: tl.tensor,
    normalized_grad: tl.tensor,
    x_grad: tl.tensor,
    delta_grad: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    row = tl.load(total + offsets, mask, 0.0)
    weighted = tl.load(normalized_grad + offsets, mask, 0.0).to(tl.float32) * tl.load(weight + columns, mask, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(row * row) / SIZE + eps)
    projection = tl.sum(weighted * row) / SIZE * inverse_rms * inverse_rms
    grad = (weighted - row * projection) * inverse_rms + tl.load(total_grad + offsets, mask, 0.0)
    tl.store(x_grad + offsets, grad, mask)
    tl.store(delta_grad + offsets, grad, mask)


def add_rms_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if x.requires_grad or delta.requires_grad:
        return _AddRmsNorm.apply(x, delta, weight, eps, dtype)
    total, normalized, size = torch.empty_like(x), torch.empty_like(x, dtype=dtype), x.shape[1]
    _add_rms_norm_kernel[(len(x),)](x, delta, weight, total, normalized, eps, size, round_up_to_power_of_two(size))
    return total, normalized


class _AddRmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, delta: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
        total, normalized = add_rms_norm(x.detach(), delta.detach(), weight, eps, dtype)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.delta_dtype = eps, delta.dtype
        return total, normalized

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, normalized_grad: Tensor) -> Any:
        total, weight = ctx.saved_tensors
        grads, size = (torch.empty_like(total), torch.empty_like(total, dtype=ctx.delta_dtype)), total.shape[1]
        _add_rms_norm_backward_kernel[(len(total),)](
            total,
            weight,
            total_grad.contiguous(),
            normalized_grad.contiguous(),
            *grads,
            ctx.eps,
            size,
            round_up_to_power_of_two(size),
        )
        return *grads, None, None, None


@triton.jit
def _move_heads(
    fused: tl.tensor,
    separate: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Rotates one token's heads from `fused` into `separate`, or by the inverse angle the other way."""
    heads, dims = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    offsets, mask = heads * 2 * HALF + dims, (heads < HEADS) & (dims < HALF)
    source, target = fused, separate
    if BACKWARD:
        source, target, sin = separate, fused, -sin
    first = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    second = tl.load(source + offsets + HALF, mask, 0.0).to(tl.float32)
    tl.store(target + offsets, first * cos - second * sin, mask)
    tl.store(target + offsets + HALF, second * cos + first * sin, mask)


@triton.jit
def _rope_kernel(
    qkv: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    cos = tl.load(cos_table + token * HALF + dims, dims < HALF, 0.0)
    sin = tl.load(sin_table + token * HALF + dims, dims < HALF, 0.0)
    query_size: tl.constexpr = 2 * HALF * HEADS
    kv_size: tl.constexpr = 2 * HALF * KV_HEADS
    row = qkv + token * (query_size + 2 * kv_size)
    _move_heads(row, query + token * query_size, cos, sin, HEADS, HALF, BLOCK_H, BLOCK_D, BACKWARD)
    _move_heads(row + query_size, key + token * kv_size, cos, sin, KV_HEADS, HALF, BLOCK_KV, BLOCK_D, BACKWARD)
    row += query_size + kv_size
    _move_heads(row, value + token * kv_size, 1.0, 0.0, KV_HEADS, HALF, BLOCK_KV, BLOCK_D, BACKWARD)


def _launch_rope(qkv: Tensor, parts: tuple[Tensor, ...], cos: Tensor, sin: Tensor, backward: bool) -> None:
    sizes = parts[0].shape[1], parts[1].shape[1], cos.shape[1]
    _rope_kernel[(len(qkv),)](
        qkv, *parts, cos, sin, *sizes, *map(round_up_to_power_of_two, sizes), backward, num_warps=2
    )


def apply_rope(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
    if qkv.requires_grad:
        return _Rope.apply(qkv, cos, sin, kv_heads)
    tokens, all_heads, head_dim = qkv.shape
    parts = tuple(qkv.new_empty(tokens, heads, head_dim) for heads in (all_heads - 2 * kv_heads, kv_heads, kv_heads))
    _launch_rope(qkv, parts, cos, sin, backward=False)
    return parts


class _Rope(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.shape = qkv.shape
        return apply_rope(qkv.detach(), cos, sin, kv_heads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        qkv_grad, (cos, sin) = grads[0].new_empty(ctx.shape), ctx.saved_tensors
        _launch_rope(qkv_grad, tuple(grad.contiguous() for grad in grads), cos, sin, backward=True)
        return qkv_grad, None, None, None


@triton.jit
def _swiglu_kernel(
    gate_up: tl.tensor, output: tl.tensor, gate_up_grad: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Without `gate_up_grad` it writes `output`. With it, `output` holds the output's gradient."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row, columns = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = row * 2 * SIZE + columns, columns < SIZE
    gate = tl.load(gate_up + offsets, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + offsets + SIZE, mask, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if gate_up_grad is None:
        tl.store(output + row * SIZE + columns, gate * sigmoid * up, mask)
    else:
        grad = tl.load(output + row * SIZE + columns, mask, 0.0).to(tl.float32) * sigmoid
        tl.store(gate_up_grad + offsets, grad * up * (1 + gate * (1 - sigmoid)), mask)
        tl.store(gate_up_grad + offsets + SIZE, grad * gate, mask)


def launch_swiglu(gate_up: Tensor, output: Tensor, gate_up_grad: Tensor | None) -> None:
    rows, size = output.shape
    _swiglu_kernel[(rows * -(-size // _POINTWISE_BLOCK),)](gate_up, output, gate_up_grad, size, _POINTWISE_BLOCK)


@triton.jit
def _cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    correct: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, target = logits + index.to(tl.int64) * STRIDE, tl.load(targets + index)
    target_logit = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    maximum, mass = float("-inf"), 0.0
    for start in range(0, STRIDE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.where(columns < SIZE, tl.load(row + columns, columns < STRIDE, 0.0).to(tl.float32), float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(block))
        mass = mass * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(block - new_maximum))
        maximum = new_maximum
    normalizer = maximum + tl.log(mass)
    tl.store(losses + index, tl.where(target >= 0, normalizer - target_logit, 0.0))
    tl.store(correct + index, ((target >= 0) & (target_logit == maximum)).to(tl.float32))
    tl.debug_barrier()  # Every thread has read `target_logit` before its column is overwritten.
    for start in range(0, STRIDE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        probabilities = tl.exp(tl.load(row + columns, columns < STRIDE, 0.0).to(tl.float32) - normalizer)
        grad = tl.where(columns == target, probabilities - 1, probabilities)
        tl.store(row + columns, tl.where((columns < SIZE) & (target >= 0), grad, 0.0), columns < STRIDE)


def compute_cross_entropy(logits: Tensor, targets: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient overwrites `logits`."""
    losses, correct = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    stride = logits.shape[1]
    block = min(_VOCABULARY_BLOCK, round_up_to_power_of_two(stride))
    _cross_entropy_kernel[(len(logits),)](logits, targets, losses, correct, stride, size, block, num_warps=16)
    return losses, correct, logits


@triton.jit
def _summarize_blocks_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    normalizers: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS_PER_PROGRAM: tl.constexpr,
) -> None:
    count: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row, blocks = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM),
    )
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * STRIDE + columns, columns < STRIDE, 0.0).to(tl.float32)
    values = tl.where(columns < SIZE, values, float("-inf"))
    block_maxima = tl.max(values, 1)
    tl.store(maxima + row * count + blocks, block_maxima, blocks < count)
    shift = tl.maximum(tl.max(block_maxima), -1e30)
    normalizer = shift + tl.log(tl.sum(tl.exp(values - shift)))
    tl.store(normalizers + row * tl.num_programs(1) + tl.program_id(1), normalizer)


def summarize_blocks(logits: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """`logits` may be the first columns of a wider matrix."""
    rows, size = logits.shape
    programs = -(-size // _VOCABULARY_BLOCK)
    maxima = logits.new_empty(rows, -(-size // block_size), dtype=torch.float32)
    normalizers = maxima.new_empty(rows, programs)
    _summarize_blocks_kernel[rows, programs](
        logits, maxima, normalizers, logits.stride(0), size, block_size, _VOCABULARY_BLOCK // block_size, num_warps=8
    )
    return maxima, normalizers.logsumexp(1)
