"""The transformer that wav2vec2, HuBERT, WavLM, MMS and Whisper share, for inference on packed utterances."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.compute import Compute, FrozenLinear, attention, get_offsets, upload

_CPU_SCORES = 1 << 19  # Attention takes as many heads at a time as fit in a core's cache.


@dataclass(frozen=True)
class Weights:
    """A state dict seen from one of its modules."""

    tensors: Mapping[str, Tensor]
    compute: Compute
    eps: float = 1e-5
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return Weights(self.tensors, self.compute, self.eps, f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name].detach().to(self.compute.device)

    def bias(self, name: str) -> Tensor:
        weight = self[f"{name}.weight"]
        return self[f"{name}.bias"] if f"{name}.bias" in self else weight.new_zeros(len(weight))

    def linear(self, *names: str) -> FrozenLinear:
        """The named projections as one product. A convolution's kernel is flattened to match `patches`."""
        weight = torch.cat([self[f"{name}.weight"] for name in names])
        flat = weight.transpose(1, 2).flatten(1) if weight.dim() == 3 else weight
        return FrozenLinear(flat, torch.cat([self.bias(name) for name in names]), self.compute)

    def norm(self, name: str) -> "Norm":
        return Norm(
            self[f"{name}.weight"].float().clone(), self[f"{name}.bias"].float().clone(), self.eps, self.compute
        )


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor
    eps: float
    compute: Compute

    @property
    def parameters(self) -> tuple[Tensor, Tensor, float]:
        return self.weight, self.bias, self.eps

    def __call__(self, x: Tensor) -> Tensor:
        # A CPU normalises half precision input with float32 parameters in one step; CUDA wants one type.
        return F.layer_norm(x if x.is_cpu else x.float(), self.weight.shape, *self.parameters)

    def add_and_normalize(self, x: Tensor, delta: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The float32 sum `x + delta`, and its LayerNorm in `dtype` or float32. All are (frames, hidden_size)."""
        if self.compute.fused_kernels:
            from espnet_ext.tokenizers.encoders.triton_kernels import add_layer_norm

            return add_layer_norm(x, delta, self.parameters, dtype, gelu=False)
        total = x if delta is None else x + delta
        return total, self(total)


def patches(x: Tensor, kernel: int, stride: int) -> Tensor:
    """Time by channels to overlapping windows, so that a convolution is one matrix product."""
    channels = x.shape[1]
    return x.contiguous().view(-1).unfold(0, kernel * channels, stride * channels).contiguous()


class PackedSelfAttention:
    """Attention within each of the utterances of `lengths` frames, which lie end to end.

    `distance_bias` (heads, 2 * max_distance + 1) is WavLM's, by key position minus query position.
    """

    def __init__(self, lengths: Sequence[int], distance_bias: Tensor | None, compute: Compute) -> None:
        self.lengths, self.distance_bias, self.fused = list(lengths), distance_bias, compute.fused_kernels
        self.offsets = upload(get_offsets(lengths), compute.device) if self.fused else None
        self.biases = [None if self.fused else self._expand_bias(length) for length in lengths]

    def _expand_bias(self, frames: int) -> Tensor | None:
        """(1, heads, frames, frames)"""
        if self.distance_bias is None:
            return None
        max_distance = self.distance_bias.shape[1] // 2
        distances = torch.arange(1 - frames, frames, device=self.distance_bias.device).clamp(
            -max_distance, max_distance
        )
        return self.distance_bias[:, distances + max_distance].unfold(1, frames, 1).flip(1)[None]

    def __call__(self, qkv: Tensor, gates: Tensor | None) -> Tensor:
        """From `qkv` (frames, 3, heads, head_dim) and the bias's `gates` (frames, heads) to (frames, hidden_size)."""
        if self.offsets is not None:
            from espnet_ext.common.triton_attention import attend_packed

            return attend_packed(qkv, self.offsets, max(self.lengths), gates, self.distance_bias)
        heads, output, stop = qkv.shape[2], torch.empty_like(qkv[:, 0]), 0
        for length, position_bias in zip(self.lengths, self.biases, strict=True):
            frames = slice(stop, stop := stop + length)
            stores_scores = qkv.is_cpu and (qkv.dtype == torch.bfloat16 or position_bias is not None)
            step = max(1, _CPU_SCORES // length**2) if stores_scores else heads
            for some in (slice(first, first + step) for first in range(0, heads, step)):
                bias = None
                if position_bias is not None and gates is not None:
                    bias = position_bias[:, some] * gates[frames, some].T[:, :, None].to(qkv.dtype)
                query, key, value = qkv[None, frames, :, some].permute(2, 0, 3, 1, 4)
                output[frames, some] = attention(query, key, value, bias)[0].transpose(0, 1)
        return output.flatten(1)


class Block:
    """One layer, with the names of transformers' wav2vec2. Its two branches map (frames, hidden_size) to the same."""

    def __init__(self, weights: Weights, heads: int) -> None:
        self.heads, self.compute = heads, weights.compute
        attention_weights = weights.under("attention")
        self.qkv, self.out = (
            attention_weights.linear("q_proj", "k_proj", "v_proj"),
            attention_weights.linear("out_proj"),
        )
        self.up = weights.linear("feed_forward.intermediate_dense")
        self.down = weights.linear("feed_forward.output_dense")
        self.attention_norm, self.feed_forward_norm = weights.norm("layer_norm"), weights.norm("final_layer_norm")
        self.gate = _PositionGate(attention_weights, heads) if "gru_rel_pos_const" in attention_weights else None

    def attend(self, x: Tensor, packed: PackedSelfAttention) -> Tensor:
        return self.out(packed(self.qkv(x).view(len(x), 3, self.heads, -1), self.gate(x) if self.gate else None))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x, gelu=True))


