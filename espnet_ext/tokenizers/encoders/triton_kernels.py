"""The encoders' convolutions and LayerNorm in Triton. Activations are contiguous (frames, channels)."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from espnet_ext.common.compute import round_up_to_power_of_two

_ELEMENTS_PER_PROGRAM = 4096


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _normalize_rows(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """`x` is 0 at `columns` past SIZE."""
    centered = tl.where(columns < SIZE, x - tl.sum(x, 1)[:, None] / SIZE, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / SIZE + eps)[:, None]
    scale, shift = tl.load(weight + columns, columns < SIZE, 0.0), tl.load(bias + columns, columns < SIZE, 0.0)
    return centered * inverse_std * scale + shift


@triton.jit(do_not_specialize=["row_count"])
def _layer_norm_kernel(
    x: tl.tensor,
    delta: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    row_count: tl.tensor,
    SIZE: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets, mask = rows * SIZE + columns, (rows < row_count) & (columns < SIZE)
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if delta is not None:
        values += tl.load(delta + offsets, mask, 0.0).to(tl.float32)
        tl.store(total + offsets, values, mask)
    values = _normalize_rows(values, weight, bias, eps, columns, SIZE)
    if GELU:
        values = _gelu(values)
    tl.store(result + offsets, values, mask)


def _get_tile(size: int) -> tuple[int, int]:
    block = round_up_to_power_of_two(size)
    return max(1, _ELEMENTS_PER_PROGRAM // block), block


def add_layer_norm(
    x: Tensor, delta: Tensor | None, norm: tuple[Tensor, Tensor, float], dtype: torch.dtype, gelu: bool
) -> tuple[Tensor, Tensor]:
    """`x + delta`, and its LayerNorm in `dtype` with `norm`'s weight, bias and epsilon."""
    total, result = x if delta is None else torch.empty_like(x), torch.empty_like(x, dtype=dtype)
    tile = _get_tile(x.shape[1])
    _layer_norm_kernel[(triton.cdiv(len(x), tile[0]),)](x, delta, total, result, *norm, *x.shape, gelu, *tile)
    return total, result


@triton.jit(do_not_specialize=["sample_count", "row_count"], do_not_specialize_on_alignment=["wave"])
def _waveform_convolution_kernel(
    wave: tl.tensor,
    result: tl.tensor,
    kernel: tl.tensor,
    offset: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.tensor,
    sample_count: tl.tensor,
    row_count: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    values = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32) + tl.load(offset + columns, columns < SIZE, 0.0)
    for tap in tl.static_range(WIDTH):
        samples = tl.load(wave + rows * STRIDE + tap, rows * STRIDE + tap < sample_count, 0.0)
        values += samples * tl.load(kernel + tap * SIZE + columns, columns < SIZE, 0.0)
    if norm_weight is not None:
        values = _normalize_rows(values, norm_weight, norm_bias, eps, columns, SIZE)
    tl.store(result + rows * SIZE + columns, _gelu(values), (rows < row_count) & (columns < SIZE))


def convolve_waveform(
    wave: Tensor, kernel: Tensor, offset: Tensor, stride: int, norm: tuple[Tensor, Tensor, float] | None, result: Tensor
) -> None:
    """Fills `result` with the GELU of the float32 convolution by `kernel` (width, channels), after `norm` if given."""
    (width, size), tile = kernel.shape, _get_tile(kernel.shape[1])
    _waveform_convolution_kernel[(triton.cdiv(len(result), tile[0]),)](
        wave, result, kernel, offset, *(norm or (None, None, 0.0)), len(wave), len(result), size, width, stride, *tile
    )


@triton.jit(do_not_specialize=["input_count", "output_count"])
def _convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    input_count: tl.tensor,
    output_count: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """An implicit matrix product. INPUTS and OUTPUTS count the channels of one group."""
    output_blocks: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    input_blocks: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    index = tl.program_id(0)  # Neighbouring programs read the same frames, which then stay in the L2 cache.
    group, first_row = index // output_blocks % GROUPS, index // (output_blocks * GROUPS) * BLOCK_M
    rows, outputs = tl.arange(0, BLOCK_M)[:, None], index % output_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    first_frame = first_row * STRIDE - PADDING
    x += first_frame.to(tl.int64) * (GROUPS * INPUTS) + group * INPUTS
    weight_rows = weight + (group * OUTPUTS + outputs[:, None]) * (WIDTH * INPUTS)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(WIDTH * input_blocks):
        tap, inputs = step // input_blocks, step % input_blocks * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        frames = rows * STRIDE + tap
        is_inside = (first_frame + frames >= 0) & (first_frame + frames < input_count)
        values = tl.load(x + frames * (GROUPS * INPUTS) + inputs, is_inside & (inputs < INPUTS), 0.0)
        weights = tl.load(weight_rows + tap * INPUTS + inputs, (outputs[:, None] < OUTPUTS) & (inputs < INPUTS), 0.0)
        sums = tl.dot(values, tl.trans(weights), sums)
    sums += tl.load(bias + group * OUTPUTS + outputs, outputs < OUTPUTS, 0.0).to(tl.float32)[None, :]
    if GELU:
        sums = _gelu(sums)
    offsets = (first_row + rows).to(tl.int64) * (GROUPS * OUTPUTS) + group * OUTPUTS + outputs[None, :]
    tl.store(result + offsets, sums, (first_row + rows < output_count) & (outputs[None, :] < OUTPUTS))


def convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int, gelu: bool) -> Tensor:
    """`weight` is (outputs, width, inputs of a group). Gives `len(x) // stride` frames, with zeros around `x`."""
    outputs, width, group_inputs = weight.shape
    groups, result = x.shape[1] // group_inputs, x.new_empty(len(x) // stride, outputs)
    tile = 128, 128 if outputs // groups > 64 else 64, 64
    programs = triton.cdiv(len(result), tile[0]) * groups * triton.cdiv(outputs // groups, tile[1])
    shape = groups, group_inputs, outputs // groups, width, stride, padding
    _convolution_kernel[(programs,)](x, weight, bias, result, len(x), len(result), *shape, gelu, *tile, num_stages=3)
    return result
