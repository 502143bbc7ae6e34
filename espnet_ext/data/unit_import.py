"""Imports fairseq's and ESPnet's label files into a data directory, as `units.<name>`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.files import write_lines
from espnet_ext.common.progress import note
from espnet_ext.data.export import CJK_CODE_POINTS, unit_line
from espnet_ext.data.sequences import Ints
from espnet_ext.data.table import Problem, canonical, raise_problems, read_lines, read_table, write_table
from espnet_ext.data.units import UNITS_PREFIX, parse_units

# The path must end in a suffix, so that the "16" of "16,000" is never taken for a part of it.
_MANIFEST_ROW = re.compile(r'"?(.+\.[A-Za-z]\w*)"?[\t ,;]+"?(\d+)"?[\t ,;]*')


@dataclass
class Labels:
    units: dict[str, Ints] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


def _iter_lines(paths: Sequence[Path]) -> Iterator[tuple[str, int, str]]:
    """The file name, line number and text of each non-empty line."""
    for path in paths:
        for line_number, line in enumerate(read_lines(path), 1):
            if line.strip():
                yield str(path), line_number, line.strip()


def _read_manifest(path: Path, sample_rate: int) -> dict[str, float]:
    """Seconds by id, in file order. An id is the audio file's stem or, if stems repeat, its whole relative path."""
    audio_paths, sample_counts = [], []
    for index, (_, line_number, line) in enumerate(_iter_lines([path])):
        match = _MANIFEST_ROW.fullmatch(line)
        if index == 0 and not match:
            continue  # The root directory.
        if not match:
            raise UserError(f"{path}:{line_number}: expected an audio path, a tab and its number of samples")
        audio_paths.append(PurePosixPath(match[1].replace("\\", "/")).with_suffix(""))
        sample_counts.append(int(match[2]))
    names = [audio_path.name for audio_path in audio_paths]
    if len(set(names)) < len(names):
        names = [str(audio_path).strip("/").replace("/", "-") for audio_path in audio_paths]
    ids = ["_".join(canonical(name).split()) for name in names]
    if len(set(ids)) < len(ids):
        raise UserError(f"{path} lists an audio file twice")
    return {key: count / sample_rate for key, count in zip(ids, sample_counts, strict=True)}


def read_fairseq_labels(paths: Sequence[Path], manifest: Path, sample_rate: int) -> Labels:
    """Line i of the concatenated `.km` files has the units of row i of `manifest`."""
    labels, problems = Labels(seconds=_read_manifest(manifest, sample_rate)), []
    if (line_count := sum(1 for _ in _iter_lines(paths))) != len(labels.seconds):
        raise UserError(
            f"{manifest} lists {len(labels.seconds)} audio files, but there are {line_count} lines of units in "
            f"{some_of(list(map(str, paths)))}: give every shard"
        )
    for key, (file_name, line_number, line) in zip(labels.seconds, _iter_lines(paths), strict=True):
        try:
            labels.units[key] = parse_units(line)
        except UserError as error:
            problems.append(Problem(file_name, line_number, f"'{key}' {error}"))
    raise_problems(problems)
    return labels


def read_espnet_labels(paths: Sequence[Path]) -> Labels:
    """Lines have an id and either integers, as in `pseudo_labels_km*.txt`, or CJK characters, as in `text.ts.*`."""
    labels, problems = Labels(), []
    for file_name, line_number, line in _iter_lines(paths):
        key, text, *_ = *canonical(line).split(None, 1), ""
        try:
            if key in labels.units:
                raise UserError("is listed twice. If the lines have no ids, give fairseq's .tsv with --manifest")
            if text and not text.isascii() and all(ord(c) in CJK_CODE_POINTS for c in "".join(text.split())):
                text = " ".join(str(ord(c) - CJK_CODE_POINTS.start) for c in "".join(text.split()))
            labels.units[key] = parse_units(text)
        except UserError as error:
            problems.append(Problem(file_name, line_number, f"'{key}' {error}"))
    raise_problems(problems)
    return labels


def _find_manifest(paths: Sequence[Path]) -> Path | None:
    """The `.tsv` beside `train.km` or its shards, `train_<rank>_<count>.km`."""
    if paths[0].suffix.lower() != ".km":
        return None
    stems = (paths[0].stem, re.sub(r"_\d+_\d+$", "", paths[0].stem))
    for manifest in (paths[0].with_name(f"{stem}.tsv") for stem in stems):
        if manifest.is_file():
            return manifest
    raise UserError(f"{paths[0]} has no utterance ids, and {stems[1]}.tsv is not beside it: give it with --manifest")


def _sort_shards(paths: Sequence[Path]) -> list[Path]:
    """A shell sorts `train_10_16.km` before `train_2_16.km`, which would pair units with the wrong utterances."""
    ranks = [re.search(r"_(\d+)_\d+$", path.stem) for path in paths]
    if not all(ranks):
        return list(paths)
    return [path for _, path in sorted((int(rank[1]), path) for rank, path in zip(ranks, paths, strict=True) if rank)]


def _check_ids(directory: Path, units: Mapping[str, Ints]) -> None:
    """Refuses labels whose ids differ from those that `directory` already lists."""
    listings = (directory / name for name in ("text", "utt2dur", "segments", "wav.scp"))
    if (listing := next(filter(Path.is_file, listings), None)) is None:
        return
    expected_ids = read_table(listing).keys()
    if missing := sorted(expected_ids - units.keys()):
        raise UserError(f"{listing} lists {some_of(missing)}, but the labels don't: they have {some_of(list(units))}")
    if extra := sorted(units.keys() - expected_ids):
        raise UserError(f"the labels have {some_of(extra)}, which {listing} does not list")


def import_units(
    name: str,
    paths: Sequence[Path],
    directory: Path,
    manifest: Path | None,
    sample_rate: int,
    frame_rate: float | None,
) -> None:
    """Writes `units.<name>`, and `utt2dur` if `directory` has no durations or audio. Overwrites no other content."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise UserError(f"'{name}' can't name a tokenizer: use letters, digits, '_' and '-'")
    if sample_rate <= 0 or not (frame_rate is None or 0 < frame_rate < np.inf):
        raise UserError("--sample-rate and --frame-rate must be above 0")
    manifest = manifest or _find_manifest(paths)
    labels = read_fairseq_labels(_sort_shards(paths), manifest, sample_rate) if manifest else read_espnet_labels(paths)
    if not labels.units:
        raise UserError(f"there are no units in {some_of(list(map(str, paths)))}")
    _check_ids(directory, labels.units)
    needs_durations = not any((directory / file_name).is_file() for file_name in ("utt2dur", "wav.scp"))
    if frame_rate:
        labels.seconds = {key: round(len(units) / frame_rate, 4) for key, units in labels.units.items()}
    if needs_durations and not labels.seconds:
        raise UserError(f"{directory} has neither utt2dur nor wav.scp: give --frame-rate, such as 50 for HuBERT")
    output_path = directory / f"{UNITS_PREFIX}{name}"
    if output_path.exists():
        raise UserError(f"{output_path} already exists: delete it first, or choose another NAME")
    if needs_durations:
        write_table(directory / "utt2dur", labels.seconds)
    write_lines(output_path, (unit_line(key, labels.units[key], "text") for key in sorted(labels.units)))
    highest_id = max(int(units.max()) for units in labels.units.values())
    note(f"{output_path}: {len(labels.units)} utterances, unit ids up to {highest_id}")
