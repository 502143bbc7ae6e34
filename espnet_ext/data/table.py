"""Kaldi tables: lines of `key value`, read as people really save them."""

import io
import unicodedata
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import write_lines

MAX_LINE_CHARACTERS = 1_000_000


@dataclass(frozen=True, order=True)
class Problem:
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


def raise_problems(problems: Iterable[Problem]) -> None:
    if found := sorted(set(problems)):
        count = f"{len(found)} problems:\n" if len(found) > 1 else ""
        raise UserError(count + "\n".join(map(str, found)))


def canonical(text: str) -> str:
    """One spelling for both Unicode forms of an accent."""
    return unicodedata.normalize("NFC", text)


class EncodingError(UserError):
    pass


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines with any line end. The default `encoding` is UTF-8, or UTF-16 after its byte-order mark."""
    with path.open("rb") as content:
        encoding = encoding or ("UTF-16" if content.peek().startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "UTF-8")
        try:
            file = io.TextIOWrapper(content, encoding)
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{path}:{number}: the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                    )
                if "\0" in line:
                    raise EncodingError(f"{path}:{number}: this is not {encoding} text (UTF-16?): save it as UTF-8")
                yield line.lstrip("\ufeff")  # Concatenated files have a byte-order mark each.
        except UnicodeError as error:
            raise EncodingError(f"{path}: this is not {encoding} text: save it as UTF-8") from error


@dataclass
class Table:
    path: Path
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @classmethod
    def scan(cls, path: Path, encoding: str | None = None) -> "Table":
        """Reads a table, and keeps its problems for the caller to report together."""
        table = cls(path)
        for number, line in enumerate(read_lines(path, encoding), 1):
            if fields := line.split(None, 1):
                key = canonical(fields[0])
                if key in table.lines:
                    message = f"duplicate id '{key}', first on line {table.lines[key]}"
                    table.problems.append(Problem(str(path), number, message))
                else:
                    table.values[key], table.lines[key] = fields[1].strip() if len(fields) > 1 else "", number
        return table

    def problem(self, key: str, message: str) -> Problem:
        return Problem(str(self.path), self.lines[key], message)


def read_table(path: Path) -> dict[str, str]:
    table = Table.scan(path)
    raise_problems(table.problems)
    return table.values


def tidy(text: str) -> str:
    return " ".join(canonical(text).split())


def read_text(path: Path) -> dict[str, str]:
    return {key: tidy(text) for key, text in read_table(path).items()}


def table_lines(values: Mapping[str, object]) -> Iterator[str]:
    """Sorted by code point, which is the order of Kaldi's `LC_ALL=C`."""
    return (f"{key} {values[key]}".rstrip() for key in sorted(values))


def write_table(path: Path, values: Mapping[str, object]) -> None:
    write_lines(path, table_lines(values))
