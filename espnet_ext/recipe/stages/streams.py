"""Stage 5: de-duplicate, train BPE on the training set, and apply it to every set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from espnet_ext.data.sequences import Sequences
from espnet_ext.recipe.artifact import Artifact, Input, Whole
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.precomputed import PrecomputedUnits
from espnet_ext.recipe.stages.sounds import Recorded, Sounds
from espnet_ext.recipe.stages.tokenizers import UnitsOfSet
from espnet_ext.tokenizers.precomputed import PRECOMPUTED
from espnet_ext.views.stream import Stream, train_stream


def units_behind(run: Run, stream: str, sounds: Sounds) -> list[Artifact]:
    return [
        PrecomputedUnits(run, tokenizer, sounds.name)
        if run.experiment.tokenizers[tokenizer].kind == PRECOMPUTED
        else UnitsOfSet(run, tokenizer, sounds)
        for tokenizer in run.experiment.streams[stream].tokenizers
    ]


@dataclass(frozen=True)
class BpeModel(Whole):
    stream: str
    stage = 5

    @property
    def directory(self) -> Path:
        return self.run.dump / "bpe" / self.stream

    @property
    def _units(self) -> list[Artifact]:
        return units_behind(self.run, self.stream, Recorded(self.run.options.train_set))

    def options(self) -> dict[str, Any]:
        return {"bpe": self.run.experiment.streams[self.stream].bpe.plain(), "seed": self.run.config.seed}

    def inputs(self) -> dict[str, Input]:
        return {f"units {place + 1}": Input(units) for place, units in enumerate(self._units)}

    def fill(self, workspace: Path) -> None:
        sources = [Sequences(units.directory) for units in self._units]
        order = np.random.default_rng(self.run.config.seed).permutation(len(sources[0]))
        utterances = ([source[index] for source in sources] for index in order)
        options = self.run.experiment.streams[self.stream].bpe
        train_stream(utterances, [len(source.counts) for source in sources], options, workspace)


@dataclass(frozen=True)
class TokensOfSet(Whole):
    stream: str
    set: Sounds
    stage = 5

    @property
    def directory(self) -> Path:
        return self.run.dump / "tokens" / self.stream / self.set.name

    def inputs(self) -> dict[str, Input]:
        units = {f"units {i + 1}": Input(one) for i, one in enumerate(units_behind(self.run, self.stream, self.set))}
        return units | {"BPE model": Input(BpeModel(self.run.trainer, self.stream))}

    def fill(self, workspace: Path) -> None:
        stream = Stream(BpeModel(self.run.trainer, self.stream).directory)
        sources = [Sequences(units.directory) for units in units_behind(self.run, self.stream, self.set)]
        stream.write_tokens(sources, workspace)
