"""An artifact: a directory that is built aside, and counts only while its manifest matches what it is made from."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.files import digest_of, file_digest, read_json, write_json
from espnet_ext.recipe.run import Run

FORMAT = 1
MANIFEST = "manifest.json"
_PARTS = ".parts"


class Input(NamedTuple):
    """An artifact that must be built first. Its `file` counts, or else all of its files."""

    artifact: "Artifact"
    file: str | None = None


class State(NamedTuple):
    """`recipe` is all that the artifact is made from, known once its inputs are built. `files` are set if it is."""

    recipe: dict[str, Any] | None
    files: dict[str, str] | None
    reason: str = ""


@dataclass(frozen=True)
class Artifact(ABC):
    run: Run

    stage: ClassVar[int]
    version: ClassVar[int] = 1  # Raised when the same inputs would now give another result.
    costly: ClassVar[bool] = False  # Moved aside when it goes stale, and moved back if it is wanted again.
    resumes: ClassVar[bool] = False

    @property
    @abstractmethod
    def directory(self) -> Path: ...

    def options(self) -> dict[str, Any]:
        return {}

    def inputs(self) -> dict[str, Input]:
        return {}

    def also_needs(self) -> list["Artifact"]:
        """Artifacts that the work reads, but that have no bearing on the result."""
        return []

    @property
    def group(self) -> Hashable:
        """Artifacts of one class and group are built together, to share work."""
        return self.directory

    def parts(self) -> int:
        """Into how many parts jobs divide the work, to be joined by `merge`. With none, `build` does it all."""
        return 0

    @classmethod
    @abstractmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        """Fills each one's `workspace`, or writes each one's `part_file` atomically."""

    def merge(self, parts: Sequence[Path]) -> None:
        raise NotImplementedError

    def tracks(self, file: str) -> bool:
        return True

    @property
    def manifest(self) -> Path:
        return self.directory / MANIFEST

    @property
    def state(self) -> State:
        if self.manifest not in self.run.states:
            self.run.states[self.manifest] = self._look()
        state: State = self.run.states[self.manifest]
        return state

    @property
    def built(self) -> bool:
        return self.state.files is not None

    def _look(self) -> State:
        options, inputs = self.options(), self.inputs()
        stored = self._stored()
        changes = list(_changes(stored.get("options"), options, "")) if stored else []
        if waiting := [source.artifact for source in inputs.values() if not source.artifact.built]:
            return State(None, None, some_of(changes or [f"waits for {self.run.shown(waiting[0].directory)}"]))
        digests = {
            name: digest_of(a.state.files if file is None else (a.state.files or {})[file])
            for name, (a, file) in inputs.items()
        }
        recipe = {"format": FORMAT, "version": self.version, "options": options, "inputs": digests}
        if not stored:
            return State(recipe, None)
        if stored["fingerprint"] != digest_of(recipe):
            before = stored["inputs"]
            changes += [
                f"its input '{name}' changed" for name in digests | before if digests.get(name) != before.get(name)
            ]
            return State(recipe, None, some_of(changes) or "this release builds it differently")
        for name, digest in stored["files"].items():
            if not (self.directory / name).is_file() or file_digest(self.directory / name) != digest:
                return State(recipe, None, f"{name} is missing or damaged")
        return State(recipe, stored["files"])

    def _stored(self) -> dict[str, Any]:
        try:
            return dict(read_json(self.manifest))
        except (FileNotFoundError, UserError):
            return {}

    @property
    def _fingerprint(self) -> str:
        assert self.state.recipe is not None
        return digest_of(self.state.recipe)

    @property
    def workspace(self) -> Path:
        """Named by the fingerprint, so that work done for other settings is never resumed."""
        return self.directory.with_name(f"{self.directory.name}.partial-{self._fingerprint[:10]}")

    def part_file(self, part: int) -> Path:
        return self.workspace / _PARTS / str(part)

    def _shelf(self, fingerprint: str) -> Path:
        return self.directory.parent / "superseded" / f"{self.directory.name}-{fingerprint[:10]}"

    def recover(self) -> bool:
        """Installs a finished copy that was shelved, or that a kill kept from its place. Says whether there was one."""
        for copy in (self._shelf(self._fingerprint), self.workspace):
            if (copy / self.manifest.name).is_file():
                self._install(copy)
                return True
        return False

    def prepare(self) -> None:
        if not self.costly:
            for leftover in self.workspace.parent.glob(f"{self.workspace.name[:-10]}*"):
                if leftover != self.workspace:
                    shutil.rmtree(leftover)
        self.workspace.mkdir(parents=True, exist_ok=True)

    def commit(self) -> None:
        workspace = self.workspace
        names = sorted(str(file.relative_to(workspace)) for file in workspace.rglob("*") if file.is_file())
        files = {name: file_digest(workspace / name) for name in names if self.tracks(name) and "/." not in f"/{name}"}
        write_json(
            workspace / self.manifest.name,
            {"fingerprint": self._fingerprint, **(self.state.recipe or {}), "files": files},
        )
        self._install(workspace)

    def _install(self, copy: Path) -> None:
        old = self._stored().get("fingerprint")
        if self.costly and old not in (None, self._fingerprint):
            shutil.rmtree(self._shelf(old), ignore_errors=True)
            self._shelf(old).parent.mkdir(exist_ok=True)
            self.directory.rename(self._shelf(old))
        self.manifest.unlink(missing_ok=True)
        self._replace_with(copy)
        shutil.rmtree(self.directory / _PARTS, ignore_errors=True)
        del self.run.states[self.manifest]
        for manifest in [manifest for manifest, state in self.run.states.items() if state.files is None]:
            del self.run.states[manifest]

    def _replace_with(self, copy: Path) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        copy.rename(self.directory)


@dataclass(frozen=True)
class Whole(Artifact):
    """An artifact that is built alone and in one piece."""

    @abstractmethod
    def fill(self, workspace: Path) -> None: ...

    @classmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        for artifact in together:
            artifact.fill(artifact.workspace)


@dataclass(frozen=True)
class DeviceShardedArtifact(Artifact):
    """An artifact whose parts hold more utterances on a GPU, which needs large batches and ends a part in seconds."""

    cpu_part_size: ClassVar[int]
    gpu_part_size: ClassVar[int]

    @property
    def part_size(self) -> int:
        return self.gpu_part_size if self.run.options.ngpu else self.cpu_part_size

    def part_file(self, part: int) -> Path:
        """Named with its size, so that a run resumed on another device never joins parts of two sizes."""
        return super().part_file(part).with_suffix(f".{self.part_size}")


def _changes(before: Any, after: Any, path: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _changes(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    elif digest_of(before) != digest_of(after):
        is_digest = isinstance(after, str) and len(after) == len(digest_of(""))
        yield f"{path} changed" if is_digest else f"{path}: {before} -> {after}"
