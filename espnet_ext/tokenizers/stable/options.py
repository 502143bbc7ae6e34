"""StableToken's settings. Defaults are the paper's. Importing this does not import torch."""

from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from espnet_ext.common.options import Options
from espnet_ext.data.noise import NoiseOptions
from espnet_ext.training.options import ScheduleOptions

WHISPER_FILES = ("config.json", "generation_config.json", "tokenizer.json")
POOLING = 2


class StableTrainOptions(ScheduleOptions):
    epochs: PositiveInt = 1
    utterances: PositiveInt | None = None
    batch_size: PositiveInt = 64
    lr: PositiveFloat = 1.5e-5
    new_lr: PositiveFloat | None = None
    warmup: float = Field(default=0.1, ge=0, lt=1)
    frozen_layers: NonNegativeInt = 0
    frozen_decoder: bool = False


class WarmStartOptions(Options):
    utterances: PositiveInt = 600
    steps: PositiveInt = 1500
    crops: PositiveInt = 24
    lr: PositiveFloat = 2.5e-3
    width: PositiveInt = 768
    restoring_weight: PositiveFloat = 10


class StableOptions(Options):
    released: str | None = None
    whisper: str = "openai/whisper-large-v3"
    language: str = "en"
    layer: PositiveInt = 16
    bits: int = Field(default=13, ge=2, le=16)
    voters: PositiveInt = 5
    noisy_voters: NonNegativeInt | None = None
    consensus_weight: NonNegativeFloat = 0.25
    commitment_weight: NonNegativeFloat = 0.25
    entropy_weight: NonNegativeFloat = 1.0
    entropy_temperature: PositiveFloat = 0.01
    warm_start: WarmStartOptions | None = None
    noise: NoiseOptions = NoiseOptions()
    train: StableTrainOptions = StableTrainOptions()

    @model_validator(mode="after")
    def _has_a_majority(self) -> Self:
        if self.voters % 2 == 0:
            raise ValueError("voters must be odd, so that no vote is tied")
        if 2 * self.minority >= self.voters:
            raise ValueError("noisy_voters must be fewer than half of the voters")
        if self.train.frozen_layers >= self.layer:
            raise ValueError("train.frozen_layers must be less than layer")
        return self

    @property
    def minority(self) -> int:
        """The voters that hear the perturbed audio."""
        return self.voters // 2 if self.noisy_voters is None else self.noisy_voters
