"""Stage 2: read every utterance once, report all problems together, and keep clean copies of the tables."""

import json
import random
import uuid
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of, file_digest, read_json, write_lines
from espnet_ext.common.progress import note
from espnet_ext.data.audio import SAMPLE_RATE
from espnet_ext.data.directory import LABEL_FILES, AudioIndex, DurationIndex, Utterance
from espnet_ext.data.overlap import Span, list_spans
from espnet_ext.data.sequences import MAX_UNITS, Sequences, write_sequences
from espnet_ext.data.sources import files_behind, get_file_state, is_command, is_program
from espnet_ext.data.table import Problem, raise_problems, read_lines, read_table, tidy, write_table
from espnet_ext.data.units import UNITS_PREFIX, UnitTable
from espnet_ext.data.validation import (
    NO_AUDIO,
    Measurement,
    audio_problems,
    find_id_mismatches,
    find_overlap_problems,
    leak_problems,
    measure_utterances,
    table_problems,
)
from espnet_ext.recipe.artifact import Artifact, Input
from espnet_ext.recipe.methods import TokenizerPlan
from espnet_ext.recipe.run import Run
from espnet_ext.tokenizers.precomputed import PRECOMPUTED, PrecomputedOptions

_UTTERANCES_A_PART = 2000
_UNTRACKED_KEY = "possibly, the audio of commands that name no file"


def _table_digests(run: Run, name: str, files: Sequence[str]) -> dict[str, str]:
    folder = run.directory(name).path
    return {file: file_digest(folder / file) for file in files if (folder / file).is_file()}


def _list_used_tokenizers(run: Run) -> dict[str, TokenizerPlan]:
    experiment = run.experiment
    streams = (experiment.streams[name] for system in run.systems for name in experiment.systems[system].streams)
    return {name: experiment.tokenizers[name] for stream in streams for name in stream.tokenizers}


def _get_precomputed_sizes(run: Run) -> dict[str, int | None]:
    """The configured `n_units` of each precomputed tokenizer that the run uses."""
    return {
        name: PrecomputedOptions.parse(plan.conf, f"tokenizers.{name}.tokenizer_conf").n_units
        for name, plan in _list_used_tokenizers(run).items()
        if plan.kind == PRECOMPUTED
    }


def _get_index(run: Run, name: str) -> AudioIndex | DurationIndex:
    """What lists a set's utterances. `utt2dur` does where there is no audio, or the config never reads it."""
    data = run.directory(name)
    if run.config.probe.encoders or any(plan.kind != PRECOMPUTED for plan in _list_used_tokenizers(run).values()):
        return data.audio
    config_reads_audio = any(plan.kind != PRECOMPUTED for plan in run.experiment.tokenizers.values())
    if data.has_audio and (config_reads_audio or not (data.path / "utt2dur").is_file()):
        return data.audio
    return data.durations


