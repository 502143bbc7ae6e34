"""Loads an S3PRL upstream with the weights that the config names, and with downloads that are complete."""

import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.common.files import atomic
from espnet_ext.common.progress import note
from espnet_ext.tokenizers.encoders.options import accepts_checkpoint

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_S3PRL_LOCK = threading.RLock()


@contextmanager
def _replace_downloader(fetch: Callable[[Path, str], None], directory: Path | None = None) -> Iterator[None]:
    """S3PRL calls `fetch(path, url)` for every file that it needs. The paths are in `directory`, or in its cache."""
    from s3prl.util import download

    with _S3PRL_LOCK:
        original = download._download, download._download_dir
        download._download = lambda path, url, **_: fetch(path, url)
        download._download_dir = directory or download._download_dir
        try:
            yield
        finally:
            download._download, download._download_dir = original


def _download_file(path: Path, url: str) -> None:
    """S3PRL's own downloader would cache an error page or a truncated response. requests checks the length."""
    note(f"Downloading {url}")
    try:
        with atomic(path) as partial_path, requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if not response.ok:
                raise UserError(f"can't download {url}: the server refused it with status {response.status_code}")
            with partial_path.open("wb") as file:
                file.writelines(response.iter_content(_CHUNK_BYTES))
    except requests.RequestException as error:
        raise UserError(
            f"the download of {url} failed ({error}). Run again, or name a copy as the encoder's 'checkpoint'."
        ) from error


def _build_with_checkpoint(name: str, checkpoint: Path) -> Any:
    """An upstream such as wavlm_large overwrites its `ckpt` argument, so `checkpoint` replaces its one download."""
    from s3prl.nn import S3PRLUpstream

    if not checkpoint.is_file():
        raise UserError(f"the checkpoint of the upstream {name} is not a file: {checkpoint}")
    if accepts_checkpoint(name) and not name.endswith("_url"):
        return S3PRLUpstream(name, path_or_url=str(checkpoint))
    replaced_urls: list[str] = []

    def link_checkpoint(path: Path, url: str) -> None:
        if replaced_urls:
            raise UserError(f"the upstream '{name}' loads several files, so 'checkpoint' can't replace them")
        replaced_urls.append(url)
        path.symlink_to(checkpoint.resolve())

    with tempfile.TemporaryDirectory() as directory, _replace_downloader(link_checkpoint, Path(directory)):
        upstream = S3PRLUpstream(name, path_or_url=str(checkpoint) if accepts_checkpoint(name) else None)
    if not replaced_urls and not accepts_checkpoint(name):
        raise UserError(f"the upstream '{name}' takes no checkpoint: remove 'checkpoint: {checkpoint}'")
    return upstream


def load_upstream(name: str, checkpoint: str | None) -> Any:
    """The `S3PRLUpstream` in eval mode. `checkpoint` is a path or a URL; None means the upstream's stock weights."""
    from s3prl.nn import S3PRLUpstream
    from s3prl.util.download import urls_to_filepaths

    if name not in (names := S3PRLUpstream.available_names()):
        raise UserError(str(unknown("S3PRL upstream", name, names)).split(" Choices")[0])
    cached_files: list[Path] = []

    def fetch_cached(path: Path, url: str) -> None:
        if not path.is_file():
            _download_file(path, url)
        cached_files.append(path)

    try:
        with _replace_downloader(fetch_cached):
            if checkpoint is None:
                return S3PRLUpstream(name).eval()
            is_url = checkpoint.startswith(("http://", "https://"))
            return _build_with_checkpoint(name, Path(urls_to_filepaths(checkpoint) if is_url else checkpoint)).eval()
    except UserError:
        raise
    except Exception as error:  # Each upstream fails in its own way.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        if cached_files and isinstance(error, (RuntimeError, EOFError, OSError, pickle.UnpicklingError)):
            for file in cached_files:  # Another program that shares S3PRL's cache may have left it truncated.
                file.unlink(missing_ok=True)
            raise UserError(
                f"the download {cached_files[0]} of the upstream '{name}' is damaged ({cause}), and was deleted: "
                "run again"
            ) from error
        raise UserError(
            f"S3PRL can't load the upstream '{name}' from {checkpoint or 'its stock weights'} ({cause}). "
            "See 'encoders' in docs/config.md."
        ) from error
