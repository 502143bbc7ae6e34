"""The utterances of a manifest."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of
from espnet_ext.data.corpus.columns import is_in_milliseconds, split_name
from espnet_ext.data.corpus.files import TRANSCRIPT_SUFFIXES, find_file, has_audio_suffix
from espnet_ext.data.corpus.items import (
    CorpusOptions,
    ImportReport,
    Item,
    find_subset,
    make_identifier,
    make_utterance,
    parse_split,
)
from espnet_ext.data.corpus.rows import Manifest, Row, read_manifest
from espnet_ext.data.directory import Entry
from espnet_ext.data.table import Problem, raise_problems, read_lines
from espnet_ext.data.validation import measure

_NUMBER = re.compile(r"(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_TIME = re.compile(r"-?[\d.,:]+([eE][-+]?\d+)?\s*m?s?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_FILE_NAME = re.compile(r".*\.(txt|lab|json|textgrid|trn|srt|vtt|xml)", re.IGNORECASE)
_TIME_WORDS = {"start", "begin", "onset", "offset", "from", "end", "stop", "finish", "to", "until", "tmin", "tmax"}
_CHANNELS = {**dict.fromkeys(("a", "l", "left"), "0"), **dict.fromkeys(("b", "r", "right"), "1")}
_MAX_SUBSETS = 20
_DURATION_TOLERANCE_SECONDS = 0.5


def _check_time_columns(manifest: Manifest, columns: Mapping[str, str]) -> None:
    """Refuses a column that may hold the start or the end which no other column gives."""
    has_start, has_end = "start" in manifest.roles, bool(manifest.roles.keys() & {"end", "duration"})
    missing = [role for role, is_given in (("start", has_start), ("end", has_end)) if not is_given]
    if not missing or columns.get(missing[0]) == "":
        return
    for index in manifest.list_unused_columns():
        name, values = manifest.names[index], manifest.list_values(index)
        is_candidate = has_start or has_end or _TIME_WORDS.intersection(split_name(name))
        if is_candidate and values and all(map(_TIME.fullmatch, values)):
            raise UserError(
                f"{manifest.path}: the column '{name}' may hold the times of segments. Name their columns with "
                "--start-column and --end-column or --duration-column, or give "
                f"--{missing[0]}-column '' if there is none"
            )


def _find_split_column(manifest: Manifest) -> int | None:
    """A column of any name whose values are the names of a training set and of other sets."""
    for index in manifest.list_unused_columns():
        if len(subsets := set(manifest.list_values(index))) <= _MAX_SUBSETS:
            splits = set(map(parse_split, subsets))
            if "" not in splits and splits > {"train"}:
                return index
    return None


class _RowParser:
    def __init__(self, manifest: Manifest, options: CorpusOptions) -> None:
        self.manifest, self.options = manifest, options
        self.root = options.get_audio_root(manifest.path)
        texts = manifest.list_values(manifest.roles["text"])
        file_count = sum(bool(_FILE_NAME.fullmatch(text)) or has_audio_suffix(text) for text in texts)
        self.has_transcript_files = 2 * file_count > len(texts)

    def get_cell(self, row: Row, role: str) -> str:
        return row.cells.get(self.manifest.roles.get(role, -1), "")

    def parse_row(self, row: Row) -> Item:
        self._check_joined_lines(row)
        name = self.get_cell(row, "audio") or self.get_cell(row, "id")
        if not (file := find_file(name, self.root)):
            may_be_header = not self.manifest.has_header and row is self.manifest.rows[0]
            hint = ". If this is a header, give --audio-column and --text-column" if may_be_header else ""
            raise UserError(f"the audio '{name}' is not under {self.root}: correct it, or give --audio-root{hint}")
        key, segment = make_identifier(self.get_cell(row, "id") or file.stem), ""
        times, channel = self._parse_times(row), self._parse_channel(row)
        if times or channel:
            start, end = times or (0.0, -1)
            recording = f"{make_identifier(file.stem)}-{digest_of(os.path.relpath(file, self.root))[:6]}"
            segment = f"{recording} {start} {round(end, 6)} {channel}".rstrip()
            if times and not self.get_cell(row, "id"):
                key = f"{key}-{round(1000 * start):08d}"
        subset = self.get_cell(row, "split")
        if "split" in self.manifest.roles and not parse_split(subset):
            raise UserError(f"the split '{subset}' must be train, dev or test: correct it, or give --resplit")
        speaker = make_identifier(self.get_cell(row, "speaker"))
        entry = Entry(key, str(file), self._read_text(row), speaker, segment=segment)
        return Item(entry, subset, f"{self.manifest.path}:{row.line_number}")

    def _check_joined_lines(self, row: Row) -> None:
        names = [[field.strip().strip('"') for field in fields] for fields in row.raw_lines]
        if sum(any(has_audio_suffix(name) or find_file(name, self.root) for name in line) for line in names) > 1:
            raise UserError(
                f"the quote that opens here closes on line {row.line_number + len(names) - 1}, so one field holds "
                'other rows: remove the quotes, or quote each text and write a quote inside it as ""'
            )

    def _read_text(self, row: Row) -> str:
        text = row.cells.get(self.manifest.roles["text"])
        if text is None or text.startswith(('["', '[{"', '{"')):
            name = self.manifest.names[self.manifest.roles["text"]]
            raise UserError(f"'{name}' is missing or is not a string: correct it, or give --text-column")
        if not ((text and self.has_transcript_files) or text.lower().endswith(TRANSCRIPT_SUFFIXES)):
            return text
        file = find_file(text, self.root, ()) or find_file(text, self.manifest.path.parent, ())
        if not (file or self.has_transcript_files):  # Such as "open readme.txt".
            return text
        if not file or file.suffix.lower() not in TRANSCRIPT_SUFFIXES:
            raise UserError(
                f"the text column holds file names, and '{text}' is no .txt or .lab file under {self.root}: correct "
                "it, or give --text-column"
            )
        return " ".join(read_lines(file, self.options.encoding))

    def _parse_seconds(self, row: Row, role: str) -> float | None:
        if not (cell := self.get_cell(row, role)) or (role == "end" and cell in ("-1", "-1.0")):
            return None
        if not _NUMBER.fullmatch(cell) or _THOUSANDS.fullmatch(cell) or (value := float(cell.replace(",", "."))) > 1e12:
            raise UserError(f"the {role} '{cell}' must be seconds, written like 1.25")
        return value / 1000 if is_in_milliseconds(self.manifest.names[self.manifest.roles[role]]) else value

    def _parse_times(self, row: Row) -> tuple[float, float] | None:
        """The start and the end, which is -1 at the end of the recording. None for a whole recording."""
        start, end = self._parse_seconds(row, "start"), self._parse_seconds(row, "end")
        if start is None and end is None:
            return None
        start, duration = start or 0.0, self._parse_seconds(row, "duration")
        if end is None and duration is not None:
            end = start + duration
        if end is None:
            return start, -1
        if end <= start:
            raise UserError(f"the segment from {start:g} to {end:g} s must end after it starts")
        if duration is not None and end - start > duration + _DURATION_TOLERANCE_SECONDS:
            raise UserError(
                f"the segment from {start:g} to {end:g} is longer than its duration of {duration:g} s: write the times "
                "in seconds, or give --duration-column ''"
            )
        return start, end

    def _parse_channel(self, row: Row) -> str:
        """The channel's index from 0, or "" for all channels."""
        cell = self.get_cell(row, "channel")
        if not cell or re.fullmatch(r"\[0, ?1\]", cell):  # Lhotse lists a segment's channels.
            return ""
        if match := re.fullmatch(r"\[?([0-9]{1,3})(\.0)?\]?", _CHANNELS.get(cell.lower(), cell)):
            return str(int(match[1]))
        raise UserError(
            f"the channel '{cell}' must be a number from 0, A or B, or left or right: correct it, or give "
            "--channel-column ''"
        )


