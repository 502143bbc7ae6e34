"""LoRA in the fast path: merged into the weights for inference, and stacked across layers for training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.compute import Compute
from espnet_ext.decoder.kernels import FrozenProjection


@dataclass(frozen=True)
class Adapter:
    """LoRA matrices, under the names that peft saves them with."""

    tensors: Mapping[str, Tensor]
    scale: float

    def get_factors(self, module: str) -> tuple[Tensor, Tensor] | None:
        """lora_A (rank, inputs) and lora_B (outputs, rank), if `module` is adapted."""
        lora_a, lora_b = (f"base_model.model.{module}.lora_{half}.weight" for half in "AB")
        return (self.tensors[lora_a], self.tensors[lora_b]) if lora_a in self.tensors else None


class LayerProjections:
    """In every layer, the `modules` that read one input, as one matrix product."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        modules: Sequence[str],
        layer_count: int,
        adapter: Adapter,
        compute: Compute,
        trainable: bool,
    ) -> None:
        self.adapter, self.dtype = adapter, compute.dtype
        if "mlp.down_proj" in modules:  # The outliers of down_proj's input are past what int8 can hold.
            compute = replace(compute, int8=False)
        self.names = [[f"model.layers.{layer}.{module}" for module in modules] for layer in range(layer_count)]
        self.output_sizes = [len(weights[f"{name}.weight"]) for name in self.names[0]]
        self.has_factors = trainable and any(map(adapter.get_factors, self.names[0]))
        self.layers = []
        for names in self.names:
            matrices = [weights[f"{name}.weight"].to(compute.device) for name in names]
            for index, factors in enumerate(map(adapter.get_factors, names)):
                if factors and not trainable:
                    lora_a, lora_b = (factor.to(compute.device) for factor in factors)
                    matrices[index] = torch.addmm(matrices[index].float(), lora_b, lora_a, alpha=adapter.scale)
            biases = [weights[f"{name}.bias"] for name in names if f"{name}.bias" in weights]
            fused = torch.cat([matrix.to(compute.dtype) for matrix in matrices])
            self.layers.append(FrozenProjection(fused, torch.cat(biases) if biases else None, compute, trainable))

    def stack_factors(self) -> tuple[Tensor, Tensor]:
        """All lora_A as (layers, ranks, inputs), and all lora_B, scaled, as block-diagonal (layers, outputs, ranks)."""
        stacked_a, stacked_b, first_output = [], [], 0
        for names, size in zip(zip(*self.names, strict=True), self.output_sizes, strict=True):
            if factors := [pair for pair in map(self.adapter.get_factors, names) if pair]:
                lora_a, lora_b = map(torch.stack, zip(*factors, strict=True))
                padding = 0, 0, first_output, sum(self.output_sizes) - first_output - size
                stacked_a.append(lora_a.to(self.dtype))
                stacked_b.append(F.pad((lora_b * self.adapter.scale).to(self.dtype), padding))
            first_output += size
        return torch.cat(stacked_a, 1), torch.cat(stacked_b, 2)


class _LoraProjection(torch.autograd.Function):
    """x @ W.T + (x @ A.T) @ B.T. Both directions add the low-rank term inside a product, with no separate sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lora_a: Tensor, lora_b: Tensor, frozen: FrozenProjection) -> Tensor:
        low_rank = x @ lora_a.T
        ctx.save_for_backward(x, low_rank, lora_a, lora_b)
        ctx.frozen = frozen
        return frozen.forward(x).addmm_(low_rank, lora_b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, low_rank, lora_a, lora_b = ctx.saved_tensors
        low_rank_grad = grad @ lora_b
        x_grad = ctx.frozen.compute_input_grad(grad).addmm_(low_rank_grad, lora_a)
        return x_grad, low_rank_grad.T @ x, grad.T @ low_rank, None


def bind_factors(projections: LayerProjections, stacked: Iterator[Tensor]) -> Sequence[Callable[[Tensor], Tensor]]:
    """Each layer's linear map. If it trains LoRA, the next two of `stacked` are its `stack_factors`."""
    if not projections.has_factors:
        return projections.layers
    layers = zip(projections.layers, next(stacked).unbind(), next(stacked).unbind(), strict=True)
    return [partial(_apply_lora, *layer) for layer in layers]


def _apply_lora(frozen: FrozenProjection, lora_a: Tensor, lora_b: Tensor, x: Tensor) -> Tensor:
    return _LoraProjection.apply(x, lora_a, lora_b, frozen)
