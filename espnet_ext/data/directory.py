"""Reading and writing Kaldi data directories."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.files import digest_of, file_digest, read_json, write_json
from espnet_ext.common.progress import note
from espnet_ext.data.audio import SAMPLE_RATE, Wave, read_audio, read_blocks
from espnet_ext.data.table import Problem, Table, canonical, tidy, write_table

MAX_UTTERANCE_SECONDS = 600
LABEL_FILES = ("text", "utt2spk", "utt2source")


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    source: str | Path
    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # Numbered from 0. None mixes all channels.

    def load(self) -> Wave:
        return read_audio(self.source, self.start, self.end, MAX_UTTERANCE_SECONDS, self.channel)

    def blocks(self) -> Iterator[Wave]:
        return read_blocks(self.source, self.start, self.end, self.channel)


class AudioIndex:
    """A `wav.scp` with the `segments` beside it: the utterances, sorted, and what is wrong with the two files."""

    def __init__(self, wav_scp: Path) -> None:
        if not wav_scp.is_file():
            raise UserError(f"{wav_scp}: no such file")
        self.recordings = Table.scan(wav_scp)
        segments = wav_scp.with_name("segments")
        self.segments = Table.scan(segments) if wav_scp.name == "wav.scp" and segments.is_file() else None
        self.ids = self.segments or self.recordings
        self.problems = [*self.recordings.problems, *(self.segments.problems if self.segments else [])]
        if not self.ids.values:
            self.problems.append(Problem(str(self.ids.path), 0, "it lists no utterances"))
        self.utterances: list[Utterance] = []
        for key in sorted(self.ids.values):
            try:
                self.utterances.append(self._utterance(key))
            except UserError as error:
                self.problems.append(self.ids.problem(key, str(error)))

    @cached_property
    def utterances_by_recording(self) -> list[Utterance]:
        """The order in which a recording that can't seek is decoded only once."""
        return sorted(self.utterances, key=lambda utterance: str(utterance.source))

    def recording_of(self, key: str) -> str:
        return canonical(self.segments.values[key].split()[0]) if self.segments else key

    def _utterance(self, key: str) -> Utterance:
        if self.segments is None:
            return Utterance(key, self._source(key))
        try:
            _, first, last, *channel_fields = self.segments.values[key].split()
            start, end = float(first), float(last)
            (channel,) = map(int, channel_fields or ["-1"])
        except ValueError:
            raise UserError(
                "expected 'utterance recording start end [channel]', with times like 1.25 and channels from 0"
            ) from None
        if channel < -1:
            raise UserError(f"'{key}' has the channel {channel}: channels are numbered from 0")
        if not (0 <= start < math.inf and (start < end < math.inf or end == -1)):
            raise UserError(f"'{key}' runs from {first} to {last}: it must end after it starts")
        source = self._source(self.recording_of(key))
        return Utterance(key, source, start, None if end == -1 else end, None if channel == -1 else channel)

    def _source(self, recording: str) -> str:
        if not (source := self.recordings.values.get(recording)):
            raise UserError(f"wav.scp has no audio for '{recording}'")
        quoted = len(source) > 2 and source[0] == source[-1] and source[0] in "\"'"
        return source[1:-1] if quoted else source


class DurationIndex:
    """An `utt2dur`, which lists the utterances of a directory whose audio is not read."""

    def __init__(self, utt2dur: Path) -> None:
        if not utt2dur.is_file():
            raise UserError(f"{utt2dur.parent} has neither wav.scp nor utt2dur, which precomputed units need instead")
        self.ids = Table.scan(utt2dur)
        self.problems = list(self.ids.problems)
        if not self.ids.values:
            self.problems.append(Problem(str(utt2dur), 0, "it lists no utterances"))
        self.seconds: dict[str, float] = {}
        for key, value in sorted(self.ids.values.items()):
            try:
                seconds = float(value)
            except ValueError:
                seconds = math.nan
            if 1 / SAMPLE_RATE <= seconds <= MAX_UTTERANCE_SECONDS:
                self.seconds[key] = seconds
            else:
                expected = f"seconds like 1.25, above 0 and at most {MAX_UTTERANCE_SECONDS}"
                self.problems.append(self.ids.problem(key, f"'{key}' has the duration '{value}': expected {expected}"))


class DataDirectory:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise UserError(f"{path}: no such data directory")
        self.path = path

    @cached_property
    def audio(self) -> AudioIndex:
        return AudioIndex(self.path / "wav.scp")

    @property
    def has_audio(self) -> bool:
        return (self.path / "wav.scp").is_file()

    @cached_property
    def durations(self) -> DurationIndex:
        return DurationIndex(self.path / "utt2dur")

    def labels(self, name: str) -> Table | None:
        return Table.scan(self.path / name) if (self.path / name).is_file() else None


class Entry(NamedTuple):
    """An utterance as a corpus gives it. `segment` is "recording start end [channel]", of the recording `audio`."""

    id: str
    audio: str
    text: str
    speaker: str
    source: str = ""
    segment: str = ""


def _tables(path: Path, entries: Sequence[Entry]) -> dict[str, dict[str, str]]:
    if not entries:
        raise UserError(f"there are no utterances for {path}")
    if twice := [key for key, count in Counter(entry.id for entry in entries).items() if count > 1]:
        raise UserError(f"{path} would list these ids twice: {some_of(twice)}")
    by_speaker = defaultdict(list)
    for entry in sorted(entries):
        by_speaker[entry.speaker].append(entry.id)
    return {
        "wav.scp": {entry.segment.partition(" ")[0] or entry.id: entry.audio for entry in entries},
        "segments": {entry.id: entry.segment for entry in entries if entry.segment},
        "text": {entry.id: tidy(entry.text) for entry in entries},
        "utt2spk": {entry.id: entry.speaker for entry in entries},
        "spk2utt": {speaker: " ".join(keys) for speaker, keys in by_speaker.items()},
        "utt2source": {entry.id: entry.source for entry in entries if entry.source},
    }


def write_directory(path: Path, entries: Sequence[Entry]) -> None:
    write_generated_tables(path, _tables(path, entries))


def write_generated_tables(path: Path, tables: Mapping[str, dict[str, str]]) -> None:
    """Loses no correction made by hand.

    A file stays as it is while the content generated for it does; when that changes, an edited file is backed up.
    """
    record = path / ".generated.json"
    generated = read_json(record) if record.is_file() else {}
    for name, values in tables.items():
        file, content = path / name, digest_of(values)
        last_content, last_file = generated.get(name, (digest_of({}), None))
        if content == last_content and (file.is_file() or not values):
            continue
        if file.is_file() and (digest := file_digest(file)) != last_file:
            note(f"{file} was edited; the edited copy is {file.rename(path / f'{name}.edited-{digest[:8]}')}")
        file.unlink(missing_ok=True)
        if values:
            write_table(file, values)
        generated[name] = content, file_digest(file) if values else None
    write_json(record, generated)
