"""The tokenizer that stands for units computed elsewhere, which a recipe reads from its data directories."""

from pathlib import Path

from pydantic import Field

from espnet_ext.common.errors import UserError
from espnet_ext.common.options import Options
from espnet_ext.data.audio import Wave
from espnet_ext.data.units import UNITS_PREFIX
from espnet_ext.tokenizers.base import MAX_UNITS, Corpus, Tokenizer, Units

PRECOMPUTED = "precomputed"


class PrecomputedOptions(Options):
    n_units: int | None = Field(default=None, ge=1, le=MAX_UNITS)  # None: the training set's highest id plus one.


class PrecomputedTokenizer(Tokenizer):
    Config = PrecomputedOptions

    def fit(self, corpus: Corpus, directory: Path) -> None:
        """Stores nothing: the config that the registry saves holds `n_units`."""

    def load(self, directory: Path) -> None:
        self.name, self.n_units = directory.name, self.config.n_units or MAX_UNITS

    def encode(self, wave: Wave) -> Units:
        raise UserError(
            f"the tokenizer '{self.name}' is precomputed, so it can't take audio. Put units from the model that made "
            f"its training units in data/<set>/{UNITS_PREFIX}{self.name}, and decode them with the recipe: "
            "./run.sh --stage 2 --test_sets <set>"
        )
