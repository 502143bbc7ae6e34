"""Progress bars: redrawn on a terminal, a line now and then in a log."""

import re
import sys
from collections.abc import Iterable
from typing import Any

BAR = re.compile(r"^[^|]+: +\d+%\|")


class _Lines:
    """Turns each redrawing of a bar into a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            note(text.strip())

    def flush(self) -> None:
        pass


def progress(items: Iterable[Any] | None, label: str, total: int | None = None, initial: int = 0) -> Any:
    from tqdm import tqdm

    shared: dict[str, Any] = {"desc": label, "total": total, "initial": initial, "smoothing": 0.05, "leave": False}
    if sys.stderr.isatty():
        return tqdm(items, **shared)
    return tqdm(
        items,
        file=_Lines(),
        position=0,
        mininterval=10,
        maxinterval=60,
        miniters=1,
        delay=3,
        ncols=100,
        ascii=True,
        **shared,
    )


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
