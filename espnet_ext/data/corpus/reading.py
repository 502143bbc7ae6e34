"""A corpus's utterances, from manifests, Kaldi data directories, or a directory of audio with transcripts."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of
from espnet_ext.data.corpus.audio_directory import read_directory_items
from espnet_ext.data.corpus.files import has_audio_suffix, list_files
from espnet_ext.data.corpus.items import CorpusOptions, ImportReport, Item, parse_split
from espnet_ext.data.corpus.kaldi import read_kaldi_items
from espnet_ext.data.corpus.manifest import read_manifest_items
from espnet_ext.data.corpus.split_files import apply_split_lists, is_split_list, list_split_files
from espnet_ext.data.normalize import TURKIC_LETTER, normalize, split_tags
from espnet_ext.data.table import EncodingError, tidy

# Manifests of a whole corpus, in order of preference.
_CORPUS_MANIFESTS = ("validated.tsv", "metadata.csv", "metadata.jsonl")
_MIN_TURKIC_FRACTION = 0.3


def _choose_files(source: Path, options: CorpusOptions) -> tuple[Path | None, list[Path], list[Path]]:
    """The manifest of the whole corpus, if one is needed, the manifests of its splits, and their lists."""
    corpus_manifest: Path | None
    if source.is_file():
        siblings = list_split_files(source.parent) if source.name in _CORPUS_MANIFESTS else []
        corpus_manifest, split_files = source, [file for file in siblings if parse_split(file.stem) != "train"]
    else:
        corpus_manifest = next((source / name for name in _CORPUS_MANIFESTS if (source / name).is_file()), None)
        split_files = list_split_files(source)
    if options.resplit and corpus_manifest:
        return corpus_manifest, [], []
    split_lists = [file for file in split_files if is_split_list(file, options)]
    split_manifests = [file for file in split_files if file not in split_lists]
    has_train = any(parse_split(file.stem) == "train" for file in split_manifests)
    return None if has_train else corpus_manifest, split_manifests, [] if options.resplit else split_lists


def _read_manifests(
    corpus_manifest: Path | None, split_manifests: Sequence[Path], options: CorpusOptions, report: ImportReport
) -> list[Item]:
    try:
        items = [item for file in split_manifests for item in read_manifest_items(file, file.stem, options, report)]
    except UserError as error:
        names = ", ".join(file.name for file in split_manifests)
        raise type(error)(f"reading {names} as the corpus's own splits: {error}") from error
    if corpus_manifest:
        listed = {(item.entry.audio, item.entry.segment) for item in items}
        all_items = read_manifest_items(corpus_manifest, "", options, report)
        items += [item for item in all_items if (item.entry.audio, item.entry.segment) not in listed]
    return items


def _list_unused_files(source: Path, used_files: set[str], report: ImportReport) -> list[Path]:
    """All others in a directory. For one manifest, the split files beside it and the audio beside its audio."""
    if source.is_dir():
        candidates = list(list_files(source, report))
    else:
        candidates = list_split_files(source.parent)
        for directory in sorted(set(map(os.path.dirname, used_files))):
            candidates += [Path(directory, name) for name in sorted(os.listdir(directory)) if has_audio_suffix(name)]
    normalized = set(map(os.path.normpath, used_files))
    return [file for file in candidates if os.path.normpath(file) not in normalized]


def _read_items(source: Path, options: CorpusOptions, report: ImportReport) -> list[Item]:
    if (source / "wav.scp").is_file():
        return list(read_kaldi_items(source, "", options, report))
    corpus_manifest, split_manifests, split_lists = _choose_files(source, options)
    kaldi_directories = sorted(file.parent for file in source.glob("*/wav.scp"))
    subsets = {path: path.name if parse_split(path.name) else "" for path in kaldi_directories}
    if corpus_manifest or split_manifests:
        items = _read_manifests(corpus_manifest, split_manifests, options, report)
        used_files = {str(file) for file in (corpus_manifest, *split_manifests, *split_lists) if file}
        used_files |= {item.entry.audio for item in items}
        report.add_names("Files not used", _list_unused_files(source, used_files, report))
    elif any(subsets.values()):
        report.add_names("Files not used", sorted(set(source.iterdir()) - {*kaldi_directories, *split_lists}))
        items = [item for path, subset in subsets.items() for item in read_kaldi_items(path, subset, options, report)]
    else:
        files = [file for file in list_files(source, report) if file not in split_lists]
        items = read_directory_items(source, files, options, report)
    return apply_split_lists(items, split_lists, options, report)


def _make_ids_unique(items: list[Item], root: Path, report: ImportReport) -> list[Item]:
    """Utterances that share an id get a digest of their path and segment."""
    counts = Counter(item.entry.id for item in items)
    report.add_names("Repeated ids, made unique by a suffix", (key for key, count in counts.items() if count > 1))

    def add_suffix(item: Item) -> Item:
        digest = digest_of([os.path.relpath(item.entry.audio, root), item.entry.segment])
        return item._replace(entry=item.entry._replace(id=f"{item.entry.id}-{digest[:8]}"))

    return [add_suffix(item) if counts[item.entry.id] > 1 else item for item in items]


def _complete_segments(items: list[Item]) -> list[Item]:
    """A data directory has segments for all utterances or for none, and one source for each recording id."""
    if not any(item.entry.segment for item in items):
        return items
    sources: dict[str, str] = {}

    def complete_segment(item: Item) -> Item:
        audio = item.entry.audio
        recording, times = (item.entry.segment or f"{digest_of(audio)[:12]} 0 -1").split(" ", 1)
        if sources.setdefault(recording, audio) != audio:
            recording = f"{recording}-{digest_of(audio)[:8]}"
        return item._replace(entry=item.entry._replace(segment=f"{recording} {times}"))

    return list(map(complete_segment, items))


def _normalize_texts(items: list[Item], options: CorpusOptions, report: ImportReport) -> list[Item]:
    texts, language = [tidy(item.entry.text) for item in items], options.language
    if not options.keep_text:
        turkic_count = sum(bool(TURKIC_LETTER.search(text)) for text in texts)
        if not language and turkic_count > _MIN_TURKIC_FRACTION * len(texts):
            language = "tr"
            report.add_message(
                f"I is lower-cased to ı, as {turkic_count} transcripts have Turkic letters: --language overrides this"
            )
        tags = Counter(tag for text in texts for tag in split_tags(text)[1])
        report.add_names("Tags removed from the text", (f"{tag} x{count}" for tag, count in tags.most_common()))
        texts = [normalize(text, language) for text in texts]
    return [item._replace(entry=item.entry._replace(text=text)) for item, text in zip(items, texts, strict=True)]


def read_corpus(source: Path, options: CorpusOptions, report: ImportReport) -> list[Item]:
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise UserError(f"{source}: no such file or directory")
    try:
        items = _read_items(source, options, report)
    except EncodingError as error:
        raise UserError(f"{error}, or for a manifest or transcript give --encoding, such as cp1252") from error
    if not items:
        raise UserError("\n".join([f"{source} holds no utterances", *report.format_lines(5)]))
    if options.resplit:
        items = [item._replace(subset="") for item in items]
    root = options.audio_root or (source if source.is_dir() else source.parent)
    items = _normalize_texts(_make_ids_unique(_complete_segments(items), root, report), options, report)
    empty_items = [item for item in items if not item.entry.text]
    if len(empty_items) == len(items):
        raise UserError(f"{source}: all {len(items)} transcripts are empty: correct them, or give --text-column")
    report.add_names("Empty transcripts, kept", (f"{item.entry.id} ({item.origin})" for item in empty_items))
    return sorted(items)
