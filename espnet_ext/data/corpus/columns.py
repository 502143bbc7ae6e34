"""Which column of a manifest has which role."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from espnet_ext.common.errors import UserError, unknown

_MILLISECOND_UNITS = ("ms", "msec", "millis", "milliseconds")
_TIME_UNITS = ("", "s", "sec", "secs", "second", "seconds", *_MILLISECOND_UNITS)


def _list_time_names(stems: str) -> str:
    return " ".join(stem + time + unit for stem in stems.split() for time in ("", "time") for unit in _TIME_UNITS)


_USUAL_NAMES = {
    role: frozenset(names.split())
    for role, names in {
        "audio": "audio audiofilepath audiopath audiofile audiofilename path filepath file filename "
        "wav wavpath wavfile wavfilename clip",
        "text": "text sentence transcript transcription wrd words",
        "speaker": "speaker speakerid speakername spk spkid clientid",
        "id": "id uttid utteranceid utt key",
        "start": _list_time_names("start offset begin"),
        "end": _list_time_names("end stop"),
        "duration": _list_time_names("duration dur"),
        "channel": "channel chan channelid channelindex",
        "split": "split set subset",
    }.items()
}


@lru_cache(1024)
def fold_name(name: str) -> str:
    """Column names are compared in lower case, and without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def split_name(name: str) -> list[str]:
    """The lower-case words of "seg_start", "Seg Start" or "segStart"."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def is_in_milliseconds(name: str) -> bool:
    return fold_name(name).endswith(_MILLISECOND_UNITS)


def _find_candidates(role: str, names: Sequence[str], columns: Mapping[str, str]) -> list[int]:
    """Indices of the columns that may have `role`. An option gives a column's name, or its number from 1."""
    if role not in columns:
        reserved = {fold_name(name) for other_role, name in columns.items() if other_role != "id"}
        return [index for index, name in enumerate(names) if fold_name(name) in _USUAL_NAMES[role] - reserved]
    requested = columns[role]
    if not requested:
        return []
    exact = [index for index, name in enumerate(names) if name.strip() == requested]
    folded = [index for index, name in enumerate(names) if fold_name(name) == fold_name(requested)]
    numbered = [index for index in range(len(names)) if str(index + 1) == requested]
    return exact or folded or numbered


def is_header(names: Sequence[str], columns: Mapping[str, str]) -> bool:
    """Whether `names` has a text column and an audio or id column. A column's number is no evidence of that."""
    named_columns = {role: name for role, name in columns.items() if not name.isdigit()}
    text, audio, key = (
        _find_candidates(role, names, named_columns) or _find_candidates(role, names, {})
        for role in ("text", "audio", "id")
    )
    return bool((text or columns.get("text", "").isdigit()) and (audio or key))


def assign_roles(names: Sequence[str], columns: Mapping[str, str], location: str) -> dict[str, int]:
    """The index of each role's column."""
    roles: dict[str, int] = {}
    for role in _USUAL_NAMES:
        is_unneeded = (role == "duration" and "start" not in roles) or (role == "end" and columns.get("start") == "")
        if is_unneeded and role not in columns:
            continue
        indices = _find_candidates(role, names, columns)
        if len(indices) > 1:
            candidates = " and ".join(f"{names[index]} (column {index + 1})" for index in indices)
            raise UserError(f"{location}: {candidates} could each be the {role}: choose with --{role}-column")
        if indices:
            roles[role] = indices[0]
        elif columns.get(role):
            raise UserError(f"{location}: --{role}-column: {unknown('column', columns[role], names)}")
    if "text" not in roles or not roles.keys() & {"audio", "id"}:
        raise UserError(
            f"{location}: no audio and text columns were found among {', '.join(names)}. Name them like 'path' and "
            "'text', or give --audio-column and --text-column"
        )
    return roles
