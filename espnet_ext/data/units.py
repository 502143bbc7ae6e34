"""Precomputed frame-level units: a data directory's `units.<name>` files, with lines `utt u1 u2 ...`."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import MAX_UNITS, Ints
from espnet_ext.data.table import Problem, Table, canonical, read_lines

UNITS_PREFIX = "units."
UNITS_FILE_NAME = re.compile(r"units\.(?!txt$)[A-Za-z0-9][A-Za-z0-9_-]*")  # Kaldi's units.txt is a symbol table.
_SEPARATORS = str.maketrans(",;[]\t\u00a0", " " * 6)
_NON_INTEGER = re.compile(r"[^0-9 ]")
# Two recordings can have equal units by chance only if the units change fewer times than this.
_MIN_DISTINCTIVE_TRANSITIONS = 32


def parse_units(text: str, n_units: int = MAX_UNITS) -> Ints:
    """Parses whitespace- or comma-separated unit ids, each in `range(n_units)`."""
    text = text.translate(_SEPARATORS).strip()
    if not text:
        raise UserError("has no units")
    if _NON_INTEGER.search(text):
        invalid = next(token for token in text.split(" ") if _NON_INTEGER.search(token))
        raise UserError(f"has the unit '{invalid[:20]}': expected integers from 0 to {n_units - 1}")
    units = np.fromstring(text, np.float64, sep=" ")  # An integer type would overflow on a long token.
    if units.max() >= n_units:
        raise UserError(f"has the unit {units.max():.0f}, outside the range 0 to {n_units - 1}")
    return units.astype(np.uint16)


@dataclass
class UnitTable:
    """A parsed `units.<name>` file. `index` has its ids, line numbers and problems; `rows` has the valid lines."""

    index: Table
    rows: dict[str, Ints] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, n_units: int = MAX_UNITS, range_hint: str = "") -> "UnitTable":
        """Parses line by line, so that memory holds two bytes per unit. `range_hint` explains `n_units` in errors."""
        table = cls(Table(path))
        index = table.index
        for line_number, line in enumerate(read_lines(path), 1):
            if not (fields := line.split(None, 1)):
                continue
            key = canonical(fields[0])
            if key in index.lines:
                message = f"duplicate id '{key}', first on line {index.lines[key]}"
                index.problems.append(Problem(str(path), line_number, message))
                continue
            index.values[key], index.lines[key] = "", line_number
            try:
                table.rows[key] = parse_units("".join(fields[1:]), n_units)
            except UserError as error:
                index.problems.append(index.problem(key, f"'{key}' {error}{range_hint * ('range' in str(error))}"))
        return table

    def count_units(self) -> int:
        """The highest unit id plus one."""
        return 1 + max((int(units.max()) for units in self.rows.values()), default=0)

    def compute_digests(self) -> dict[str, str]:
        return {key: hashlib.sha256(units.tobytes()).hexdigest()[:20] for key, units in self.rows.items()}

    def find_leaks(self, training_digests: Mapping[str, str]) -> Iterator[Problem]:
        """Reports utterances whose units equal a training utterance's. `training_digests` maps ids to digests."""
        training_ids = {digest: key for key, digest in training_digests.items()}
        for key, digest in self.compute_digests().items():
            if digest in training_ids and (
                training_digests.get(key) == digest
                or np.count_nonzero(np.diff(self.rows[key])) >= _MIN_DISTINCTIVE_TRANSITIONS
            ):
                message = f"'{key}' has the same units as the training utterance '{training_ids[digest]}'"
                yield self.index.problem(key, message)