@dataclass(frozen=True)
class MeasuredAudio(Artifact):
    """Each utterance's length and the digest of its samples. Touching or moving a file costs only this."""

    name: str
    stage = 2
    version = 2

    @property
    def directory(self) -> Path:
        return self.run.dump / "audio" / self.name

    def options(self) -> dict[str, Any]:
        return dict(self.run.source(f"audio/{self.name}", self._look_at_files))

    def _look_at_files(self) -> dict[str, Any]:
        index = _get_index(self.run, self.name)
        if isinstance(index, DurationIndex):
            return _table_digests(self.run, self.name, ["utt2dur"]) | {"utterances": len(index.seconds)}
        states: list[str] = []
        has_untracked_source = False
        for source in dict.fromkeys(str(utterance.source) for utterance in index.utterances):
            files = {path: state for path in files_behind(source) if (state := get_file_state(path))}
            states += files.values()
            has_untracked_source |= is_command(source) and all(map(is_program, files))
        untracked = {_UNTRACKED_KEY: self._get_read_id()} if has_untracked_source else {}
        tables = _table_digests(self.run, self.name, ("wav.scp", "segments"))
        return tables | untracked | {"audio files": digest_of(states), "utterances": len(index.utterances)}

    def _get_read_id(self) -> str:
        """Nothing shows that a command which names no file has new audio, so each run of stage 2 reads it again."""
        stored_options = read_json(self.manifest)["options"] if self.manifest.is_file() else {}
        if self.run.options.stage > self.stage and _UNTRACKED_KEY in stored_options:
            return str(stored_options[_UNTRACKED_KEY])
        return digest_of(uuid.uuid4().hex)

    def parts(self) -> int:
        if "utt2dur" in self.options():
            return 1
        return max(1, -(-int(self.options()["utterances"]) // _UTTERANCES_A_PART))

    @classmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        (self,) = together
        index, first = _get_index(self.run, self.name), part * _UTTERANCES_A_PART
        if isinstance(index, DurationIndex):
            lengths = {key: round(seconds * SAMPLE_RATE) for key, seconds in index.seconds.items()}
            rows = ([key, Measurement(length, f"{NO_AUDIO}{length}"), None] for key, length in lengths.items())
            write_lines(self.part_file(part), map(json.dumps, rows))
            return
        utterances = index.utterances_by_recording[first : first + _UTTERANCES_A_PART]
        measured = zip(measure_utterances(utterances), list_spans(utterances), strict=True)
        write_lines(self.part_file(part), (json.dumps([key, result, span[1:]]) for (key, result), span in measured))

    def merge(self, parts: Sequence[Path]) -> None:
        write_lines(self.workspace / "measured.jsonl", (line.rstrip() for part in parts for line in read_lines(part)))

    def measurements(self) -> Iterator[tuple[str, Measurement]]:
        for key, measurement, _ in map(json.loads, read_lines(self.directory / "measured.jsonl")):
            yield key, Measurement(*measurement)

    def iter_spans(self) -> Iterator[Span]:
        rows = map(json.loads, read_lines(self.directory / "measured.jsonl"))
        return (Span(key, *span) for key, _, span in rows if span)


@dataclass(frozen=True)
class CheckedSet(Artifact):
    """Later stages depend on its files one by one, so that a corrected transcript re-tokenizes nothing."""

    name: str
    stage = 2

    @property
    def directory(self) -> Path:
        return self.run.dump / "sets" / self.name

    @property
    def group(self) -> Hashable:
        return None

    def options(self) -> dict[str, Any]:
        sizes = _get_precomputed_sizes(self.run)
        files = [*LABEL_FILES, *(UNITS_PREFIX + name for name in sizes)]
        digests = self.run.source(f"tables/{self.name}", lambda: _table_digests(self.run, self.name, files))
        options = dict(digests) | {f"n_units of {name}": size for name, size in sizes.items()}
        if sizes and self.name in self.run.held_out_sets:  # Its units are checked against the training set's.
            training = CheckedSet(self.run.trainer, self.run.trainer.options.train_set).options()
            options |= {f"training {UNITS_PREFIX}{name}": training.get(UNITS_PREFIX + name) for name in sizes}
        return options

    def inputs(self) -> dict[str, Input]:
        training = MeasuredAudio(self.run.trainer, self.run.trainer.options.train_set)
        return {"audio": Input(MeasuredAudio(self.run, self.name)), "training audio": Input(training)}

    def also_needs(self) -> list[Artifact]:
        """All sets are checked in one go, so that their problems are reported together."""
        return [MeasuredAudio(self.run, name) for name in self.run.sets]

    @classmethod
    def build(cls, together: Sequence[Self], part: int) -> None:
        source = together[0].inputs()["training audio"].artifact
        assert isinstance(source, MeasuredAudio)
        training = {found.digest: key for key, found in source.measurements()}
        unit_problems = [
            problem
            for name, n_units in _get_precomputed_sizes(together[0].run).items()
            for problem in cls._check_units(together, name, n_units)
        ]
        raise_problems(chain(unit_problems, *(checked._check(source, training) for checked in together)))

    @classmethod
    def _check_units(cls, together: Sequence[Self], name: str, n_units: int | None) -> Iterator[Problem]:
        """Checks and stores each set's `units.<name>`. Without `n_units`, the training set determines the range."""
        run, file_name = together[0].run, UNITS_PREFIX + name
        train_set = run.trainer.options.train_set
        paths = {checked: run.directory(checked.name).path / file_name for checked in together}
        training_path = run.trainer.directory(train_set).path / file_name
        if missing := {path for path in (training_path, *paths.values()) if not path.is_file()}:
            message = f"no such file, which the precomputed tokenizer '{name}' reads (see espnet-ext import-units)"
            yield from (Problem(str(path), 0, message) for path in missing)
            return
        training = UnitTable.read(training_path, n_units or MAX_UNITS)
        range_hint = "" if n_units else f" of the training set: set tokenizers.{name}.tokenizer_conf.n_units"
        n_units, training_digests = n_units or training.count_units(), training.compute_digests()
        for checked, path in paths.items():
            is_held_out = checked.name in run.held_out_sets
            table = UnitTable.read(path, n_units, range_hint) if is_held_out else training
            yield from table.index.problems
            yield from find_id_mismatches(_get_index(run, checked.name).ids, table.index)
            if is_held_out:
                yield from table.find_leaks(training_digests)
            rows = ((key, table.rows[key]) for key in sorted(table.rows))
            write_sequences(checked.workspace / file_name, rows, n_units)
            write_table(checked.workspace / file_name / "digests", table.compute_digests())

    def get_units_directory(self, tokenizer: str) -> Path:
        return self.directory / f"{UNITS_PREFIX}{tokenizer}"

    def get_units_input(self, tokenizer: str) -> Input:
        return Input(self, f"{UNITS_PREFIX}{tokenizer}/digests")

    def count_units(self, tokenizer: str) -> int:
        return len(Sequences(self.get_units_directory(tokenizer)).counts)

    def _check(self, training_audio: MeasuredAudio, training: dict[str, str]) -> list[Problem]:
        data, audio = self.run.directory(self.name), MeasuredAudio(self.run, self.name)
        measured = dict(audio.measurements())
        index = _get_index(self.run, self.name)
        problems = list(audio_problems(index, measured.items())) if isinstance(index, AudioIndex) else []
        if problems:  # The cause may be outside the files, such as a program that a pipe needs.
            audio.manifest.unlink()
        problems += table_problems(data, index)
        digests = {key: found.digest for key, found in measured.items()}
        if self.name in self.run.held_out_sets and isinstance(index, AudioIndex):
            problems += (leaks := list(leak_problems(index, digests, training)))
            leak_lines = {problem.line for problem in leaks}
            spans = (span for span in audio.iter_spans() if index.ids.lines[span.id] not in leak_lines)
            problems += find_overlap_problems(index, spans, training_audio.iter_spans())
        if not problems:
            write_table(self.workspace / "audio", digests)
            write_table(self.workspace / "utt2dur", {key: m.samples / SAMPLE_RATE for key, m in measured.items()})
            for name in LABEL_FILES:
                table = data.labels(name)
                write_table(self.workspace / name, {k: tidy(v) for k, v in table.values.items()} if table else {})
            hours = sum(found.samples for found in measured.values()) / SAMPLE_RATE / 3600
            note(f"{self.name}: {len(measured)} utterances, {hours:.2f} h")
        return problems

    def table(self, name: str) -> dict[str, str]:
        return read_table(self.directory / name)

    def seconds(self) -> dict[str, float]:
        return {key: float(value) for key, value in self.table("utt2dur").items()}

    def parts_of(self, size: int) -> int:
        return -(-int(MeasuredAudio(self.run, self.name).options()["utterances"]) // size)

    def utterances(self) -> list[Utterance]:
        """Those that were checked, and no others."""
        data, name = self.run.directory(self.name), self.name
        if isinstance(_get_index(self.run, name), DurationIndex):
            return []
        if (
            not _table_digests(self.run, name, ("wav.scp", "segments")).items()
            <= self.run.sources[f"audio/{name}"].items()
        ):
            raise UserError(f"{data.path} changed during the run: start it again")
        return data.audio.utterances

    def shuffled(self) -> list[Utterance]:
        utterances = self.utterances()
        return random.Random(self.run.config.seed).sample(utterances, len(utterances))
