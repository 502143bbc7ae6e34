"""The files of a corpus: which are audio, and where a manifest's names lead."""

import os
import unicodedata
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from espnet_ext.data.corpus.items import ImportReport
from espnet_ext.data.table import canonical

# In order of preference among the encodings of one recording: lossless formats first.
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".sph", ".aiff", ".aif", ".au", ".caf", ".w64", ".wv"),
    *(".mp3", ".ogg", ".opus", ".oga", ".m4a", ".aac", ".webm", ".mka", ".wma", ".amr", ".3gp", ".mp4", ".mkv", ".mov"),
)
TRANSCRIPT_SUFFIXES = (".txt", ".lab")
_AUDIO_SUBDIRECTORIES = ("", "clips", "wavs", "wav", "audio")


def has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def is_generic_directory(name: str) -> bool:
    """Whether a directory's name, such as "wavs" or "mp3", says only that it contains audio."""
    name = name.lower()
    return name in _AUDIO_SUBDIRECTORIES or f".{name}" in AUDIO_SUFFIXES


def find_file(name: str, root: Path, suffixes: tuple[str, ...] = AUDIO_SUFFIXES) -> Path | None:
    """`name` may have backslashes, lack its suffix, or be relative to a usual subdirectory of `root`."""
    spellings = dict.fromkeys([name, name.replace("\\", "/"), canonical(name), unicodedata.normalize("NFD", name)])
    for suffix, subdirectory, spelling in product(("", *suffixes), _AUDIO_SUBDIRECTORIES, spellings):
        if name and os.path.isfile(path := os.path.join(root, subdirectory, spelling + suffix)):
            return Path(path)
    return None


def list_files(directory: Path, report: ImportReport, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All files below `directory`, in order. Symbolic links are followed unless they form a cycle."""
    ancestors = (*ancestors, directory.resolve())
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            report.add_names("Hidden files and directories, not used", [path])
        elif not path.is_dir():
            yield path
        elif any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            report.add_names("Links to a parent directory, not followed", [path])
        else:
            yield from list_files(path, report, ancestors)
