"""A manifest as a table, from CSV, TSV, pipe-separated text or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rapidfuzz import fuzz
from rapidfuzz.distance import LCSseq

from espnet_ext.common.errors import UserError
from espnet_ext.data.corpus.columns import assign_roles, fold_name, is_header
from espnet_ext.data.corpus.files import find_file, has_audio_suffix
from espnet_ext.data.corpus.items import CorpusOptions
from espnet_ext.data.table import MAX_LINE_CHARACTERS, read_lines

_MAX_TITLE_LINES = 30
_MIN_NORMALIZED_TEXT_SIMILARITY = 80
_LITERAL_DELIMITERS = "\t|"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    """`cells` is by column index. `raw_lines` has the fields of each line, if quotes join several lines."""

    line_number: int
    cells: dict[int, str]
    raw_lines: Sequence[Sequence[str]] = ()


@dataclass
class Manifest:
    """`roles` maps a role to an index of `names`. `title_lines` are the numbers of the lines above the table."""

    path: Path
    names: list[str]
    roles: dict[str, int]
    rows: list[Row]
    title_lines: Sequence[int] = ()
    has_header: bool = True

    def list_values(self, index: int) -> list[str]:
        """The cells of a column that are not empty."""
        return [cell for row in self.rows if (cell := row.cells.get(index))]

    def list_unused_columns(self) -> list[int]:
        return [index for index in range(len(self.names)) if index not in self.roles.values()]


def _parse_rows(path: Path, lines: Sequence[str], delimiter: str, first_index: int) -> Iterator[Row]:
    """Common Voice and LJSpeech leave quotes unescaped, so between tabs or pipes only a whole quoted field counts."""
    is_literal = delimiter in _LITERAL_DELIMITERS
    quoting: Any = csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines[first_index:], delimiter=delimiter, quoting=quoting, skipinitialspace=not is_literal, strict=True
    )
    start = first_index
    try:
        for fields in reader:
            end, cells = first_index + reader.line_num, [field.strip() for field in fields]
            if is_literal:
                cells = [match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell for cell in cells]
            if any(cells):
                raw_lines = [line.split(delimiter) for line in lines[start:end]] if end > start + 1 else ()
                yield Row(start + 1, dict(enumerate(cells)), raw_lines)
            start = end
    except csv.Error as error:
        raise UserError(f"{path}:{start + 1}: the quotes of this row don't match ({error})") from error


def _describe_quoting(delimiter: str) -> str:
    remedy = "remove any" if delimiter in _LITERAL_DELIMITERS else "quote text that holds a"
    return f"give each row all its fields, and {remedy} {delimiter!r} or line break inside a field"


def _count_fields(row: Row) -> int:
    return max(index for index, cell in row.cells.items() if cell) + 1


def _list_title_lines(lines: Sequence[str]) -> list[int]:
    return [number for number, line in enumerate(lines, 1) if re.search(r"\w", line)]


def _read_with_header(path: Path, lines: Sequence[str], columns: Mapping[str, str]) -> Manifest | None:
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in "\t,;|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if len(names) < 2 or not is_header(names, columns) or any(map(has_audio_suffix, names)):
                continue
            while not names[-1]:
                names.pop()
            roles, rows = assign_roles(names, columns, f"{path}:{index + 1}"), []
            for row in _parse_rows(path, lines, delimiter, index + 1):
                if _count_fields(row) > len(names) or len(row.cells) <= max(roles["text"], roles.get("audio", 0)):
                    raise UserError(
                        f"{path}:{row.line_number}: {len(row.cells)} fields under a header of {len(names)}: "
                        + _describe_quoting(delimiter)
                    )
                # Concatenated files repeat the header.
                if not all(fold_name(row.cells.get(i, "")) == fold_name(name) for i, name in enumerate(names)):
                    rows.append(row)
            return Manifest(path, names, roles, rows, _list_title_lines(lines[:index]))
    return None


def _has_normalized_text(rows: Sequence[Row], delimiter: str) -> bool:
    """Whether column 3 is column 2 with numbers spelt out, as in LJSpeech, and not a speaker or a label."""

    def compute_similarity(text: str, normalized: str) -> float:
        if re.search(r"\d", text) and not re.search(r"\d", normalized):
            letters = re.sub(r"[\W\d]", "", text.lower())
            matched_count = LCSseq.similarity(letters, normalized.lower())
            return 100 * matched_count / len(letters) if letters else 0
        return fuzz.ratio(text.lower(), normalized.lower())

    pairs = [(row.cells[1], row.cells[2]) for row in rows if row.cells.get(2)]
    is_complete = delimiter == "|" or len(pairs) == len(rows)  # Otherwise it may be a text's unquoted delimiter.
    return is_complete and median(compute_similarity(*pair) for pair in pairs) >= _MIN_NORMALIZED_TEXT_SIMILARITY


def _choose_text_column(path: Path, rows: Sequence[Row], delimiter: str) -> str:
    """The number of the text column in `audio, text`, or in LJSpeech's `id|text|normalized text`."""
    widest = max(rows, key=_count_fields)
    field_count = _count_fields(widest)
    if field_count == 3 and _has_normalized_text(rows, delimiter):
        for row in rows:
            row.cells[2] = row.cells.get(2) or row.cells[1]
        return "3"
    if field_count > 2 or all(re.fullmatch(r"\d+\.\d+", row.cells[1]) for row in rows):
        raise UserError(
            f"{path}:{widest.line_number}: no header names the audio and the text among the fields "
            f"{' | '.join(widest.cells.values())[:200]}\nName them like 'path' and 'text', or give the columns' names "
            "or numbers with --audio-column, --text-column and --speaker-column"
        )
    return "2"


