"""The index of a packed model. Importing this does not import torch."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import NonNegativeFloat, StringConstraints

from espnet_ext.common.checkpoint import download_snapshot
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import file_digest, read_versioned
from espnet_ext.common.options import Options
from espnet_ext.decoder.options import SearchOptions
from espnet_ext.scoring.options import MetricOptions
from espnet_ext.scoring.rover import ROVER
from espnet_ext.views.view import JOINT

FORMAT = 3
_WHERE = "Stage 10 writes one to <expdir>/<system>/pack"
Folder = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_+.-]*$")]


class PackIndex(Options):
    format: int
    views: dict[str, tuple[str, ...]]
    streams: dict[Folder, list[Folder]]
    search: SearchOptions
    min_evidence: dict[str, NonNegativeFloat] = {}  # The threshold of each view. Formats 1 and 2 have none.
    precision: str
    rover: dict[str, Any] | None
    default_view: str
    uncut_seconds: float
    base_models: list[dict[str, Any]]
    noise_heard: list[str] = []
    scoring: MetricOptions = MetricOptions()
    files: dict[str, str]

    def get_search_options(self, view: str) -> SearchOptions:
        """`search`, with "auto" replaced by the threshold that the dev set gave for `view`."""
        if self.search.min_evidence != "auto":
            return self.search
        return self.search.with_min_evidence(self.min_evidence.get(view, 0))

    @property
    def is_uncalibrated(self) -> bool:
        """Whether it was packed before `search.min_evidence` was calibrated, and with that option's default of 0."""
        return not self.min_evidence and not self.search.min_blank_margin

    @property
    def choices(self) -> list[str]:
        """What `--view` takes."""
        return [*self.views, *([ROVER, *[JOINT] * bool(self.search.ctc_weight)] if self.rover else [])]


def pack_digests(folder: Path) -> dict[str, str]:
    return {str(file.relative_to(folder)): file_digest(file) for file in sorted(folder.rglob("*")) if file.is_file()}


def find_pack(name: str | Path) -> tuple[Path, PackIndex]:
    """From a folder or a Hugging Face id."""
    folder = Path(name)
    if not folder.is_dir():
        if isinstance(name, Path) or name.count("/") != 1 or name[0] in "./" or folder.parent.is_dir():
            raise UserError(f"{name}: no such packed model. {_WHERE}")
        folder = download_snapshot(name)
    if not (folder / "pack.json").is_file():
        raise UserError(f"{name} is not a packed model: it has no pack.json. {_WHERE}")
    return folder, PackIndex.parse(read_versioned(folder / "pack.json", FORMAT), str(folder / "pack.json"))


def open_pack(name: str | Path) -> tuple[Path, PackIndex]:
    """Also checks every file against its digest."""
    folder, index = find_pack(name)
    for file, digest in index.files.items():
        if not (folder / file).is_file() or file_digest(folder / file) != digest:
            raise UserError(f"{folder / file} is missing or damaged: copy the packed model again")
    return folder, index
