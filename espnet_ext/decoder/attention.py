"""Causal attention over packed sequences, and the KV cache that beams share. Tensors are (tokens, heads, head_dim)."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.compute import Compute, attention, get_offsets, is_ampere_or_newer, round_up, upload
from espnet_ext.data.sequences import Ints

_CACHE_STEP, _GPU_CACHE_HEADROOM = 64, 128
_PADDING_STEP = 32
_QUERY_BLOCK = 128
_MAX_UNFUSED_LENGTH = 2048  # Past this, the fused kernel is worth its time for the memory that it saves.


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns (tokens, heads * head_dim)."""


def get_packed_positions(lengths: Sequence[int]) -> tuple[Ints, Ints]:
    """For each packed token, the index of its sequence and its position there."""
    sequence_ids = np.repeat(np.arange(len(lengths)), lengths)
    return sequence_ids, np.arange(len(sequence_ids)) - (np.cumsum(lengths) - lengths)[sequence_ids]


def has_flash_attention(compute: Compute, head_dim: int) -> bool:
    is_supported_head = head_dim % 8 == 0 and head_dim <= 128
    return is_ampere_or_newer(compute.device) and compute.dtype != torch.float32 and is_supported_head


def build_causal_attention(lengths: Sequence[int], head_dim: int, compute: Compute) -> Attention:
    if has_flash_attention(compute, head_dim):
        return FlashAttention(upload(get_offsets(lengths), compute.device), max(lengths))
    return PaddedAttention(lengths, compute.device, pad_to_longest=compute.is_gpu)


class FlashAttention:
    """PyTorch's variable-length FlashAttention. `offsets` (sequences + 1,) may change between replays of a graph."""

    def __init__(self, offsets: Tensor, max_length: int) -> None:
        self.offsets, self.max_length = offsets, max_length

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The operator behind `varlen_attn`, whose wrapper has no grouped-query attention before torch 2.12.
        boundaries = self.offsets, self.offsets, self.max_length, self.max_length
        output: Tensor = torch.ops.aten._flash_attention_forward(query, key, value, *boundaries, 0.0, True, False)[0]
        return output.flatten(1)


