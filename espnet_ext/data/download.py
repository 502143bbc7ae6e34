"""Corpus archives: fetched with resumption, checked, and unpacked inside their folder."""

import hashlib
import os
import subprocess
import tarfile
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.common.progress import note


def _download(url: str, path: Path) -> None:
    """Resumes from the bytes that `path` already has."""
    note(f"Downloading {url}")
    curl = ["curl", "--fail", "--location", "--retry", "3", "--continue-at", "-", "--output", str(path), url]
    if status := subprocess.call(curl):
        raise UserError(f"the download of {url} stopped (curl status {status}): run again to resume, or see db.sh")


def fetch_file(url: str, path: Path) -> None:
    """`path` appears only when the download is complete, and is never downloaded again."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(f"{path.name}.partial")
        _download(url, partial_path)
        partial_path.rename(path)


def fetch_archive(url: str, md5: str, directory: Path) -> None:
    """Does nothing once the archive has been unpacked whole."""
    archive = directory / url.rsplit("/", 1)[-1]
    done = archive.with_name(f".{archive.name}.unpacked")
    if done.exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    if not archive.exists() or _md5(archive) != md5:
        _download(url, archive)
        if _md5(archive) != md5:
            archive.unlink()
            raise UserError(f"the download of {url} has the wrong checksum, and was deleted: run again")
    try:
        with tarfile.open(archive) as content:
            content.extractall(directory, (_checked(member, archive) for member in content))
    except (tarfile.TarError, EOFError) as error:
        raise UserError(f"can't unpack {archive}: {error}") from error
    done.touch()
    archive.unlink()


def _md5(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "md5").hexdigest()


def _checked(member: tarfile.TarInfo, archive: Path) -> tarfile.TarInfo:
    # Debian 12's Python has no extraction filters.
    if not (member.isfile() or member.isdir()) or member.name.startswith("/") or ".." in member.name.split("/"):
        raise UserError(f"{archive} holds '{member.name}', which is a link or leads outside its folder")
    member.mode = 0o755 if member.isdir() else 0o644
    member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
    return member
