"""Files that state a corpus's own splits: manifests such as train.tsv, and lists of utterances such as test.txt."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from espnet_ext.data.corpus.files import has_audio_suffix
from espnet_ext.data.corpus.items import CorpusOptions, ImportReport, Item, parse_split
from espnet_ext.data.table import Problem, canonical, raise_problems, read_lines

_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json", ".txt", ".lst", ".list")


def list_split_files(directory: Path) -> list[Path]:
    """Files named after a set, unless they annotate an audio file of the same name."""
    files = sorted(file for file in directory.iterdir() if not file.name.startswith("."))
    audio_stems = {file.stem for file in files if has_audio_suffix(file.name)}
    return [
        file
        for file in files
        if file.suffix.lower() in _SUFFIXES and parse_split(file.stem) and file.stem not in audio_stems
    ]


def is_split_list(file: Path, options: CorpusOptions) -> bool:
    """Whether each line of `file` is one name, so that it is no manifest."""
    return not any(re.search(r"[\t,;|{]", line.strip()) for line in read_lines(file, options.encoding))


def apply_split_lists(
    items: Sequence[Item], files: Sequence[Path], options: CorpusOptions, report: ImportReport
) -> list[Item]:
    """Assigns each listed utterance to its list's set. A line is an id, or an audio path with or without its suffix."""
    indices = defaultdict(set)
    for index, item in enumerate(items if files else ()):
        stem = os.path.splitext(path := os.path.relpath(item.entry.audio, files[0].parent))[0]
        for name in (item.entry.id, item.entry.audio, path, stem, os.path.basename(path), os.path.basename(stem)):
            indices[canonical(name)].add(index)
    assigned, problems = list(items), []
    for file in files:
        report.add_names("Lists that assign utterances to sets", [file])
        for number, line in enumerate(read_lines(file, options.encoding), 1):
            if not (name := canonical(line.strip().replace("\\", "/").removeprefix("./"))):
                continue
            matches = indices.get(name, set())
            if len({items[index].entry.audio for index in matches}) != 1:
                message = f"'{name}' names {'several recordings' if matches else 'no utterance'}"
            elif splits := {assigned[index].split for index in matches} - {"", parse_split(file.stem)}:
                message = f"'{name}' is also in the {min(splits)} set"
            else:
                for index in matches:
                    assigned[index] = items[index]._replace(subset=file.stem)
                continue
            problems.append(Problem(str(file), number, f"{message}: correct this list of a set, or give --resplit"))
    raise_problems(problems)
    return assigned
