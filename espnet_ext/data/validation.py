"""Everything that can be wrong with data directories, found in one pass."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby, islice
from typing import NamedTuple

from espnet_ext.common.errors import UserError
from espnet_ext.common.parallel import ordered_map
from espnet_ext.common.progress import progress
from espnet_ext.data.audio import AudioError, SegmentOutOfRangeError
from espnet_ext.data.directory import LABEL_FILES, AudioIndex, DataDirectory, DurationIndex, Utterance
from espnet_ext.data.overlap import Span, find_overlaps
from espnet_ext.data.table import Problem, Table, raise_problems
from espnet_ext.data.units import UNITS_FILE_NAME, UnitTable

SILENCE = "silence-"  # How the digest of digital silence begins. It is nobody's recording.

NO_AUDIO = "duration-"  # The digest prefix of an utterance whose audio is not read.

_SEGMENTS_PER_TASK = 200


class Measurement(NamedTuple):
    """An utterance's length and the digest of its samples, or why it has none."""

    samples: int
    digest: str
    error: str = ""
    past_the_end: bool = False


def measure(utterance: Utterance) -> Measurement:
    try:
        wave = utterance.load()
    except AudioError as error:
        return Measurement(0, "", str(error), isinstance(error, SegmentOutOfRangeError))
    return Measurement(len(wave), hashlib.sha256(wave.data).hexdigest()[:20] if wave.any() else f"{SILENCE}{len(wave)}")


def measure_utterances(utterances: Iterable[Utterance]) -> Iterator[tuple[str, Measurement]]:
    """Measures on all cores. Adjacent segments of a recording share a task, so threads decode different recordings."""

    def iter_tasks() -> Iterator[list[Utterance]]:
        for _, segments in groupby(utterances, lambda utterance: utterance.source):
            while task := list(islice(segments, _SEGMENTS_PER_TASK)):
                yield task

    return chain.from_iterable(ordered_map(lambda task: [(u.id, measure(u)) for u in task], iter_tasks()))


def audio_problems(index: AudioIndex, measured: Iterable[tuple[str, Measurement]]) -> Iterator[Problem]:
    for key, measurement in measured:
        if measurement.past_the_end:
            yield index.ids.problem(key, measurement.error)
        elif measurement.error:
            yield index.recordings.problem(index.recording_of(key), measurement.error)


def find_id_mismatches(ids: Table, table: Table) -> Iterator[Problem]:
    for key in table.values.keys() - ids.values.keys():
        yield table.problem(key, f"'{key}' is missing from {ids.path.name}")
    for key in ids.values.keys() - table.values.keys():
        yield ids.problem(key, f"'{key}' is missing from {table.path.name}")


def table_problems(directory: DataDirectory, index: AudioIndex | DurationIndex | None = None) -> Iterator[Problem]:
    """Checks the label files against the utterances that `index` lists, by default those of `wav.scp`."""
    index = index or directory.audio
    yield from index.problems
    for name in LABEL_FILES:
        try:
            table = directory.labels(name)
        except UserError as error:
            yield Problem(str(directory.path), 0, str(error).removeprefix(f"{directory.path}/"))
            continue
        if table is None:
            if name == "text":
                yield Problem(str(directory.path / name), 0, "no such file")
            continue
        yield from table.problems
        yield from find_id_mismatches(index.ids, table)
        if name != "text":
            for key, value in table.values.items():
                if len(value.split()) != 1:
                    yield table.problem(key, f"expected '{key}' and one name")


def validate_directory(directory: DataDirectory) -> int:
    """Raises all problems of a directory's tables, audio and `units.<name>` files. Returns its utterance count."""
    unit_paths = [path for path in sorted(directory.path.iterdir()) if UNITS_FILE_NAME.fullmatch(path.name)]
    index = directory.durations if unit_paths and not directory.has_audio else directory.audio
    problems = list(table_problems(directory, index))
    for path in unit_paths:
        table = UnitTable.read(path).index
        problems += [*table.problems, *find_id_mismatches(index.ids, table)]
    if isinstance(index, AudioIndex):
        measured = measure_utterances(index.utterances_by_recording)
        problems += audio_problems(index, progress(measured, "reading audio", len(index.utterances)))
    raise_problems(problems)
    return len(index.ids.values)


def find_overlap_problems(held_out: AudioIndex, spans: Iterable[Span], training: Iterable[Span]) -> Iterator[Problem]:
    for span, other in find_overlaps(spans, training):
        times = "the whole recording" if other.end is None and not other.start else f"from {other.start:g} s"
        message = f"'{span.id}' overlaps the training utterance '{other.id}' ({times}) in the same recording"
        yield held_out.ids.problem(span.id, message)


def leak_problems(held_out: AudioIndex, digests: Mapping[str, str], training: Mapping[str, str]) -> Iterator[Problem]:
    """Held-out utterances whose samples are those of a training utterance. `training` maps digests to ids."""
    for key, digest in digests.items():
        if digest in training and digest and not digest.startswith((SILENCE, NO_AUDIO)):
            yield held_out.ids.problem(
                key, f"'{key}' is the same recording as the training utterance '{training[digest]}'"
            )