def _read_without_header(path: Path, lines: Sequence[str], options: CorpusOptions) -> Manifest | None:
    """Columns are known by their numbers. Leading lines of one field that names no audio are a title."""

    def is_title(line: str) -> bool:
        first, *others = (field.strip().strip('"') for field in re.split(r"[|\t;,]", line))
        names_audio = any(map(has_audio_suffix, first.split())) or find_file(first, options.get_audio_root(path))
        return not (any(others) or names_audio)

    first_index = len(list(takewhile(is_title, lines[:_MAX_TITLE_LINES])))
    filled_lines = [line for line in lines[first_index:] if re.search(r"\w", line)]
    delimiter = next((mark for mark in "|\t;," if all(mark in line for line in filled_lines)), None)
    if not (filled_lines and delimiter and all(name.isdigit() for name in options.columns.values() if name)):
        return None
    rows = list(_parse_rows(path, lines, delimiter, first_index))
    field_counts = {len(row.cells) for row in rows}
    if min(field_counts) < 2 or (len(field_counts) > 1 and "text" in options.columns):
        raise UserError(
            f"{path}: rows have {min(field_counts)} to {max(field_counts)} fields: {_describe_quoting(delimiter)}"
        )
    text_column = options.columns.get("text") or _choose_text_column(path, rows, delimiter)
    names = [f"column {index + 1}" for index in range(max(2, *map(_count_fields, rows)))]
    roles = assign_roles(names, {"audio": "1", **options.columns, "text": text_column}, str(path))
    return Manifest(path, names, roles, rows, _list_title_lines(lines[:first_index]), has_header=False)


def _format_json_value(value: Any) -> str:
    if isinstance(value, dict) and "path" in value:  # The audio feature of Hugging Face datasets.
        value = value["path"]
    return "" if value is None else json.dumps(value) if isinstance(value, list | dict) else str(value).strip()


def _read_json_lines(path: Path, lines: Sequence[str], columns: Mapping[str, str]) -> Manifest:
    indices, names, rows = dict[str, int](), list[str](), []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            pairs = json.loads(line).items()
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}:{number}: expected one JSON object a line") from error
        cells: dict[int, str] = {}
        for name, value in pairs:
            if (index := indices.setdefault(fold_name(name), len(names))) in cells:
                index = indices.setdefault(f" {name}", len(names))  # Two keys of one object that fold alike.
            if index == len(names):
                names.append(name)
            cells[index] = _format_json_value(value)
        rows.append(Row(number, cells))
    return Manifest(path, names, assign_roles(names, columns, str(path)), rows)


def read_manifest(path: Path, options: CorpusOptions) -> Manifest:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = list(read_lines(path, options.encoding))
    first_line = next(filter(None, map(str.strip, lines)), "")
    if not first_line:
        raise UserError(f"{path} holds no utterances")
    if first_line.startswith("{") or path.suffix.lower() in (".json", ".jsonl"):
        return _read_json_lines(path, lines, options.columns)
    if manifest := _read_with_header(path, lines, options.columns) or _read_without_header(path, lines, options):
        return manifest
    requested = f" (requested: {', '.join(options.columns.values())})" if options.columns else ""
    raise UserError(
        f"{path}: no audio and text columns were found{requested}. Separate them by commas, semicolons, tabs or pipes, "
        "under a header such as 'path,text', or give --audio-column and --text-column"
    )
