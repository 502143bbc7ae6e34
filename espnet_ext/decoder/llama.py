"""The fast path for Qwen2, Qwen3, Llama 3, SmolLM2 and other Llama-style models, straight from their weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.compute import (
    Compute,
    get_offsets,
    release_freed_memory,
    round_up,
    round_up_to_power_of_two,
    upload,
)
from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.attention import (
    Attention,
    BeamCache,
    FlashAttention,
    build_causal_attention,
    get_packed_positions,
    has_flash_attention,
)
from espnet_ext.decoder.backbone import PackedBatch, TextLoss, get_batch_tokens
from espnet_ext.decoder.cuda_graphs import GraphedFunction
from espnet_ext.decoder.kernels import OutputHead, RotaryEmbedding, add_rms_norm, rms_norm, swiglu
from espnet_ext.decoder.lora import Adapter, LayerProjections, bind_factors

_CPU_MLP_ROWS = 512  # The MLP's wide activations stay in the cache for this many tokens.
_PROJECTIONS = [
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
]


def _get_rope_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), "rope_type": given.get("type", "default")} | given


def _compute_rope_frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    frequencies: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] != "llama3":
        return frequencies
    # Llama 3 divides the low frequencies by `factor`, keeps the high ones, and interpolates between them.
    periods = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(frequencies / rope["factor"], frequencies, ((periods - low) / (high - low)).clamp(0, 1))


def is_supported(config: Mapping[str, Any], lora_targets: Sequence[str]) -> bool:
    return (
        config["model_type"] in ("llama", "qwen2", "qwen3")
        and config.get("hidden_act", "silu") == "silu"
        and _get_rope_config(config)["rope_type"] in ("default", "llama3")
        and not (config.get("use_sliding_window") or config.get("quantization_config"))
        and {module.split(".")[1] for modules in _PROJECTIONS for module in modules}.issuperset(lora_targets)
    )


def pad_to_budget(lengths: Sequence[int], rows: Ints | None) -> tuple[list[int], Ints | None]:
    """Pads a batch to one of few shapes, with a filler sequence, empty sequences, and rows of the filler.

    The token budget is at most 1/16 above the token count, or 64 tokens for a small batch.
    """
    tokens = sum(lengths)
    budget = round_up(tokens + 1, max(64, 1 << max(0, tokens.bit_length() - 5)))
    padded_lengths = [*lengths, budget - tokens, *[0] * (-(len(lengths) + 1) % 8)]
    if rows is None:
        return padded_lengths, None
    return padded_lengths, np.pad(rows, (0, -len(rows) % (budget // 4)), constant_values=tokens)


class Llama:
    """A `Backbone`. The residual stream is float32, and the products are in the device's precision."""

    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        adapter: Adapter,
        output_ids: Tensor,
        compute: Compute,
        trainable: bool,
    ) -> None:
        def load_norm(name: str) -> Tensor:
            return weights[f"model.{name}.weight"].to(compute.device, torch.float32, copy=True)

        self.compute, self.hidden_size, self.eps = compute, config["hidden_size"], config["rms_norm_eps"]
        heads, layers = config["num_attention_heads"], range(config["num_hidden_layers"])
        self.kv_heads = config.get("num_key_value_heads") or heads
        self.head_dim = config.get("head_dim") or self.hidden_size // heads
        self.cache_shape = len(layers), self.kv_heads, self.head_dim
        self.batch_tokens = get_batch_tokens(2 * math.prod(self.cache_shape) * compute.dtype.itemsize, compute)
        self.frequencies = _compute_rope_frequencies(_get_rope_config(config), self.head_dim).to(compute.device)
        table = weights["model.embed_tokens.weight"]
        head = table if config.get("tie_word_embeddings") else weights["lm_head.weight"]
        self.head = OutputHead(head[output_ids], compute, trainable)
        self.projections = [
            LayerProjections(weights, modules, len(layers), adapter, compute, trainable) for modules in _PROJECTIONS
        ]
        self.input_norms = [*(load_norm(f"layers.{i}.input_layernorm") for i in layers), load_norm("norm")]
        self.mlp_norms = [load_norm(f"layers.{i}.post_attention_layernorm") for i in layers]
        self.head_norms = [
            [load_norm(f"layers.{i}.self_attn.{name}_norm") for name in "qk"]
            for i in (layers if config["model_type"] == "qwen3" else ())
        ]
        self.table = table.to(compute.device, copy=True)  # A copy, so that the checkpoint's pages can go.
        # Takes `_compute_static_states`'s arguments. With it, batches are padded to a few shapes.
        self.static_forward: Callable[..., Tensor] | None = None
        release_freed_memory()

    def enable_cuda_graphs(self) -> None:
        """Does nothing without FlashAttention, the one attention whose shapes don't follow the lengths."""
        if has_flash_attention(self.compute, self.head_dim):
            self.static_forward = GraphedFunction(self._compute_static_states, self.compute.device)

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.table).float()

    def compute_states(
        self, x: Tensor, positions: Tensor, attend: Attention, rows: Tensor | None, factors: Sequence[Tensor] = ()
    ) -> Tensor:
        """Final float32 states of the embeddings `x` (tokens, hidden_size), at `rows` only if they are given."""
        compute, stacked, last = self.compute, iter(factors), len(self.mlp_norms) - 1
        rotate = RotaryEmbedding(positions, self.frequencies, compute)
        layers = zip(*(bind_factors(projections, stacked) for projections in self.projections), strict=True)
        normalized = rms_norm(x, self.input_norms[0], self.eps, compute.dtype)
        for index, (project_qkv, project_output, project_up, project_down) in enumerate(layers):
            qkv = project_qkv(normalized).view(len(x), -1, self.head_dim)
            attended = attend(index, *rotate(self._normalize_heads(index, qkv), self.kv_heads))
            if rows is not None and index == last:
                x, attended = x.index_select(0, rows), attended.index_select(0, rows)
            delta = project_output(attended)
            x, normalized = add_rms_norm(x, delta, self.mlp_norms[index], self.eps, compute.dtype, compute)
            chunks = normalized.split(_CPU_MLP_ROWS) if x.is_cpu else [normalized]
            deltas = [project_down(swiglu(project_up(chunk), compute)) for chunk in chunks]
            delta = torch.cat(deltas) if len(deltas) > 1 else deltas[0]
            dtype = torch.float32 if index == last else compute.dtype
            x, normalized = add_rms_norm(x, delta, self.input_norms[index + 1], self.eps, dtype, compute)
        return normalized

    def _normalize_heads(self, layer: int, qkv: Tensor) -> Tensor:
        """Qwen3's RMSNorm on each query and key head."""
        if not self.head_norms:
            return qkv
        *query_key, value = qkv.split([qkv.shape[1] - 2 * self.kv_heads, self.kv_heads, self.kv_heads], 1)
        pairs = zip(query_key, self.head_norms[layer], strict=True)
        return torch.cat([*(rms_norm(x.float(), weight, self.eps, qkv.dtype) for x, weight in pairs), value], 1)

    def compute_text_loss(self, batch: PackedBatch, return_states: bool) -> TextLoss:
        x, device = batch.embeddings, self.compute.device
        factors = [factor for group in self.projections if group.has_factors for factor in group.stack_factors()]
        lengths, rows = batch.lengths, None if return_states else batch.rows
        if self.static_forward:
            lengths, rows = pad_to_budget(lengths, rows)
        positions = upload(get_packed_positions(lengths)[1], device)
        if self.static_forward:
            max_length = max(512, round_up_to_power_of_two(max(lengths)))
            indices = [
                positions,
                upload(get_offsets(lengths), device),
                upload(batch.rows[:0] if rows is None else rows, device),
            ]
            states = self.static_forward(max_length, F.pad(x, (0, 0, 0, sum(lengths) - len(x))), *indices, *factors)
            states = states[: len(x) if return_states else len(batch.rows)]
        else:
            attend = build_causal_attention(lengths, self.head_dim, self.compute)
            states = self.compute_states(x, positions, attend, None if rows is None else upload(rows, device), factors)
        predicting = states.index_select(0, upload(batch.rows, device)) if return_states else states
        total, correct = self.head.compute_loss(predicting, upload(batch.targets, device))
        return TextLoss(total, correct, states if return_states else None)

    def _compute_static_states(
        self, max_length: int, x: Tensor, positions: Tensor, offsets: Tensor, rows: Tensor, *factors: Tensor
    ) -> Tensor:
        """`compute_states` with every length in a tensor. Empty `rows` stand for all tokens."""
        attend = FlashAttention(offsets, max_length)
        return self.compute_states(x, positions, attend, rows if len(rows) else None, factors)

    def prefill(self, embeddings: Tensor, lengths: Sequence[int], beams: int) -> "_LlamaDecodingState":
        return _LlamaDecodingState(self, embeddings, lengths, beams)


class _LlamaDecodingState:
    def __init__(self, llama: Llama, embeddings: Tensor, lengths: Sequence[int], beams: int) -> None:
        self.llama, self.cache = llama, BeamCache(lengths, beams, llama.cache_shape, llama.compute)
        last_rows = upload(np.cumsum(lengths) - 1, embeddings.device)
        with torch.cuda.device_of(embeddings):  # Triton launches on the current device.
            states = llama.compute_states(embeddings, self.cache.positions, self.cache.prefill, last_rows)
        self.logits = llama.head(states)[:, None]

    def advance(self, active_indices: Ints, beam_indices: Ints, token_ids: Ints) -> None:
        positions, attend = self.cache.extend(active_indices, beam_indices)
        embeddings = self.llama.embed(upload(token_ids.reshape(-1), positions.device))
        with torch.cuda.device_of(embeddings):
            states = self.llama.compute_states(embeddings, positions, attend, None)
        self.logits = self.llama.head(states).unflatten(0, token_ids.shape)
