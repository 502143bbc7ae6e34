"""The settings that every training has. Defaults are the decoder's. Importing this does not import torch."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from espnet_ext.common.options import Options


class ScheduleOptions(Options):
    epochs: PositiveInt = 5
    batch_size: PositiveInt = 16
    weight_decay: NonNegativeFloat = 0.01
    warmup: float = Field(default=0.03, ge=0, lt=1)
    grad_clip: PositiveFloat = 1.0
