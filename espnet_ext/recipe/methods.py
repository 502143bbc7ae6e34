"""Expands method names into tokenizers, streams, views and samplers. Nothing after this sees a method."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.decoder.options import DecoderOptions, SearchOptions, TrainOptions, check_search
from espnet_ext.recipe.config import AugmentOptions, Config, SystemSpec
from espnet_ext.recipe.yaml_file import merged
from espnet_ext.scoring.rover import ROVER
from espnet_ext.tokenizers.precomputed import PRECOMPUTED
from espnet_ext.views.sampler import SamplerName
from espnet_ext.views.stream import BpeOptions
from espnet_ext.views.view import JOINT, View, streams_in

ORACLE = "oracle"
_RESERVED = {ROVER, JOINT, ORACLE, "log", "probe", "superseded", "pipe"}


class TokenizerPlan(NamedTuple):
    kind: str
    conf: dict[str, Any]
    encoders: list[str]  # The config's names for `conf["encoders"]`, by which a probe's choice finds them.


class StreamPlan(NamedTuple):
    tokenizers: list[str]
    bpe: BpeOptions


class Member(NamedTuple):
    system: str
    view: str


@dataclass(frozen=True)
class System:
    views: dict[str, View]
    training_views: list[View]
    sampler: SamplerName
    decoder: DecoderOptions
    train: TrainOptions
    search: SearchOptions
    augment: AugmentOptions

    @property
    def searches(self) -> dict[str, list[View]]:
        """Each view alone, and where the CTC branch leads the search, all of them at once."""
        joint = {JOINT: list(self.views.values())} if self.search.ctc_weight and len(self.views) > 1 else {}
        return {name: [view] for name, view in self.views.items()} | joint

    @property
    def streams(self) -> list[str]:
        return streams_in(self.views.values())


class Experiment:
    """All that a config describes. A system of several views is also a combination of the same name."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.tokenizers: dict[str, TokenizerPlan] = {}
        self.streams: dict[str, StreamPlan] = {}
        for first, second in (("encoders", "tokenizers"), ("systems", "combinations")):
            names = [*getattr(config, first), *getattr(config, second)]
            if clashes := {name for name in names if name in _RESERVED or names.count(name) > 1}:
                raise UserError(f"{first} and {second}: the name '{min(clashes)}' is reserved or used twice")
        for name in config.probe.encoders:
            if name not in config.encoders:
                raise unknown("encoder in probe.encoders:", name, config.encoders)
        self.systems = {name: self._system(name, spec) for name, spec in config.systems.items()}
        self.combinations = {
            name: self._members(name) for name, system in self.systems.items() if len(system.views) > 1
        } | {name: [m for part in parts for m in self._members(part)] for name, parts in config.combinations.items()}

    def _members(self, reference: str) -> list[Member]:
        system, _, view = reference.partition("/")
        if system not in self.systems:
            raise unknown("system in combinations:", system, self.systems)
        if view and view not in self.systems[system].searches:
            raise unknown(f"view of {system}:", view, self.systems[system].searches)
        return [Member(system, name) for name in ([view] if view else self.systems[system].views)]

    def _system(self, name: str, spec: SystemSpec) -> System:
        where, of = f"systems.{name}", spec.of
        if len(set(of)) < len(of):
            raise UserError(f"{where}.of names one tokenizer twice: use 'method: repeat' for that")
        if spec.method != "multi_view" and (len(of) == 1) != (spec.method in ("single", "repeat")):
            raise UserError(f"{where}: {spec.method} takes {'two or more' if len(of) == 1 else 'one'} in 'of'")
        views = self._views(spec)
        sampler: SamplerName = "same" if spec.method == "same" else "split" if spec.method == "split" else "all"
        system = System(
            views,
            list(views.values()) * (spec.times if spec.method == "repeat" else 1),
            sampler,
            DecoderOptions.parse(merged(self.config.decoder.plain(), spec.decoder), f"{where}.decoder"),
            TrainOptions.parse(self.config.train.plain() | spec.train, f"{where}.train"),
            SearchOptions.parse(self.config.search.plain() | spec.search, f"{where}.search"),
            AugmentOptions.parse(self.config.augment.plain() | spec.augment, f"{where}.augment"),
        )
        precomputed = [name for name in of if self.tokenizers.get(name) and self.tokenizers[name].kind == PRECOMPUTED]
        if precomputed and (system.augment.noisy_copies or system.augment.non_speech):
            raise UserError(
                f"{where}: augment.noisy_copies and augment.non_speech must be 0, because the precomputed tokenizer "
                f"'{precomputed[0]}' can't tokenize new audio"
            )
        check_search(system.decoder, system.search, where)
        return system

    def _views(self, spec: SystemSpec) -> dict[str, View]:
        of, fused = spec.of, "+".join(spec.of)
        match spec.method:
            case "single" | "repeat":
                return {of[0]: (self._stream(of[0]),)}
            case "multi_view" | "same" | "split":
                return {name: (f"<{name}>", self._stream(name)) for name in of}
            case "early_fusion":
                self._kmeans(fused, of)
                return {fused: (self._stream(fused),)}
            case "string_fusion":
                self.streams[f"{fused}.string"] = StreamPlan([self._tokenizer(name) for name in of], self.config.bpe)
                return {fused: (f"{fused}.string",)}
            case "tag_fusion":
                return {fused: tuple(part for name in of for part in (f"<{name}>", self._stream(name), f"</{name}>"))}
            case "pipe_fusion":
                return {fused: tuple(part for name in of for part in ("<pipe>", self._stream(name)))[1:]}

    def _stream(self, name: str) -> str:
        own = self.config.tokenizers[name].bpe if name in self.config.tokenizers else {}
        bpe = BpeOptions.parse(self.config.bpe.plain() | own, f"tokenizers.{name}.bpe")
        self.streams[name] = StreamPlan([self._tokenizer(name)], bpe)
        return name

    def _tokenizer(self, name: str) -> str:
        if spec := self.config.tokenizers.get(name):
            self.tokenizers[name] = TokenizerPlan(spec.tokenizer, spec.tokenizer_conf, [])
        elif name in self.config.encoders:
            self._kmeans(name, [name])
        elif name not in self.tokenizers:
            raise unknown("encoder or tokenizer", name, [*self.config.encoders, *self.config.tokenizers])
        return name

    def _kmeans(self, name: str, encoders: list[str]) -> None:
        for encoder in encoders:
            if encoder not in self.config.encoders:
                raise unknown("encoder for early fusion:", encoder, self.config.encoders)
        conf = self.config.kmeans.plain() | {"encoders": [self.config.encoders[e].plain() for e in encoders]}
        self.tokenizers[name] = TokenizerPlan("kmeans", conf, encoders)
