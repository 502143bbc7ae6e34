"""The utterances of a Kaldi data directory."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from espnet_ext.data.audio import files_behind
from espnet_ext.data.corpus.items import CorpusOptions, ImportReport, Item
from espnet_ext.data.directory import LABEL_FILES, DataDirectory, Entry
from espnet_ext.data.table import raise_problems, tidy
from espnet_ext.data.validation import table_problems

_KNOWN_FILES = ("wav.scp", "segments", "spk2utt", ".generated.json", *LABEL_FILES)


def read_kaldi_items(path: Path, subset: str, options: CorpusOptions, report: ImportReport) -> Iterator[Item]:
    directory = DataDirectory(path)
    raise_problems(table_problems(directory))
    index = directory.audio
    texts, speakers, sources = (
        table.values if (table := directory.labels(name)) else {} for name in ("text", "utt2spk", "utt2source")
    )
    report.add_message(f"{path}: a Kaldi data directory of {len(index.utterances)} utterances")
    report.add_names("Files not used", sorted(file for file in path.iterdir() if file.name not in _KNOWN_FILES))
    used_recordings = {index.recording_of(utterance.id) for utterance in index.utterances}
    report.add_names("Recordings without a segment, not used", sorted(index.recordings.values.keys() - used_recordings))

    # Kaldi's relative paths start at the recipe that holds data/<set>, and this recipe is elsewhere.
    roots = [options.audio_root.absolute()] if options.audio_root else [path.parent.parent, path, Path.cwd()]
    for utterance in index.utterances:
        key, audio = utterance.id, str(utterance.source)
        root = next((root for root in roots if any((root / file).is_file() for file in files_behind(audio))), roots[0])
        source = f"cd {shlex.quote(str(root))} && {audio}" if audio.endswith("|") else str(root / audio)
        segment = tidy(index.segments.values[key]) if index.segments else ""
        entry = Entry(key, source, texts[key], speakers.get(key, ""), sources.get(key, ""), segment)
        yield Item(entry, subset, f"{index.ids.path}:{index.ids.lines[key]}")