class PaddedAttention:
    """Only here are sequences padded, and those of one padded length go together.

    Without `pad_to_longest` the padded length depends on the sequence alone, and so does the result.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, pad_to_longest: bool) -> None:
        self.pad_to_longest = pad_to_longest
        sequence_ids, positions = get_packed_positions(lengths)
        padded = np.array([max(lengths) if pad_to_longest else round_up(length, _PADDING_STEP) for length in lengths])
        order, starts = padded.argsort(kind="stable"), np.empty_like(padded)
        starts[order] = padded[order].cumsum() - padded[order]
        self.slots = upload(starts[sequence_ids] + positions, device)
        self.groups = sorted(Counter(padded.tolist()).items())
        self.sizes = [length * count for length, count in self.groups]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        heads = [query.shape[1], key.shape[1], value.shape[1]]
        qkv = torch.cat([query, key, value], 1)
        padded = qkv.new_zeros(sum(self.sizes), *qkv.shape[1:]).index_add_(0, self.slots, qkv)
        outputs = [
            self._attend(*group.unflatten(0, (count, length)).transpose(1, 2).split(heads, 1))
            for group, (length, count) in zip(padded.split(self.sizes), self.groups, strict=True)
        ]
        output = torch.cat([group.transpose(1, 2).flatten(2).flatten(0, 1) for group in outputs])
        return output.index_select(0, self.slots)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length, group_size = query.shape[2], query.shape[1] // key.shape[1]
        if self.pad_to_longest or length > _MAX_UNFUSED_LENGTH:
            key, value = key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        blocks, end = [], 0
        for block in query.split(_QUERY_BLOCK, 2):  # Each block skips the keys that come after it.
            end += block.shape[2]
            grouped = block.reshape(*key.shape[:2], -1, block.shape[3])
            bias = _get_causal_bias(block.shape[2], end, group_size, query.dtype)
            blocks.append(attention(grouped, key[:, :, :end], value[:, :, :end], bias).reshape(block.shape))
        return torch.cat(blocks, 2) if len(blocks) > 1 else blocks[0]


@lru_cache(64)
def _get_causal_bias(queries: int, keys: int, group_size: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((queries, keys), -torch.inf, dtype=dtype).triu(keys - queries + 1).repeat(group_size, 1)


class BeamCache:
    """One row of keys and values for each utterance: its prompt, then every token that any beam has held.

    A mask says which slots each beam descends from, so reordering beams copies the mask and nothing else.

    Attributes:
        layers: for each layer, (2, rows, kv_heads, capacity, head_dim): keys, then values.
        visible: (utterances, beams, capacity), for the active utterances.
        rows: the row of each active utterance. Rows of finished ones are freed when the cache is next copied.
    """

    def __init__(self, lengths: Sequence[int], beams: int, shape: tuple[int, int, int], compute: Compute) -> None:
        """`shape` is the model's (layers, kv_heads, head_dim)."""
        self.beams, self.compute, self.step_count = beams, compute, 0
        self.lengths, self.rows = np.array(lengths), np.arange(len(lengths))
        self.headroom = _GPU_CACHE_HEADROOM if compute.is_gpu else 0
        capacity, device = round_up(max(lengths) + 4 * beams + self.headroom, _CACHE_STEP), compute.device
        size = 2, len(lengths), shape[1], capacity, shape[2]
        self.layers = [torch.zeros(size, dtype=compute.dtype, device=device) for _ in range(shape[0])]
        self.visible = torch.arange(capacity, device=device) < upload(self.lengths, device)[:, None, None]
        self.sequence_ids, self.positions = (upload(values, device) for values in get_packed_positions(lengths))
        self._prompt_attention = build_causal_attention(lengths, shape[2], compute)

    def prefill(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """An `Attention` over the packed prompts, which stores their keys and values."""
        self.layers[layer][:, self.sequence_ids, :, self.positions] = torch.stack([key, value], 1)
        return self._prompt_attention(layer, query, key, value)

    def extend(self, active_indices: Ints, beam_indices: Ints) -> tuple[Tensor, Attention]:
        """Keeps `active_indices`, and adds a slot to each beam, which descends from `beam_indices` (active, beams).

        Returns the new tokens' positions (active * beams,), and the attention of that decoding step.
        """
        device, fused = self.compute.device, self.compute.fused_kernels
        self.lengths, self.rows = self.lengths[active_indices], self.rows[active_indices]
        used = self.lengths + self.step_count * self.beams
        needed = round_up(int(used.max()) + self.beams, _CACHE_STEP)
        self.visible = self.visible[upload(active_indices[:, None], device), upload(beam_indices, device)]
        missing = needed - self.visible.shape[2]
        if len(self.rows) < self.layers[0].shape[1] and (missing > 0 or not fused):
            kept, self.rows = upload(self.rows, device), np.arange(len(self.rows))
            for index, layer in enumerate(self.layers):
                self.layers[index] = layer.index_select(1, kept)
        if missing > 0:
            self.visible = F.pad(self.visible, (0, missing + self.headroom))
            for index, layer in enumerate(self.layers):
                self.layers[index] = F.pad(layer, (0, 0, 0, missing + self.headroom))
        slots = upload(used[:, None] + np.arange(self.beams), device)
        self.visible.scatter_(2, slots[:, :, None], True)
        positions = upload(np.repeat(self.lengths + self.step_count, self.beams), device)
        self.step_count += 1
        rows = upload(self.rows, device)
        if fused:
            return positions, _FusedStep(self, rows, upload(used, device))
        return positions, _PlainStep(self, rows, slots, needed)


class _FusedStep:
    def __init__(self, cache: BeamCache, rows: Tensor, used_slots: Tensor) -> None:
        from espnet_ext.common.triton_attention import attend_beams

        self.kernel, self.layers, self.indices = attend_beams, cache.layers, (rows, used_slots, cache.visible)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.kernel(query, key, value, self.layers[layer], *self.indices)


class _PlainStep:
    def __init__(self, cache: BeamCache, rows: Tensor, slots: Tensor, length: int) -> None:
        self.layers, self.rows, self.slots, self.length = cache.layers, rows[:, None], slots, length
        self.bias = torch.where(cache.visible[:, None, :, :length], 0.0, -torch.inf).to(cache.compute.dtype)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cached, kv_heads = self.layers[layer], key.shape[1]
        cached[:, self.rows, :, self.slots] = torch.stack([key, value], 1).unflatten(0, self.slots.shape)
        # All beams, and all heads that share a key, are the rows of one product, so the cache is read once.
        by_head = query.unflatten(0, self.slots.shape).transpose(1, 2)
        grouped = by_head.reshape(len(self.rows), kv_heads, -1, query.shape[2])
        if self.bias.shape[2] != grouped.shape[2]:
            self.bias = self.bias.repeat(1, 1, query.shape[1] // kv_heads, 1)
        keys, values = cached[:, :, :, : self.length]
        output = attention(grouped, keys, values, self.bias)
        return output.reshape(by_head.shape).transpose(1, 2).reshape(len(query), -1)
