"""Attention kernels in Triton, for inference: over packed utterances, and over the KV cache that beams share.

Both stream blocks of keys through an online softmax in base 2. Tensors are (tokens, heads, head_dim).
"""

# mypy: allow-untyped-decorators
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from espnet_ext.common.compute import round_up_to_power_of_two

_LOG2_E = math.log2(math.e)
_KEY_BLOCK = 64


@triton.jit
def _accumulate(
    scores: tl.tensor, values: tl.tensor, maximum: tl.tensor, mass: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, ...]:
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    decay = tl.exp2(maximum - new_maximum)
    weights = tl.exp2(scores - new_maximum[:, None])
    output = tl.dot(weights.to(values.dtype), values, output * decay[:, None])
    return new_maximum, mass * decay + tl.sum(weights, 1), output


@triton.jit
def _packed_attention_kernel(
    qkv: tl.tensor,
    result: tl.tensor,
    offsets: tl.tensor,
    gates: tl.tensor,
    distance_bias: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(1), tl.program_id(2)
    start = tl.load(offsets + sequence)
    length = tl.load(offsets + sequence + 1) - start
    first_query = tl.program_id(0) * BLOCK_Q
    if first_query >= length:
        return
    queries, dims = first_query + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)[None, :]
    stride: tl.constexpr = 3 * HEADS * DIM
    base = qkv + start.to(tl.int64) * stride + head * DIM
    query_mask = (queries[:, None] < length) & (dims < DIM)
    query = tl.load(base + queries[:, None] * stride + dims, query_mask, 0.0)
    if MAX_DISTANCE > 0:
        gate = tl.load(gates + (start + queries) * HEADS + head, queries < length, 0.0)[:, None] * 1.4426950408889634
        head_bias = distance_bias + head * (2 * MAX_DISTANCE + 1) + MAX_DISTANCE
    maximum = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    mass, output = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for first_key in range(0, length, BLOCK_K):
        keys = first_key + tl.arange(0, BLOCK_K)
        key_mask, key_pointers = (keys[:, None] < length) & (dims < DIM), base + keys[:, None] * stride + dims
        scores = tl.dot(query, tl.trans(tl.load(key_pointers + HEADS * DIM, key_mask, 0.0))) * scale
        if MAX_DISTANCE > 0:
            distances = tl.minimum(tl.maximum(keys[None, :] - queries[:, None], -MAX_DISTANCE), MAX_DISTANCE)
            scores += gate * tl.load(head_bias + distances).to(tl.float32)
        scores = tl.where(keys[None, :] < length, scores, float("-inf"))
        values = tl.load(key_pointers + 2 * HEADS * DIM, key_mask, 0.0)
        maximum, mass, output = _accumulate(scores, values, maximum, mass, output)
    rows = (start + queries).to(tl.int64)[:, None]
    tl.store(result + (rows * HEADS + head) * DIM + dims, output / mass[:, None], query_mask)


def attend_packed(
    qkv: Tensor, offsets: Tensor, max_length: int, gates: Tensor | None, distance_bias: Tensor | None
) -> Tensor:
    """Bidirectional attention within each sequence. Returns (tokens, heads * head_dim).

    Args:
        qkv: (tokens, 3, heads, head_dim), contiguous.
        offsets: (sequences + 1,) int32 boundaries of the sequences, of which the longest has `max_length` tokens.
        gates: (tokens, heads) weights of `distance_bias`, or None.
        distance_bias: (heads, 2 * max_distance + 1), by key position minus query position, clamped; or None.
    """
    tokens, _, heads, head_dim = qkv.shape
    result = qkv.new_empty(tokens, heads * head_dim)
    query_block = 64
    _packed_attention_kernel[triton.cdiv(max_length, query_block), heads, len(offsets) - 1](
        qkv,
        result,
        offsets,
        gates,
        distance_bias,
        _LOG2_E / math.sqrt(head_dim),
        heads,
        head_dim,
        0 if distance_bias is None else distance_bias.shape[1] // 2,
        _get_block_size(head_dim),
        query_block,
        _KEY_BLOCK,
    )
    return result


