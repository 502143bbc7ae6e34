"""The typed config of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from espnet_ext.common.options import Options
from espnet_ext.data.noise import NoiseOptions
from espnet_ext.decoder.options import DecoderOptions, SearchOptions, TrainOptions
from espnet_ext.scoring.options import MetricOptions
from espnet_ext.tokenizers.encoders.options import EncoderOptions
from espnet_ext.tokenizers.ssl import KMeansOptions
from espnet_ext.training.placement import ResourceOptions
from espnet_ext.views.stream import BpeOptions

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]
Method = Literal[
    "single", "multi_view", "same", "split", "repeat", "early_fusion", "tag_fusion", "pipe_fusion", "string_fusion"
]


class TokenizerSpec(Options):
    tokenizer: str
    tokenizer_conf: dict[str, Any] = {}
    bpe: dict[str, Any] = {}


class AugmentOptions(Options):
    noisy_copies: int = Field(default=0, ge=0, le=20)
    non_speech: int = Field(default=0, ge=0, le=1_000_000)


class SystemSpec(Options):
    method: Method = "multi_view"
    of: list[Name] = Field(min_length=1)
    times: int = Field(default=3, ge=2)
    decoder: dict[str, Any] = {}
    train: dict[str, Any] = {}
    search: dict[str, Any] = {}
    augment: dict[str, Any] = {}


class RoverOptions(Options):
    methods: list[Literal["avgconf", "meth1", "maxconf"]] = Field(default=["avgconf"], min_length=1)
    grid_steps: int = Field(default=11, ge=2, le=101)


class ProbeOptions(Options):
    encoders: list[Name] = []
    train_minutes: PositiveFloat = 30
    dev_minutes: PositiveFloat = 15
    steps: PositiveInt = 400


class ScoringOptions(MetricOptions):
    without_sources: list[str] = []


class Config(Options):
    seed: NonNegativeInt = Field(default=0, lt=1 << 31)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    note: str = ""
    encoders: dict[Name, EncoderOptions] = {}
    kmeans: KMeansOptions = KMeansOptions()
    tokenizers: dict[Name, TokenizerSpec] = {}
    probe: ProbeOptions = ProbeOptions()
    bpe: BpeOptions = BpeOptions()
    decoder: DecoderOptions = DecoderOptions()
    train: TrainOptions = TrainOptions()
    search: SearchOptions = SearchOptions()
    augment: AugmentOptions = AugmentOptions()
    noise: NoiseOptions = NoiseOptions()
    resources: ResourceOptions = ResourceOptions()
    systems: dict[Name, SystemSpec] = Field(min_length=1)
    combinations: dict[Name, Annotated[list[str], Field(min_length=2)]] = {}
    rover: RoverOptions = RoverOptions()
    scoring: ScoringOptions = ScoringOptions()
