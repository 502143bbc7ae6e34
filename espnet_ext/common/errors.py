"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """A problem that the user can fix. The command prints its message and no traceback."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    known = sorted(choices)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return UserError(f"unknown {kind} '{name}'.{hint} Choices: {', '.join(known) or 'none'}")


def some_of(names: Sequence[str], limit: int = 5) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
