"""Kaldi's rule that sorting utterances by speaker gives the same order as sorting them by id."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from espnet_ext.data.directory import Entry

# These sort before or with the hyphen that ends a speaker prefix.
_LOW_CHARACTER = re.compile(r"[\x00-\-]")


def is_sorted_by_speaker(speakers: Mapping[str, str]) -> bool:
    """`speakers` maps utterance ids to speakers, as utt2spk does."""
    return all(speakers[first] <= speakers[second] for first, second in pairwise(sorted(speakers)))


def make_speaker_prefix(speaker: str) -> str:
    """A speaker id whose order is that of the utterance ids `<speaker id>-...`."""
    return _LOW_CHARACTER.sub("_", speaker)


def add_speaker_prefixes(entries: Sequence[Entry]) -> list[Entry]:
    speakers = [make_speaker_prefix(entry.speaker) for entry in entries]
    return [
        entry._replace(id=f"{speaker}-{entry.id}", speaker=speaker)
        for entry, speaker in zip(entries, speakers, strict=True)
    ]
