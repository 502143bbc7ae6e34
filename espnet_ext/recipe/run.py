"""One invocation of a recipe: its options and config, and the state of its outside inputs when it began."""

import os
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.common.files import read_json
from espnet_ext.common.options import Options
from espnet_ext.data.directory import DataDirectory
from espnet_ext.recipe.config import Config
from espnet_ext.recipe.methods import Experiment
from espnet_ext.recipe.yaml_file import read_yaml

if TYPE_CHECKING:
    from espnet_ext.common.compute import Compute

LAST_STAGE = 10
GPU_STAGES = (3, 4, 6, 7)


class RunOptions(Options):
    """What the driver passes on. Relative paths are relative to `recipe`."""

    recipe: Path
    config: Path
    overrides: list[str] = []
    stage: NonNegativeInt = 1
    stop_stage: int = Field(LAST_STAGE, ge=1)
    nj: PositiveInt = 1
    ngpu: NonNegativeInt = 0
    num_nodes: PositiveInt = 1
    datadir: Path = Path("data")
    dumpdir: Path = Path("dump")
    expdir: Path = Path("exp")
    train_set: str
    valid_set: str
    test_sets: list[str] = []
    systems: list[str] = []
    trained: Path | None = None


class Run:
    def __init__(
        self, options: RunOptions, config: Config | None = None, sources: dict[str, Any] | None = None
    ) -> None:
        self.options, self.sources = options, sources or {}
        self.data, self.dump, self.exp = (
            options.recipe / d for d in (options.datadir, options.dumpdir, options.expdir)
        )
        sys.path += [path for path in map(str, (options.recipe, options.recipe / "local")) if path not in sys.path]
        # The run whose tokenizers, decoders and ROVER settings are used.
        self.trainer = Run.last_in(options.recipe / options.trained) if options.trained else self
        self.config = config or self._read_config()
        self.experiment = Experiment(self.config)
        self.states: dict[Path, Any] = {}
        self.node = 0
        self._directories: dict[str, DataDirectory] = {}
        self._check_options()

    def _read_config(self) -> Config:
        values = read_yaml(self.options.recipe / self.options.config, self.options.overrides)
        own = Config.parse(values, str(self.options.config))
        if self.trainer is self:
            return own
        if fixed := [text for text in self.options.overrides if not re.match(r"(scoring|note)\b", text)]:
            raise UserError(f"--set {fixed[0]}: with --trained, the models' own settings hold, except for 'scoring'")
        return self.trainer.config.model_copy(update={"scoring": own.scoring})

    def _check_options(self) -> None:
        options = self.options
        if options.stage > min(options.stop_stage, LAST_STAGE):
            raise UserError(
                f"--stage {options.stage} is past the last stage to run, {min(options.stop_stage, LAST_STAGE)}"
            )
        for name in self.sets:
            if not re.fullmatch(r"\w[\w.+-]*", name):
                raise UserError(f"'{name}' can't name a set: use letters, digits, '_', '-', '+' and '.'")
        if self.trainer is self and options.train_set in self.held_out_sets:
            raise UserError(f"the training set '{options.train_set}' can't also be a dev or test set")
        for name in options.systems:
            if name not in (known := [*self.config.systems, *self.config.combinations]):
                raise unknown("system", name, known)

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Run":
        return cls(RunOptions.parse(saved["options"], "run"), Config.parse(saved["config"], "run"), saved["sources"])

    def saved(self) -> dict[str, Any]:
        return {"options": self.options.plain(), "config": self.config.plain(), "sources": self.sources}

    @staticmethod
    def file_in(expdir: Path) -> Path:
        return expdir / ".run" / "run.json"

    @classmethod
    def last_in(cls, expdir: Path) -> "Run":
        if not cls.file_in(expdir).is_file():
            raise UserError(f"no recipe has run with {os.path.normpath(expdir)} as its expdir")
        return cls.restore(read_json(cls.file_in(expdir)))

    def source(self, key: str, look: Callable[[], Any]) -> Any:
        """The state of an outside input. It is taken once, so that all jobs of a run agree on it."""
        if key not in self.sources:
            self.sources[key] = look()
        return self.sources[key]

    @property
    def held_out_sets(self) -> list[str]:
        return list(dict.fromkeys([self.options.valid_set, *self.options.test_sets]))

    @property
    def sets(self) -> list[str]:
        return [self.options.train_set, *self.held_out_sets] if self.trainer is self else self.held_out_sets

    def directory(self, name: str) -> DataDirectory:
        if name not in self._directories:
            if not any((self.data / name / file).is_file() for file in ("wav.scp", "utt2dur", "text")):
                raise UserError(f"{self.shown(self.data / name / 'wav.scp')} is missing: run stage 1 first (--stage 1)")
            self._directories[name] = DataDirectory(Path(self.shown(self.data / name)))
        return self._directories[name]

    @cached_property
    def systems(self) -> list[str]:
        """Those that this run builds."""
        picked = self.options.systems or self.trainer.options.systems
        wanted = {*picked, *(member.system for name in picked for member in self.experiment.combinations.get(name, []))}
        return [name for name in self.experiment.systems if not picked or name in wanted]

    def located(self, model: str) -> str:
        """A base model's name in the config, with a path made absolute."""
        return str(path) if (path := self.options.recipe / model).exists() else model

    def compute(self) -> "Compute":
        """The first of the job's GPUs, or the CPU. The launcher selects those through CUDA_VISIBLE_DEVICES."""
        from espnet_ext.common.compute import Compute
        from espnet_ext.common.gpu_check import check_gpus

        if self.options.ngpu:
            check_gpus(1)  # The nodes of a cluster may differ from the one that passed the preflight check.
        return Compute.choose("cuda:0" if self.options.ngpu else "cpu", self.config.precision)

    @staticmethod
    def shown(path: Path) -> str:
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
