"""The LLM's operations, with gradients written out for frozen weights, which saves both passes and memory.

Each function runs its Triton kernel if `compute.fused_kernels` is set, and plain PyTorch otherwise.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from espnet_ext.common.compute import Compute, FrozenLinear

_CPU_LOGITS_PER_CHUNK, _GPU_LOGITS_PER_CHUNK = 1 << 23, 1 << 28
_CPU_CACHE_ELEMENTS = 1 << 20
_HEAD_ALIGNMENT = 64  # cuBLAS uses its fastest kernels only for aligned sizes.


@cache
def _get_triton_kernels() -> Any:
    """Imported on demand, since a CPU build of torch has no Triton."""
    return import_module("espnet_ext.decoder.triton_kernels")


class FrozenProjection:
    """A frozen linear map, which passes gradients to its input if it is `trainable`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, compute: Compute, trainable: bool) -> None:
        # In float32 the BLAS is as fast as oneDNN for a training batch, and needs no second copy of the weight.
        self.forward = FrozenLinear(weight, bias, compute, prepack=not trainable or compute.dtype != torch.float32)
        # oneDNN's layout serves one direction only; elsewhere the backward pass reads the same weight.
        self._transposed = FrozenLinear(weight.T, None, compute) if trainable and self.forward.packed else None

    def __call__(self, x: Tensor) -> Tensor:
        return _FrozenProjectionFunction.apply(x, self) if x.requires_grad else self.forward(x)

    def compute_input_grad(self, grad: Tensor) -> Tensor:
        return self._transposed(grad) if self._transposed else grad.to(self.forward.dtype) @ self.forward.weight


class _FrozenProjectionFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: FrozenProjection) -> Tensor:
        ctx.projection = projection
        return projection.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.projection.compute_input_grad(grad), None


class _RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse_rms: Tensor = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, inverse_rms = ctx.saved_tensors
        weighted = grad.float() * weight
        projection = (weighted * x).mean(-1, keepdim=True) * inverse_rms.square()
        return weighted.addcmul_(x, projection, value=-1).mul_(inverse_rms), None, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    if x.is_cpu and x.requires_grad:
        return _RmsNorm.apply(x, weight, eps, dtype)
    return F.rms_norm(x, weight.shape, weight, eps).to(dtype)


def add_rms_norm(
    x: Tensor, delta: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, compute: Compute
) -> tuple[Tensor, Tensor]:
    """The float32 residual stream `x + delta`, and its RMSNorm in `dtype`. All are (tokens, hidden_size)."""
    if compute.fused_kernels:
        return _get_triton_kernels().add_rms_norm(x, delta, weight, eps, dtype)
    total = delta.float() + x
    return total, rms_norm(total, weight, eps, dtype)


