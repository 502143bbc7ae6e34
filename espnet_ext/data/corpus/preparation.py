"""From a corpus to Kaldi data directories, with a summary of what was understood."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from espnet_ext.common.files import write_lines
from espnet_ext.common.parallel import ordered_map
from espnet_ext.common.progress import note
from espnet_ext.data.audio import SAMPLE_RATE
from espnet_ext.data.corpus.items import CorpusOptions, ImportReport, make_utterance
from espnet_ext.data.corpus.ordering import add_speaker_prefixes, is_sorted_by_speaker
from espnet_ext.data.corpus.reading import read_corpus
from espnet_ext.data.corpus.splitting import split_corpus
from espnet_ext.data.directory import Entry, write_directory
from espnet_ext.data.table import Table
from espnet_ext.data.validation import measure

_MAX_DECODED_UTTERANCES = 200
_MAX_PRINTED_NAMES = 20
_REPORT_FILE = "import.log"


@dataclass(frozen=True)
class ImportedCorpus:
    sets: dict[str, list[Entry]]
    seconds: dict[str, float]
    report: ImportReport

    def print_summary(self, datadir: Path) -> None:
        for line in self.report.format_lines(_MAX_PRINTED_NAMES):
            note(line)
        if self.report.count_longest_list() > _MAX_PRINTED_NAMES:
            note(f"The complete lists go to {datadir / _REPORT_FILE}")


def _estimate_seconds(entries: Sequence[Entry], report: ImportReport) -> float:
    """The total duration. Utterances without an end time count as the mean of a decoded sample of them."""
    utterances = list(map(make_utterance, entries))
    seconds = sum(utterance.end - utterance.start for utterance in utterances if utterance.end is not None)
    open_ended = [utterance for utterance in utterances if utterance.end is None]
    sample = random.Random(0).sample(open_ended, min(_MAX_DECODED_UTTERANCES, len(open_ended)))
    measurements = list(ordered_map(measure, sample))
    report.add_names("Unreadable audio in a sample", (result.error for result in measurements if result.error))
    lengths = [result.samples for result in measurements if result.samples]
    return seconds + len(open_ended) * sum(lengths) / max(1, len(lengths)) / SAMPLE_RATE


def import_corpus(source: Path, options: CorpusOptions) -> ImportedCorpus:
    report = ImportReport()
    sets = split_corpus(read_corpus(source, options, report), report)
    seconds = {name: _estimate_seconds(entries, report) for name, entries in sets.items()}
    for name, entries in sets.items():
        speaker_count = len({entry.speaker for entry in entries} - {"unknown"})
        example = next((entry.text for entry in entries if entry.text), "")
        report.add_message(
            f"{name}: {len(entries)} utterances, {speaker_count or 'unknown'} speakers, "
            f"about {seconds[name] / 3600:.2f} h ({seconds[name]:.0f} s), such as '{example[:60]}'"
        )
    return ImportedCorpus(sets, seconds, report)


def _needs_speaker_prefixes(directory: Path, entries: Sequence[Entry]) -> bool:
    """An existing directory in another order keeps its ids, since units, models and corrections refer to them."""
    speakers = {entry.id: entry.speaker for entry in entries}
    existing = Table.scan(directory / "utt2spk").values if (directory / "utt2spk").is_file() else {}
    keeps_ids = not is_sorted_by_speaker(existing) and not speakers.keys().isdisjoint(existing)
    return not (keeps_ids or is_sorted_by_speaker(speakers))


def prepare_corpus(source: Path, datadir: Path, options: CorpusOptions) -> None:
    corpus = import_corpus(source, options)
    for name, entries in corpus.sets.items():
        if _needs_speaker_prefixes(datadir / name, entries):
            corpus.report.add_names("Sets whose ids get the speaker as a prefix, for Kaldi's sort order", [name])
            entries = add_speaker_prefixes(entries)
        write_directory(datadir / name, entries)
    corpus.print_summary(datadir)
    (datadir / _REPORT_FILE).unlink(missing_ok=True)
    if (name_count := corpus.report.count_longest_list()) > _MAX_PRINTED_NAMES:
        write_lines(datadir / _REPORT_FILE, corpus.report.format_lines(name_count))
