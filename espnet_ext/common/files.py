"""Atomic writes, digests and versioned JSON."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from espnet_ext.common.errors import UserError

_WORTH_REMEMBERING_BYTES = 4 << 20


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as out:
        out.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: object) -> None:
    write_lines(path, [json.dumps(value, indent=1, ensure_ascii=False)])


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Later versions only add keys that have defaults, so every earlier one reads as it is."""
    stored: dict[str, Any] = read_json(path)
    if stored.get("format") not in range(1, version + 1):
        raise UserError(
            f"{path} has format {stored.get('format')}, and this release reads up to {version}: upgrade espnet-ext"
        )
    return stored


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def seed_of(*parts: object) -> int:
    """A seed that depends on nothing but `parts`, in any process."""
    return int(digest_of(parts)[:15], 16)


def file_digest(path: Path) -> str:
    """SHA-256 of a file. That of a large file is remembered until the file is touched."""
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    state = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    memo = cache / "espnet-ext" / "digests" / digest_of(state)
    if memo.is_file():
        return memo.read_text().strip()
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    with suppress(OSError):  # Home is read-only on some compute nodes.
        write_lines(memo, [digest])
    return digest
