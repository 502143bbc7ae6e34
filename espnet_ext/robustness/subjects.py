"""What is measured, and on what: the models that a user names, or those of a recipe's last run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of, file_digest
from espnet_ext.inference.pack import PackIndex, open_pack
from espnet_ext.recipe.run import Run
from espnet_ext.tokenizers.base import TRAINING_FOLDER
from espnet_ext.tokenizers.registry import DESCRIPTION


@dataclass
class Subjects:
    """Each tokenizer's folder and the folder that it came in, and each packed model's folder and index."""

    tokenizers: dict[str, tuple[Path, Path]] = field(default_factory=dict)
    packs: dict[str, tuple[Path, PackIndex]] = field(default_factory=dict)
    run: Run | None = None

    @classmethod
    def of(cls, names: Sequence[str], expdir: Path) -> "Subjects":
        subjects = cls()
        for name in names:
            path = Path(name)
            if Run.file_in(path / expdir).is_file():
                last = Run.last_in(path / expdir)  # The recipe may have moved since.
                recipe = path.resolve() if (path / "run.sh").is_file() else last.options.recipe
                subjects._add_run(Run(last.options.model_copy(update={"recipe": recipe}), last.config))
            elif inner := [folder for folder in (path, path / "model") if (folder / DESCRIPTION).is_file()]:
                subjects._add_tokenizer(_name_of(inner[0], "model"), inner[0], inner[0])
            elif path.is_dir() and not (path / "pack.json").is_file():
                raise UserError(
                    f"{name} is not a packed model, a fitted tokenizer such as dump/tokenizers/hubert, "
                    f"or a recipe that has run with {expdir} as its expdir"
                )
            else:
                subjects._add_pack(_name_of(path, "pack"), *open_pack(name))
        if not subjects.tokenizers:
            raise UserError("there is no fitted tokenizer to measure: run the recipe's stage 3 first")
        return subjects

    def _add_run(self, run: Run) -> None:
        self.run = self.run or run
        for name in run.experiment.tokenizers:
            if ((folder := run.trainer.dump / "tokenizers" / name / "model") / DESCRIPTION).is_file():
                self._add_tokenizer(name, folder, folder)
        for name in run.experiment.systems:
            if (folder := run.trainer.exp / name / "pack").is_dir():
                self._add_pack(name, *open_pack(folder))

    def _add_pack(self, name: str, folder: Path, index: PackIndex) -> None:
        self.packs[_unused(name, self.packs)] = folder, index
        for tokenizer in sorted((folder / "tokenizers").iterdir()):
            self._add_tokenizer(tokenizer.name, tokenizer, folder)

    def _add_tokenizer(self, name: str, folder: Path, source: Path) -> None:
        if _content(folder) not in [_content(known) for known, _ in self.tokenizers.values()]:
            self.tokenizers[_unused(name, self.tokenizers)] = folder, source


def _name_of(path: Path, generic: str) -> str:
    return path.resolve().parent.name if path.resolve().name == generic else path.resolve().name


def _unused(name: str, taken: Collection[str]) -> str:
    return name if name not in taken else f"{name} ({len(taken) + 1})"


def _content(folder: Path) -> str:
    files = sorted(file for file in folder.rglob("*") if TRAINING_FOLDER not in file.relative_to(folder).parts)
    return digest_of([file_digest(file) for file in files if file.is_file()])
