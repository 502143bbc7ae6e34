"""The utterances of a directory of audio files with transcripts."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from espnet_ext.data.corpus.files import AUDIO_SUFFIXES, TRANSCRIPT_SUFFIXES, has_audio_suffix, is_generic_directory
from espnet_ext.data.corpus.items import CorpusOptions, ImportReport, Item, find_subset, make_identifier
from espnet_ext.data.directory import Entry
from espnet_ext.data.normalize import normalize
from espnet_ext.data.table import Problem, Table, canonical, raise_problems, read_lines, tidy

_LISTING_SUFFIX = ".trans.txt"


def _parse_directories(names: Sequence[str]) -> tuple[str, str]:
    """The subset and the speaker that a file's directories give. The speaker is the first below the subset."""
    subset = find_subset(names)
    index = names.index(subset) if subset else -1
    candidates = [*names[index + 1 :], *names[: max(index, 0)]]
    return subset, make_identifier(next((name for name in candidates if not is_generic_directory(name)), ""))


def read_directory_items(
    directory: Path, files: Sequence[Path], options: CorpusOptions, report: ImportReport
) -> list[Item]:
    """A transcript is a .txt or .lab file beside its audio, or a line of a .trans.txt."""
    audio_files, transcript_files = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    listed_texts: dict[str, tuple[str, str]] = {}
    items, problems, unused_files = [], [], []
    for file in files:
        stem = canonical(str(file.with_suffix("")))
        if has_audio_suffix(file.name):
            audio_files[stem].append(file)
        elif file.name.lower().endswith(_LISTING_SUFFIX):
            table = Table.scan(file, options.encoding)
            problems += table.problems
            for key, text in table.values.items():
                listed_stem = canonical(str(file.parent / key))
                if listed_stem in listed_texts:
                    problems.append(table.problem(key, f"'{key}' is also at {listed_texts[listed_stem][1]}"))
                listed_texts[listed_stem] = text, f"{file}:{table.lines[key]}"
        elif file.suffix.lower() in TRANSCRIPT_SUFFIXES:
            transcript_files[stem].append(file)
        else:
            unused_files.append(file)

    for stem, encodings in audio_files.items():
        file, *duplicates = sorted(encodings, key=lambda file: AUDIO_SUFFIXES.index(file.suffix.lower()))
        report.add_names("Other encodings of a recording, not used", duplicates)
        transcripts = transcript_files.pop(stem, [])
        texts = [tidy(" ".join(read_lines(transcript, options.encoding))) for transcript in transcripts]
        if not texts and stem in listed_texts:
            texts = [listed_texts.pop(stem)[0]]
        if not file.is_file():
            problems.append(Problem(str(file), 0, "it is a broken link, or not a regular file"))
        elif not texts:
            message = f"it has no transcript: write one to {file.stem}.txt, or give a manifest with --from"
            problems.append(Problem(str(file), 0, message))
        elif len(texts) > 1 and len(set(map(normalize, texts))) > 1:
            names = " and ".join(transcript.name for transcript in transcripts)
            problems.append(Problem(str(file), 0, f"its transcripts {names} differ: remove one"))
        else:
            subset, speaker = _parse_directories(file.parent.relative_to(directory).parts)
            items.append(Item(Entry(make_identifier(file.stem), str(file), texts[-1], speaker), subset, str(file)))
    raise_problems(problems)

    report.add_message(f"{directory}: {len(items)} audio files with transcripts; subdirectories are sets and speakers")
    report.add_names("Text files without audio, not used", chain.from_iterable(transcript_files.values()))
    report.add_names("Listed transcripts not used", (f"{Path(s).name} ({at})" for s, (_, at) in listed_texts.items()))
    report.add_names("Files not used", unused_files)
    return items