@triton.jit
def _beam_attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    result: tl.tensor,
    cache: tl.tensor,
    cache_rows: tl.tensor,
    used_slots: tl.tensor,
    visible: tl.tensor,
    value_offset: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    BEAMS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    utterance, kv_head = tl.program_id(0), tl.program_id(1)
    # All beams, and all query heads that share this KV head, are the rows of one product: the cache is read once.
    rows, dims = tl.program_id(2) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_D)[None, :]
    beams, members = tl.minimum(rows // GROUP, BEAMS - 1), rows % GROUP
    row_mask = (rows < BEAMS * GROUP) & (dims < DIM)
    kv_rows = (utterance * BEAMS + beams) * KV_HEADS + kv_head
    query_offsets = (kv_rows * GROUP + members) * DIM + dims
    queries = tl.load(query + query_offsets, row_mask, 0.0)
    new_keys = tl.load(key + kv_rows * DIM + dims, row_mask, 0.0)
    new_values = tl.load(value + kv_rows * DIM + dims, row_mask, 0.0)
    used = tl.load(used_slots + utterance).to(tl.int32)
    base = cache + (tl.load(cache_rows + utterance) * KV_HEADS + kv_head) * capacity * DIM
    tl.store(base + (used + beams) * DIM + dims, new_keys, row_mask & (members == 0))
    tl.store(base + value_offset + (used + beams) * DIM + dims, new_values, row_mask & (members == 0))
    # Each beam's new token starts the softmax, so no program reads a slot that another one writes.
    maximum = tl.sum(queries.to(tl.float32) * new_keys.to(tl.float32), 1) * scale
    mass, output = tl.full([BLOCK_Q], 1.0, tl.float32), new_values.to(tl.float32)
    visible_rows = visible + (utterance * BEAMS + beams) * capacity
    for first_slot in range(0, used, BLOCK_K):
        slots = first_slot + tl.arange(0, BLOCK_K)
        slot_mask, pointers = (slots[:, None] < used) & (dims < DIM), base + slots[:, None] * DIM + dims
        scores = tl.dot(queries, tl.trans(tl.load(pointers, slot_mask, 0.0))) * scale
        is_ancestor = (tl.load(visible_rows + slots[None, :]) != 0) & (slots[None, :] < used)
        values = tl.load(pointers + value_offset, slot_mask, 0.0)
        maximum, mass, output = _accumulate(tl.where(is_ancestor, scores, float("-inf")), values, maximum, mass, output)
    tl.store(result + query_offsets, output / mass[:, None], row_mask)


def attend_beams(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, cache_rows: Tensor, used_slots: Tensor, visible: Tensor
) -> Tensor:
    """Appends each beam's key and value to the cache, and attends. Returns (utterances * beams, heads * head_dim).

    Args:
        query, key, value: (utterances * beams, heads or kv_heads, head_dim), contiguous.
        cache: (2, rows, kv_heads, capacity, head_dim). `capacity` is a multiple of 64.
        cache_rows, used_slots: (utterances,) int64. Each utterance's row, and the slots filled before this step.
        visible: (utterances, beams, capacity) bool, true for the slots of a beam's ancestors.
    """
    utterances, beams, capacity = visible.shape
    kv_heads, head_dim = key.shape[1:]
    group = query.shape[1] // kv_heads
    query_block = min(64, _get_block_size(beams * group))
    result = query.new_empty(len(query), query.shape[1] * head_dim)
    _beam_attention_kernel[utterances, kv_heads, triton.cdiv(beams * group, query_block)](
        query,
        key,
        value,
        result,
        cache,
        cache_rows,
        used_slots,
        visible.view(torch.uint8),
        cache.stride(0),
        capacity,
        _LOG2_E / math.sqrt(head_dim),
        beams,
        group,
        kv_heads,
        head_dim,
        _get_block_size(head_dim),
        query_block,
        _KEY_BLOCK,
        num_stages=2,
    )
    return result


def _get_block_size(size: int) -> int:
    """A power of two that `tl.dot` accepts."""
    return max(16, round_up_to_power_of_two(size))