class RotaryEmbedding:
    """RoPE at `positions` (tokens,), with `frequencies` (head_dim / 2,)."""

    def __init__(self, positions: Tensor, frequencies: Tensor, compute: Compute) -> None:
        angles = positions[:, None] * frequencies
        self.fused, self.cos, self.sin = compute.fused_kernels, angles.cos(), angles.sin()
        if not self.fused:
            self.cos = torch.cat([self.cos, self.cos], 1)[:, None].to(compute.dtype)
            self.sin = torch.cat([-self.sin, self.sin], 1)[:, None].to(compute.dtype)

    def __call__(self, qkv: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
        """Splits (tokens, heads + 2 * kv_heads, head_dim) into the rotated query, the rotated key and the value."""
        if self.fused:
            return _get_triton_kernels().apply_rope(qkv, self.cos, self.sin, kv_heads)
        query_key, value = qkv.split([qkv.shape[1] - kv_heads, kv_heads], 1)
        rotated = torch.addcmul(query_key * self.cos, query_key.roll(qkv.shape[2] // 2, -1), self.sin)
        return *rotated.split([rotated.shape[1] - kv_heads, kv_heads], 1), value


def swiglu(gate_up: Tensor, compute: Compute) -> Tensor:
    """silu(gate) * up, from (tokens, 2 * intermediate_size)."""
    if gate_up.requires_grad:
        return _SwiGlu.apply(gate_up, compute)
    if compute.fused_kernels:
        output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _get_triton_kernels().launch_swiglu(gate_up, output, None)
        return output
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


class _SwiGlu(Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, compute: Compute) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.fused = compute.fused_kernels
        return swiglu(gate_up.detach(), compute)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (gate_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_up)
        if ctx.fused:
            _get_triton_kernels().launch_swiglu(gate_up, grad.contiguous(), result)
            return result, None
        (gate, up), (gate_grad, up_grad) = gate_up.chunk(2, -1), result.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=gate_grad)
        torch.mul(F.silu(gate), grad, out=up_grad)
        return result, None


class OutputHead:
    """The frozen projection from final states to the logits of the `size` output tokens."""

    def __init__(self, weight: Tensor, compute: Compute, trainable: bool) -> None:
        self.size, self.compute = len(weight), compute
        padding = -self.size % _HEAD_ALIGNMENT if compute.is_gpu or compute.fused_kernels else 0
        self.projection = FrozenProjection(F.pad(weight, (0, 0, 0, padding)), None, compute, trainable)

    def __call__(self, states: Tensor) -> Tensor:
        return self.projection(states)[:, : self.size]

    def compute_loss(self, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Summed cross-entropy and the count of correct predictions. Negative `targets` are ignored."""
        return _HeadLoss.apply(states, targets, self)


class _HeadLoss(Function):
    """The gradient is taken chunk by chunk in the forward pass, so no logits are kept."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, targets: Tensor, head: OutputHead) -> tuple[Tensor, Tensor]:
        chunk_rows = max(1, (_CPU_LOGITS_PER_CHUNK if states.is_cpu else _GPU_LOGITS_PER_CHUNK) // head.size)
        losses, correct, ctx.grads = [], [], []
        for chunk, chunk_targets in zip(states.split(chunk_rows), targets.split(chunk_rows), strict=True):
            logits = head.projection.forward(chunk)
            if head.compute.fused_kernels:
                loss, is_correct, grad = _get_triton_kernels().compute_cross_entropy(logits, chunk_targets, head.size)
            else:
                logits[:, head.size :] = -torch.inf
                loss, is_correct, grad = _compute_cross_entropy(logits, chunk_targets)
            losses.append(loss)
            correct.append(is_correct)
            if ctx.needs_input_grad[0]:
                ctx.grads.append(head.projection.compute_input_grad(grad))
        correct_count = torch.cat(correct).sum(dtype=torch.float32)
        ctx.mark_non_differentiable(correct_count)
        return torch.cat(losses).sum(), correct_count

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        return torch.cat(ctx.grads).float() * grad, None, None


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, whether its target has the highest logit, and the loss's gradient."""
    counted, targets = targets[:, None] >= 0, targets[:, None].clamp(min=0)
    scores = logits.float()
    target_scores = scores.sub_(scores.amax(1, keepdim=True)).gather(1, targets)
    mass = scores.exp_().sum(1, keepdim=True)
    grad = scores.scatter_add_(1, targets, -mass).mul_(counted / mass)
    return (mass.log() - target_scores) * counted, (target_scores == 0) & counted, grad


def summarize_blocks(logits: Tensor, block_size: int, compute: Compute) -> tuple[Tensor, Tensor]:
    """For `logits` (rows, size): the maximum of each `block_size` columns (rows, blocks), and the logsumexp (rows,)."""
    if compute.fused_kernels:
        with torch.cuda.device_of(logits):
            return _get_triton_kernels().summarize_blocks(logits, block_size)
    size, maxima, normalizers = logits.shape[1], [], []
    for chunk in logits.split(max(1, (_CPU_CACHE_ELEMENTS if logits.is_cpu else _GPU_LOGITS_PER_CHUNK) // size)):
        padded = F.pad(chunk.float(), (0, -size % block_size), value=-torch.inf).unflatten(1, (-1, block_size))
        maxima.append(padded.amax(2))
        shift = maxima[-1].amax(1).clamp(min=-1e30)
        # The sum goes block by block, so that a row's rounding depends neither on the row count nor on the threads.
        normalizers.append((padded - shift[:, None, None]).exp_().sum(2).sum(1).log_() + shift)
    return torch.cat(maxima), torch.cat(normalizers)
