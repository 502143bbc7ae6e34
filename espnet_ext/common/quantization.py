"""Matrix products in int8 through oneDNN, for CPUs without bf16."""

from functools import reduce

import torch
from torch import Tensor

# AVX2 adds pairs of 8-bit products in 16 bits, so one side has 7 bits. Activations have the outliers and keep all 8.
_MAX_WEIGHT, _MAX_ACTIVATION = 63, 255
_MIN_SIZE = 256  # Below this, quantizing costs more than the product saves.
_ROTATION_SIZE = 16
_CACHE_ELEMENTS = 1 << 20


def is_worth_quantizing(weight: Tensor) -> bool:
    return min(weight.shape) >= _MIN_SIZE and weight.shape[1] % _ROTATION_SIZE == 0


class Int8Linear:
    """x @ weight.T + bias. Each row of `x` has its own scale and offset, so its result depends on no other row.

    Both operands are first rotated by a Hadamard matrix in blocks of channels. The product is unchanged, but an
    outlier is spread over its block, which more than halves the rounding error of real encoders.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        hadamard = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        self.rotation = reduce(torch.kron, [hadamard] * (_ROTATION_SIZE.bit_length() - 1)) / _ROTATION_SIZE**0.5
        integers, self.weight_scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
        self.zero_points, self.corrections = torch.zeros(len(weight), dtype=torch.long), torch.zeros(3, len(weight))
        chunk_rows = max(1, _CACHE_ELEMENTS // weight.shape[1])
        for rows in (slice(first, first + chunk_rows) for first in range(0, len(weight), chunk_rows)):
            rotated = self._rotate(weight[rows].detach().float())
            scales = self.weight_scales[rows] = rotated.abs().amax(1).clamp_(min=1e-20).div_(_MAX_WEIGHT)
            # A row's mean meets the exact weights, and only its deviation from the mean meets the rounded ones.
            self.corrections[0, rows] = rotated.sum(1)
            integers[rows] = rotated.div_(scales[:, None]).round_()
            self.corrections[1, rows] = -scales * rotated.sum(1)
        self.corrections[2] = 0 if bias is None else bias
        self.weight = torch.ops.onednn.qlinear_prepack(integers, None)

    def _rotate(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, _ROTATION_SIZE) @ self.rotation).view(x.shape)

    def __call__(self, x: Tensor) -> Tensor:
        """From float32 (rows, inputs) to float32 (rows, outputs)."""
        x = self._rotate(x)
        minimum, mean = x.amin(1, keepdim=True), x.mean(1, keepdim=True)
        scales = (x.amax(1, keepdim=True) - minimum).clamp_(min=1e-20).div_(_MAX_ACTIVATION)
        levels = x.sub_(minimum - scales / 2).mul_(1 / scales).clamp_(max=_MAX_ACTIVATION)
        integers = levels.to(torch.int16).to(torch.uint8)  # Unlike the direct cast, both of these are vectorized.
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 0, self.weight, self.weight_scales, self.zero_points, None, 1.0, 0, x.dtype, "none", [], ""
        )
        # Elementwise, since the rounding of a BLAS product would depend on the number of rows.
        torch.addcmul(self.corrections[2], product, scales, out=product)
        return product.addcmul_(mean, self.corrections[0]).addcmul_(mean - minimum, self.corrections[1])