def _check_open_ends(items: Sequence[Item]) -> None:
    """A segment without an end runs to the end of its recording, so no other may start after it."""
    spans = [((item.entry.audio, *item.entry.segment.split()[3:]), make_utterance(item.entry)) for item in items]
    last_starts = {key: utterance.start for key, utterance in sorted(spans, key=lambda span: span[1].start)}
    raise_problems(
        Problem(item.origin, 0, "it has no end, but a later segment follows: add the end, or give --end-column")
        for item, (key, utterance) in zip(items, spans, strict=True)
        if utterance.end is None and utterance.start < last_starts[key]
    )


def _check_time_unit(items: Sequence[Item]) -> None:
    """Times in another unit, or of a longer recording than the file, put most segments past the end.

    A few such segments are left to the validation of the data directory.
    """
    median_item = sorted(items, key=lambda item: make_utterance(item.entry).start)[len(items) // 2]
    utterance = make_utterance(median_item.entry)
    if utterance.start and (measurement := measure(utterance)).past_the_end:
        raise UserError(
            f"{median_item.origin}: {measurement.error}. Times must be seconds, or milliseconds in a column named like "
            "start_ms. If the files are already cut, give --start-column ''"
        )


def _assign_directory_subsets(items: list[Item]) -> list[Item]:
    """The splits that audio paths such as train/a.wav and test/b.wav show, below the directory that all share."""
    directories = {directory: Path(directory).parts for directory in {os.path.dirname(i.entry.audio) for i in items}}
    depth = len(os.path.commonprefix(list(directories.values())))
    subsets = {directory: find_subset(parts[depth:]) for directory, parts in directories.items()}
    if not set(map(parse_split, subsets.values())) > {"train"}:
        return items
    return [item._replace(subset=subsets[os.path.dirname(item.entry.audio)]) for item in items]


def read_manifest_items(path: Path, subset: str, options: CorpusOptions, report: ImportReport) -> list[Item]:
    """`subset` is the split that the file's name gives to rows that state none, or empty."""
    manifest = read_manifest(path, options)
    _check_time_columns(manifest, options.columns)
    infers_splits = not (subset or "split" in manifest.roles or "split" in options.columns)
    if options.resplit:
        manifest.roles.pop("split", None)
    elif infers_splits and (index := _find_split_column(manifest)) is not None:
        manifest.roles["split"] = index

    parser, items, problems = _RowParser(manifest, options), [], []
    line_numbers: dict[tuple[str, str], int] = {}
    for row in manifest.rows:
        try:
            item = parser.parse_row(row)
            first_line = line_numbers.setdefault((item.entry.audio, item.entry.segment), row.line_number)
            if first_line != row.line_number:
                raise UserError(
                    f"the same audio is on line {first_line}: remove one, or give --start-column or --channel-column"
                )
            items.append(item._replace(subset=item.subset or subset))
        except UserError as error:
            problems.append(Problem(str(path), row.line_number, str(error)))
    raise_problems(problems)
    if segments := [item for item in items if item.entry.segment]:
        _check_open_ends(segments)
        _check_time_unit(segments)

    roles = ", ".join(f"{role} = {manifest.names[index]}" for role, index in manifest.roles.items())
    report.add_message(f"{path}: {len(items)} rows; {roles}")
    if parser.has_transcript_files:
        report.add_message(f"{path.name}: transcripts are read from the files that the text column names")
    unused_names = (manifest.names[index] or f"column {index + 1}" for index in manifest.list_unused_columns())
    report.add_names(f"{path.name}: columns not used", unused_names)
    report.add_names(f"{path.name}: lines above the table, not used", manifest.title_lines)
    return _assign_directory_subsets(items) if infers_splits and "split" not in manifest.roles else items
