"""Replays a differentiable function as CUDA graphs, one for each direction and input shape."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

_MAX_GRAPHS = 32


class _Capture:
    """The graphs of one input shape, and the static tensors that they read and write."""

    def __init__(self, function: Callable[..., Tensor], inputs: tuple[Tensor, ...], pool: Any) -> None:
        self.inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.forward.capture_begin(pool, capture_error_mode="thread_local")
        output = function(*self.inputs)
        self.forward.capture_end()
        self.output, self.output_grad = output.detach(), torch.empty_like(output)
        self.input_grads: tuple[Tensor, ...] = ()
        if output.requires_grad:
            self.backward.capture_begin(pool, capture_error_mode="thread_local")
            self.input_grads = torch.autograd.grad(output, _get_differentiable(self.inputs), self.output_grad)
            self.backward.capture_end()


def _get_differentiable(tensors: Any) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


class _Replay(Function):
    @staticmethod
    def forward(ctx: Any, capture: _Capture, *inputs: Tensor) -> Tensor:
        ctx.capture = capture
        for static, tensor in zip(capture.inputs, inputs, strict=True):
            static.detach().copy_(tensor)
        capture.forward.replay()
        return capture.output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        capture = ctx.capture
        capture.output_grad.copy_(grad)
        capture.backward.replay()
        grads = iter(capture.input_grads)
        return None, *(next(grads).clone() if static.requires_grad else None for static in capture.inputs)


class GraphedFunction:
    """Calls `function(setting, *tensors)`, which must not read tensor values on the host.

    All graphs share one memory pool, so a call's backward pass must run before the next call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.stream = function, torch.cuda.Stream(device)
        self.captures: dict[Hashable, _Capture] = {}
        self.pool: Any = None
        self.pool_size = False, 0

    def __call__(self, setting: Hashable, *tensors: Tensor) -> Tensor:
        """The activations' size must grow with `len(tensors[0])`."""
        key = setting, *((tensor.shape, tensor.requires_grad) for tensor in tensors)
        if key not in self.captures:
            capture = self._capture(lambda *static: self.function(setting, *static), tensors)
            self.captures[key] = capture
        return _Replay.apply(self.captures[key], *tensors)

    def _capture(self, function: Callable[..., Tensor], tensors: tuple[Tensor, ...]) -> _Capture:
        size = bool(_get_differentiable(tensors)), len(tensors[0])  # Saved activations outweigh any number of rows.
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            # A pool's blocks can be split but not joined, so a larger shape starts a new pool.
            if size > self.pool_size or len(self.captures) >= _MAX_GRAPHS:
                self.captures.clear()
                torch.cuda.empty_cache()
                _warm_up(function, tensors)
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                self.pool, self.pool_size = torch.cuda.graph_pool_handle(), size
            capture = _Capture(function, tensors, self.pool)
        torch.cuda.synchronize()
        return capture


def _warm_up(function: Callable[..., Tensor], tensors: tuple[Tensor, ...]) -> None:
    """Compiles kernels and allocates cuBLAS's workspaces, which a capture may not do."""
    inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    if (output := function(*inputs)).requires_grad:
        torch.autograd.grad(output, _get_differentiable(inputs), torch.zeros_like(output))