class _PositionGate:
    """WavLM's weight of the position bias, (frames, heads). All heads are one block-diagonal product."""

    def __init__(self, weights: Weights, heads: int) -> None:
        weight = weights["gru_rel_pos_linear.weight"].float().view(2, 4, -1).sum(1)
        bias = weights["gru_rel_pos_linear.bias"].float().view(2, 4).sum(1)
        compute = weights.compute if weights.compute.fused_kernels else Compute(weight.device, torch.float32)
        self.linear = FrozenLinear(torch.block_diag(*[weight] * heads), bias.repeat(heads), compute)
        self.constant = weights["gru_rel_pos_const"].float().view(-1)

    def __call__(self, x: Tensor) -> Tensor:
        update, reset = self.linear(x).float().sigmoid().view(len(x), -1, 2).unbind(2)
        return update * (reset * self.constant - 1) + 2


class Transformer:
    """Blocks up to `stop`, with a float32 residual stream.

    As in native S3PRL, a pre-norm model's last state includes the final LayerNorm.
    """

    def __init__(self, weights: Weights, depth: int, heads: int, pre_norm: bool, stop: int) -> None:
        self.depth, self.pre_norm, self.compute = depth, pre_norm, weights.compute
        self.norm = weights.norm("layer_norm") if stop >= depth or not pre_norm else torch.nn.Identity()
        self.blocks = [Block(weights.under(f"layers.{i}"), heads) for i in range(min(stop, depth))]

    def __call__(
        self, x: Tensor, lengths: Sequence[int], layers: Collection[int], distance_bias: Tensor | None = None
    ) -> dict[int, list[Tensor]]:
        """`x` (frames, hidden_size) has utterances of `lengths` frames end to end."""
        packed, blocks = PackedSelfAttention(lengths, distance_bias, self.compute), self.blocks[: max(layers)]
        run = self._iter_pre_norm_states if self.pre_norm else self._iter_post_norm_states
        states = enumerate(run(x.float(), blocks, packed))
        return {layer: list(state.split(list(lengths))) for layer, state in states if layer in layers}

    def _iter_pre_norm_states(
        self, x: Tensor, blocks: Sequence[Block], packed: PackedSelfAttention
    ) -> Iterator[Tensor]:
        delta, dtype = None, self.compute.dtype
        for block in blocks:
            x, normalized = block.attention_norm.add_and_normalize(x, delta, dtype)
            yield x
            x, normalized = block.feed_forward_norm.add_and_normalize(x, block.attend(normalized, packed), dtype)
            delta = block.feed_forward(normalized)
        x = x if delta is None else x + delta
        yield self.norm(x) if len(blocks) == self.depth else x

    def _iter_post_norm_states(
        self, x: Tensor, blocks: Sequence[Block], packed: PackedSelfAttention
    ) -> Iterator[Tensor]:
        yield (x := self.norm(x))
        for block in blocks:
            x = block.attention_norm.add_and_normalize(x, block.attend(x, packed), torch.float32)[1]
            yield (x := block.feed_forward_norm.add_and_normalize(x, block.feed_forward(x), torch.float32)[1])
