"""The decoder's settings. Defaults are the paper's. Importing this does not import torch."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from espnet_ext.common.errors import UserError
from espnet_ext.common.options import Options
from espnet_ext.training.options import ScheduleOptions


class DraftOptions(Options):
    spelling: Literal["tokens", "letters"] = "tokens"
    in_prompt: bool = True
    epochs: PositiveInt = 20
    batch_size: PositiveInt = 32
    width: PositiveInt = 128
    layers: PositiveInt = 3
    outputs: int = Field(default=1, ge=1, le=8)
    lr: PositiveFloat = 5e-3
    dropout: float = Field(default=0.1, ge=0, lt=1)
    noise: NonNegativeFloat = 1.0


class DecoderOptions(Options):
    llm: str = "Qwen/Qwen2.5-0.5B"
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveFloat = 32
    lora_targets: list[str] = Field(default=["q_proj", "k_proj", "v_proj", "o_proj"], min_length=1)
    text_vocabulary: Literal["all", "alphabet", "seen"] = "all"
    embedding_init: Literal["random", "centroids"] = "random"
    ctc_weight: float = Field(default=0, ge=0, lt=1)
    draft: DraftOptions | None = None

    @field_validator("draft", mode="before")
    @classmethod
    def _switched(cls, value: object) -> object:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _one_ctc_loss(self) -> Self:
        if self.draft and self.ctc_weight:
            raise ValueError("with a draft the LLM has no speech positions: set ctc_weight to 0")
        return self


class TrainOptions(ScheduleOptions):
    lr: NonNegativeFloat = 2e-4
    embedding_lr: PositiveFloat | None = None
    token_dropout: float = Field(default=0, ge=0, lt=1)
    min_seconds: NonNegativeFloat = 0.1
    max_seconds: PositiveFloat = 40


class SearchOptions(Options):
    beams: int = Field(default=5, ge=1, le=100)
    repetition_penalty: float = Field(default=1.2, ge=1)
    length_penalty: NonNegativeFloat = 1.0
    max_tokens_per_second: PositiveFloat | None = None
    ctc_weight: float = Field(default=0, ge=0, le=1)
    word_bonus: float = 0
    rivals: int = Field(default=16, ge=1, le=1000)
    min_evidence: NonNegativeFloat | Literal["auto"] = "auto"

    @property
    def min_blank_margin(self) -> float:
        """`min_evidence` as a number. "auto" suppresses nothing until a calibrated threshold replaces it."""
        return 0.0 if self.min_evidence == "auto" else self.min_evidence

    def with_min_evidence(self, threshold: float) -> Self:
        return self.model_copy(update={"min_evidence": threshold})


def check_search(decoder: DecoderOptions, search: SearchOptions, where: str) -> None:
    if search.ctc_weight and not decoder.draft:
        raise UserError(f"{where}: search.ctc_weight needs the CTC branch: set decoder.draft")
    if decoder.draft and not decoder.draft.in_prompt and not search.ctc_weight:
        raise UserError(f"{where}: with no draft in its prompt, the LLM needs a search.ctc_weight above 0")
