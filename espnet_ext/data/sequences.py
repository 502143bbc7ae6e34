"""Integer sequences by utterance, memory-mapped, so that a corpus's units open at once and cost no memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.files import read_versioned, write_json

FORMAT = 1
MAX_UNITS = 1 << 16  # Values are stored in two bytes.
Ints = NDArray[np.integer[Any]]


def write_sequences(directory: Path, rows: Iterable[tuple[str, Ints]], inventory: int) -> None:
    """`inventory` is the number of possible values."""
    directory.mkdir(parents=True, exist_ok=True)
    ends, counts = [0], np.zeros(inventory, np.int64)
    with (directory / "values.u16").open("wb") as values, (directory / "ids").open("w", encoding="utf-8") as ids:
        for key, row in rows:
            ids.write(f"{key}\n")
            values.write(row.astype("<u2").tobytes())
            ends.append(ends[-1] + len(row))
            np.add.at(counts, row, 1)
    (directory / "offsets.i64").write_bytes(np.array(ends, "<i8").tobytes())
    write_json(directory / "sequences.json", {"format": FORMAT, "counts": counts.tolist()})


class Sequences:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.counts = np.array(read_versioned(directory / "sequences.json", FORMAT)["counts"])
        self.offsets = np.fromfile(directory / "offsets.i64", "<i8")
        stored = np.memmap(directory / "values.u16", "<u2", "r") if self.offsets[-1] else np.zeros(0, "<u2")
        self.values = stored.view(np.ndarray)

    @cached_property
    def ids(self) -> Sequence[str]:
        return (self.directory / "ids").read_text(encoding="utf-8").split()

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Ints:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[Ints]:
        """Reads the file in order, so that a pass over a large corpus leaves none of it mapped."""
        with (self.directory / "values.u16").open("rb") as values:
            for length in self.lengths.tolist():
                yield np.frombuffer(values.read(2 * length), "<u2")

    def items(self) -> Iterator[tuple[str, Ints]]:
        return zip(self.ids, self, strict=True)
