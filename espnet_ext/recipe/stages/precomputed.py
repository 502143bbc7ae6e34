"""Stage 4 for a precomputed tokenizer: the units that stage 2 checked, stored like any other tokenizer's."""

from dataclasses import dataclass
from pathlib import Path

from espnet_ext.data.sequences import Sequences, write_sequences
from espnet_ext.recipe.artifact import Input, Whole
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.recipe.stages.tokenizers import FittedTokenizer


@dataclass(frozen=True)
class PrecomputedUnits(Whole):
    tokenizer: str
    set: str
    stage = 4

    @property
    def directory(self) -> Path:
        return self.run.dump / "units" / self.tokenizer / self.set

    def inputs(self) -> dict[str, Input]:
        return {
            "tokenizer": Input(FittedTokenizer(self.run.trainer, self.tokenizer)),
            "units": CheckedSet(self.run, self.set).get_units_input(self.tokenizer),
        }

    def fill(self, workspace: Path) -> None:
        units = Sequences(CheckedSet(self.run, self.set).get_units_directory(self.tokenizer))
        write_sequences(workspace, units.items(), FittedTokenizer(self.run.trainer, self.tokenizer).facts["units"])
