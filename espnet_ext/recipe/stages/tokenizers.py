"""Stages 3 and 4: fit the tokenizers, and turn each set's audio into units. One encoder pass serves them all."""

import shutil
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from espnet_ext.common.files import atomic, read_json, write_json
from espnet_ext.data.sequences import Ints, write_sequences
from espnet_ext.recipe.artifact import Artifact, DeviceShardedArtifact, Input
from espnet_ext.recipe.methods import TokenizerPlan
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.probe import LayerProbe
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.recipe.stages.sounds import Sounds
from espnet_ext.tokenizers import registry
from espnet_ext.tokenizers.base import TRAINING_FOLDER, Corpus, Tokenizer
from espnet_ext.tokenizers.batching import map_waveforms, prefetch, tokenize_batch
from espnet_ext.tokenizers.precomputed import PRECOMPUTED


def _clear(directory: Path) -> None:
    """Leaves only what a killed training can go on from."""
    directory.mkdir(exist_ok=True)
    for entry in directory.iterdir():
        if entry.is_file():
            entry.unlink()
        elif entry.name != TRAINING_FOLDER:
            shutil.rmtree(entry)


@dataclass(frozen=True)
class FittedTokenizer(Artifact):
    name: str
    stage = 3
    costly = True
    resumes = True

    @property
    def directory(self) -> Path:
        return self.run.dump / "tokenizers" / self.name

    @property
    def plan(self) -> TokenizerPlan:
        return self.run.experiment.tokenizers[self.name]

    @property
    def group(self) -> Hashable:
        """Tokenizers that train take long, so each is kept as soon as it is done."""
        return self.directory if self._uses_text else self.plan.kind

    @property
    def _uses_text(self) -> bool:
        kind = self.plan.kind
        return bool(self.run.source(f"uses_text/{self.name}", lambda: registry.tokenizer_class(kind).uses_text))

    @property
    def _probes(self) -> dict[str, LayerProbe]:
        return {e: LayerProbe(self.run, e) for e in self.plan.encoders if self.run.config.encoders[e].layer == "auto"}

    def options(self) -> dict[str, Any]:
        identity = self.run.source(f"tokenizer/{self.name}", lambda: registry.identity_of(*self.plan[:2]))
        return {**identity, "seed": self.run.config.seed, "precision": self.run.config.precision}

    def inputs(self) -> dict[str, Input]:
        train = CheckedSet(self.run, self.run.options.train_set)
        if self.plan.kind == PRECOMPUTED:
            return {"training units": train.get_units_input(self.name)}
        inputs = {f"training {file}": Input(train, file) for file in ("audio", "text")[: 1 + self._uses_text]}
        return inputs | {f"layer of {name}": Input(probe, "choice.json") for name, probe in self._probes.items()}

    def tracks(self, file: str) -> bool:
        return not file.startswith(f"model/{TRAINING_FOLDER}/")

    def _conf(self) -> dict[str, Any]:
        if self.plan.kind == PRECOMPUTED:
            return {"n_units": CheckedSet(self.run, self.run.options.train_set).count_units(self.name)}
        if not (probes := self._probes):
            return self.plan.conf
        named = zip(self.plan.encoders, self.plan.conf["encoders"], strict=True)
        return self.plan.conf | {"encoders": [e | {"layer": probes[n].choice} if n in probes else e for n, e in named]}

    @classmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        from espnet_ext.tokenizers.encoders.pool import EncoderPool

        run, name = together[0].run, together[0].plan.kind
        kind, pool, train = (
            registry.tokenizer_class(name),
            EncoderPool(run.compute()),
            CheckedSet(run, run.options.train_set),
        )
        jobs = [(kind(kind.Config.parse(one._conf(), one.name), pool), one.workspace / "model") for one in together]
        for _, directory in jobs:
            _clear(directory)
        text, resources = train.table("text") if kind.uses_text else {}, run.config.resources
        gpus = min(1, run.options.ngpu)
        kind.fit_together(jobs, Corpus(train.shuffled(), run.config.seed, text, train.seconds(), resources, gpus))
        for tokenizer, directory in jobs:
            registry.describe_tokenizer(name, tokenizer, directory)
            loaded = registry.load_tokenizer(directory, pool)
            write_json(directory.parent / "facts.json", {"units": loaded.n_units, "base_models": loaded.base_models()})
            if (vectors := loaded.unit_vectors()) is not None:
                np.save(directory.parent / "unit_vectors.npy", vectors.astype(np.float32))

    @property
    def facts(self) -> dict[str, Any]:
        return dict(read_json(self.directory / "facts.json"))

    def moved_models(self) -> dict[str, str]:
        """Where the config now has the models that this was fitted with."""
        kind = registry.tokenizer_class(self.plan.kind)
        places = kind.base_model_places(kind.Config.parse(self.plan.conf, self.name))
        stored = zip(self.facts["base_models"], places, strict=False)
        return {old["name"]: self.run.located(new) for old, new in stored if new}


@lru_cache(1)
def _loaded(run: Run, names: tuple[str, ...]) -> list[Tokenizer]:
    from espnet_ext.tokenizers.encoders.pool import EncoderPool

    fitted = [FittedTokenizer(run.trainer, name) for name in names]
    pool = EncoderPool(run.compute(), {old: new for one in fitted for old, new in one.moved_models().items()})
    return [registry.load_tokenizer(one.directory / "model", pool) for one in fitted]


@dataclass(frozen=True)
class UnitsOfSet(DeviceShardedArtifact):
    tokenizer: str
    set: Sounds
    stage = 4
    cpu_part_size, gpu_part_size = 128, 2048
    costly = True

    @property
    def directory(self) -> Path:
        return self.run.dump / "units" / self.tokenizer / self.set.name

    @property
    def group(self) -> Hashable:
        return self.set

    def options(self) -> dict[str, Any]:
        return self.set.options(self.run)

    def inputs(self) -> dict[str, Input]:
        fitted = FittedTokenizer(self.run.trainer, self.tokenizer)
        return {"tokenizer": Input(fitted), **self.set.inputs(self.run)}

    def parts(self) -> int:
        return self.set.parts(self.run, self.part_size)

    @classmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        run, size = together[0].run, together[0].part_size
        sounds, compute = together[0].set.sounds(run, slice(part * size, (part + 1) * size)), run.compute()
        tokenizers = _loaded(run, tuple(one.tokenizer for one in together))
        loaded = prefetch(lambda sound: (sound[0], sound[1]()), sounds, compute)
        ids, units = zip(
            *map_waveforms(lambda _, waves: tokenize_batch(tokenizers, waves), loaded, compute), strict=True
        )
        for one, rows in zip(together, zip(*units, strict=True), strict=True):
            with atomic(one.part_file(part)) as scratch, scratch.open("wb") as file:
                np.savez(
                    file, ids=ids, ends=np.cumsum([len(row) for row in rows]), values=np.concatenate(rows).astype("u2")
                )

    def merge(self, parts: Sequence[Path]) -> None:
        def rows() -> Iterator[tuple[str, Ints]]:
            for part in parts:
                with np.load(part) as stored:
                    yield from zip(stored["ids"].tolist(), np.split(stored["values"], stored["ends"][:-1]), strict=True)

        write_sequences(self.workspace, rows(), FittedTokenizer(self.run.trainer, self.tokenizer).facts["units"])
