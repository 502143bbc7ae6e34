"""From each frame's bits back to states that Whisper's upper layers can read."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from espnet_ext.tokenizers.stable.options import POOLING

_CONTEXT = 5


class Restorer(nn.Module):
    """With no `inner` width it is the paper's linear map, and the frame rate stays halved.

    Otherwise a small network over neighbouring tokens gives two frames for each, as the layers above were trained on.
    """

    def __init__(self, bits: int, width: int, inner: int) -> None:
        super().__init__()
        self.context, self.frames = (_CONTEXT, POOLING) if inner else (1, 1)
        hidden = [nn.Linear(_CONTEXT * bits, inner), nn.GELU(), nn.Linear(inner, inner), nn.GELU()] if inner else []
        self.layers = nn.Sequential(*hidden, nn.Linear(inner or bits, self.frames * width))
        self.timing = nn.Parameter(torch.zeros(width, width)) if inner else None

    def forward(self, codes: Tensor, positions: Tensor) -> Tensor:
        """Standardised states. What the layers below made of the `positions` comes from those, and costs no bits."""
        windows = F.pad(codes, (0, 0, self.context // 2, self.context // 2)).unfold(-2, self.context, 1)
        states = self.layers(windows.flatten(-2)).view(positions.shape).float()
        return states if self.timing is None else states + positions @ self.timing
