"""Pretrained models in the transformers layout, from a folder or the Hugging Face Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of, file_digest, read_json

if TYPE_CHECKING:
    from torch import Tensor

ENCODER_FILES = ("config.json", "preprocessor_config.json")
LLM_FILES = ("config.json", "tokenizer.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    needs: tuple[str, ...]

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = read_json(self.folder / "config.json")
        return config

    @property
    def digest(self) -> str:
        files = [*(self.folder / name for name in self.needs), *_weight_files(self.folder)]
        return digest_of([file_digest(file) for file in files])

    def record(self) -> dict[str, Any]:
        """What a stored model keeps, to find the same weights again."""
        if Path(self.name).is_dir():
            return {"name": str(self.folder), "revision": None, "digest": self.digest}
        return {"name": self.name, "revision": self.folder.name, "digest": self.digest}

    def weights(self) -> "dict[str, Tensor]":
        tensors: dict[str, Tensor] = {}
        for file in _weight_files(self.folder):
            tensors |= read_tensors(file)
        return tensors


def read_tensors(file: Path) -> "dict[str, Tensor]":
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise UserError(f"{file} is damaged ({error}): delete it and get it again") from error


def find_checkpoint(name: str, needs: tuple[str, ...], revision: str | None = None) -> Checkpoint:
    """A cached copy is used as it is, so that a run neither needs the network nor changes model midway."""
    if Path(name).is_dir():
        folder = Path(name).resolve()
    else:
        cached = _cached(name, revision)
        folder = cached if cached and not _lacking(cached, needs) else _download(name, revision)
    if lacking := _lacking(folder, needs):
        raise UserError(f"the model '{name}' lacks {', '.join(lacking)}")
    return Checkpoint(name, folder, needs)


def check_digest(record: dict[str, Any], digest: str) -> None:
    if record["digest"] != digest:
        raise UserError(
            f"the base model '{record['name']}' is not the one that this was built with: its digest differs"
        )


def _list_shards(directory: Path, weights_name: str) -> list[Path]:
    """The files that the index of `weights_name` lists, or that one file if it exists or has no index."""
    index = directory / f"{weights_name}.index.json"
    if (directory / weights_name).is_file() or not index.is_file():
        return [directory / weights_name]
    return [directory / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]


def _weight_files(folder: Path) -> list[Path]:
    formats = [_list_shards(folder, name) for name in _WEIGHTS]
    return next((files for files in formats if any(map(Path.is_file, files))), formats[0])


def _lacking(folder: Path, needs: Sequence[str]) -> list[str]:
    return [file.name for file in (*(folder / name for name in needs), *_weight_files(folder)) if not file.is_file()]


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError as error:
        raise UserError(f"the model '{name}' is neither a folder nor a Hugging Face id") from error
    return Path(config).parent if isinstance(config, str) else None


def _download(name: str, revision: str | None) -> Path:
    """Fetches one copy of the weights. A repository may also hold them in other formats and precisions."""
    directory = download_snapshot(name, ["*.json"], revision)
    for weights_name in _WEIGHTS:
        shards = _list_shards(directory, weights_name)
        download_snapshot(name, [str(shard.relative_to(directory)) for shard in shards], revision)
        if all(map(Path.is_file, shards)):
            break
    return directory


def download_snapshot(name: str, patterns: list[str] | None = None, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub client's errors share no base class.
        cause = " ".join(str(error).split())
        if isinstance(error, GatedRepoError):
            raise UserError(
                f"the model '{name}' is gated: accept its terms on its Hugging Face page, "
                f"then log in with 'hf auth login' or set HF_TOKEN ({cause})"
            ) from error
        raise UserError(
            f"can't fetch the model '{name}', and no such folder exists ({cause}). "
            "Check the name and the network, or give the folder of a copy."
        ) from error
