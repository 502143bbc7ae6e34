"""Train, dev and test sets that share no audio, and no speaker wherever the corpus allows."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of
from espnet_ext.data.corpus.items import SET_NAMES, ImportReport, Item, make_identifier
from espnet_ext.data.corpus.recordings import find_copies, find_overlaps
from espnet_ext.data.directory import Entry
from espnet_ext.data.table import Problem, raise_problems

_HELD_OUT_FRACTION, _MAX_HELD_OUT = 0.1, 2000


def _group_items(items: Sequence[Item], keys: Sequence[str], links: Iterable[tuple[int, int]]) -> list[list[Item]]:
    """Items with one key, or joined by a pair of indices in `links`, form a group.

    Groups are in the order of their hashes. Those without a word come last, since they can't be scored.
    """
    components = DisjointSet(keys)
    for first, second in links:
        components.merge(keys[first], keys[second])
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[components[key]].append(item)
    order = sorted(groups, key=lambda key: (not any(item.entry.text for item in groups[key]), digest_of(key)))
    return [groups[key] for key in order]


def _hold_out_groups(groups: list[list[Item]], names: Sequence[str]) -> dict[str, list[Item]] | None:
    """Moves whole groups into each set of `names`. None if too little would remain for training."""
    if len(groups) <= len(names):
        return None
    item_count = sum(map(len, groups))
    target_size, sets = max(1, min(_MAX_HELD_OUT, round(_HELD_OUT_FRACTION * item_count))), {}
    for name in names:
        held_out, remaining = list[Item](), []
        for group in groups:
            if len(held_out) < target_size and len(held_out) + len(group) <= 2 * target_size:
                held_out += group
            else:
                remaining.append(group)
        if not remaining:
            return None
        sets[name], groups = held_out or remaining.pop(remaining.index(min(remaining, key=len))), remaining
    train = [item for group in groups for item in group]
    return {"train": train, **sets} if 3 * len(train) >= item_count else None


def _check_held_out_audio(items: Sequence[Item]) -> None:
    problems = []
    for pair in find_overlaps(items):
        training, held_out = sorted((items[index] for index in pair), key=lambda item: item.split in ("dev", "test"))
        if held_out.split in ("dev", "test") and training.split not in ("dev", "test"):
            message = (
                f"the {held_out.split} utterance '{held_out.entry.id}' overlaps the training utterance "
                f"'{training.entry.id}' ({training.origin}) in the same recording: remove one, or give --resplit"
            )
            problems.append(Problem(held_out.origin, 0, message))
    raise_problems(problems)


def _unify_speakers(items: Sequence[Item], report: ImportReport) -> list[str]:
    """Each item's speaker by its commonest spelling, so that "Anna" and "anna." are held out together."""
    spellings, speakers = dict[str, str](), {}
    for speaker, _ in Counter(item.entry.speaker for item in items).most_common():
        speakers[speaker] = spellings.setdefault(
            unicodedata.normalize("NFKC", speaker).casefold().strip(".,;"), speaker
        )
    variants = (f"{speaker} = {common}" for speaker, common in speakers.items() if speaker != common)
    report.add_names("Speaker names that differ only in spelling, kept in one set", variants)
    return [speakers[item.entry.speaker] for item in items]


def _split_training_items(items: Sequence[Item], names: Sequence[str], report: ImportReport) -> dict[str, list[Item]]:
    links = [*find_overlaps(items), *find_copies(items)]
    if sets := _hold_out_groups(_group_items(items, _unify_speakers(items, report), links), names):
        report.add_message(f"The corpus has no {' or '.join(names)} set: speakers are held out")
        return sets
    groups = _group_items(items, [item.entry.id for item in items], links)
    if sets := _hold_out_groups(groups, names):
        report.add_message(
            f"Too few speakers are known to keep them apart: {' and '.join(names)} scores will be for voices heard in "
            "training."
        )
        return sets
    overlap = f", which overlap in {len(groups)} groups," if len(groups) < len(items) else ""
    raise UserError(f"{len(items)} utterances{overlap} are too few to make train, dev and test sets of")


def _build_entries(name: str, items: Sequence[Item]) -> list[Entry]:
    """Subsets that share a held-out set, such as test-clean and test-other, become sources, which are scored apart."""
    has_subsets = name != "train" and len({item.subset.lower() for item in items}) > 1
    has_sources = has_subsets or any(item.entry.source for item in items)

    def get_source(item: Item) -> str:
        return item.entry.source or (make_identifier(item.subset.lower()) or "other" if has_sources else "")

    return [item.entry._replace(speaker=item.entry.speaker or "unknown", source=get_source(item)) for item in items]


def split_corpus(items: Sequence[Item], report: ImportReport) -> dict[str, list[Entry]]:
    """The corpus's own dev and test sets are kept. Those that it lacks get about a tenth of the rest each."""
    sets: dict[str, list[Item]] = {name: [] for name in SET_NAMES}
    for item in items:
        sets[item.split or "train"].append(item)
    if not sets["train"]:
        subsets = ", ".join(sorted({item.subset for item in items}))
        raise UserError(f"the corpus has only the held-out sets {subsets}: add a training set, or give --resplit")
    for name in SET_NAMES:
        report.add_names(f"The corpus's own splits in {name}", sorted({item.subset for item in sets[name]} - {""}))
    if sets["dev"] or sets["test"]:
        _check_held_out_audio(items)
        training_speakers = {item.entry.speaker for item in sets["train"]} - {""}
        shared_speakers = training_speakers.intersection(item.entry.speaker for item in sets["dev"] + sets["test"])
        report.add_names("Speakers of the corpus's held-out sets who are also in training", sorted(shared_speakers))
    if missing_names := [name for name in ("test", "dev") if not sets[name]]:
        sets |= _split_training_items(sets["train"], missing_names, report)
    return {name: _build_entries(name, sets[name]) for name in SET_NAMES}
