"""What every corpus reader takes and returns."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from espnet_ext.common.errors import some_of
from espnet_ext.common.files import digest_of
from espnet_ext.data.directory import Entry, Utterance
from espnet_ext.data.table import canonical

SET_NAMES = ("train", "dev", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "devset", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation"), "test"),
}


@dataclass(frozen=True)
class CorpusOptions:
    """`columns` maps a role to a column's name or number, or to "" if no column has that role."""

    columns: Mapping[str, str] = field(default_factory=dict)
    audio_root: Path | None = None
    keep_text: bool = False
    language: str | None = None
    encoding: str | None = None
    resplit: bool = False

    def get_audio_root(self, manifest: Path) -> Path:
        return (self.audio_root or manifest.parent).absolute()


class Item(NamedTuple):
    """An utterance of a corpus. `entry.speaker` is empty if it is unknown.

    `subset` is the corpus's name for its split, such as "test-clean", or empty. `origin` is its file and line.
    """

    entry: Entry
    subset: str = ""
    origin: str = ""

    @property
    def split(self) -> str:
        return parse_split(self.subset)


@dataclass
class ImportReport:
    """What the importer understood, and what it did not use: each message with the names that it applies to."""

    messages: dict[str, list[str]] = field(default_factory=dict)

    def add_message(self, message: str) -> None:
        self.messages.setdefault(message, [])

    def add_names(self, message: str, names: Iterable[object]) -> None:
        for name in names:
            self.messages.setdefault(message, []).append(str(name))

    def count_longest_list(self) -> int:
        return max(map(len, self.messages.values()), default=0)

    def format_lines(self, max_names: int) -> Iterator[str]:
        for message, names in self.messages.items():
            yield f"{message} ({len(names)}): {some_of(names, max_names)}" if names else message


def parse_split(name: str) -> str:
    """The set that `name` denotes, or "". Its last such word decides: "train_dev" is dev, "cv-valid-train" is train."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), "")


def find_subset(directory_names: Iterable[str]) -> str:
    """The outermost of `directory_names` that denotes a set, or ""."""
    return next(filter(parse_split, directory_names), "")


def make_identifier(text: str) -> str:
    """`text` as one field of a Kaldi table. Common Voice's speakers, of 128 digits, are shortened."""
    name = "_".join(canonical(text).split())
    return name if len(name) <= 100 else name[:12] + digest_of(name)[:8]


def make_utterance(entry: Entry) -> Utterance:
    _, start, end, *_ = entry.segment.split() or ("", "0", "-1")
    return Utterance(entry.id, entry.audio, float(start), None if float(end) < 0 else float(end))
