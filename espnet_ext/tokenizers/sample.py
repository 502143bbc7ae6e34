"""The frames that K-means learns from, in a file that a killed job can go on filling."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.files import read_json, write_json


class Sample:
    """`seen` counts the utterances that it has been offered, and `lacking` the frames that it still takes."""

    def __init__(self, folder: Path, frames: int) -> None:
        folder.mkdir(exist_ok=True)
        self.file, self._record = folder / "sample", folder / "sample.json"
        kept: list[int] = read_json(self._record) if self._record.is_file() else [0, frames, 0]
        self.seen, self.lacking, self.width = kept
        self.file.touch()
        os.truncate(self.file, 4 * self.width * (frames - self.lacking))

    def wants(self, utterance: int) -> bool:
        return bool(self.lacking and utterance >= self.seen)

    def add(self, frames: NDArray[np.float32]) -> int:
        kept = frames[: self.lacking]
        with self.file.open("ab") as file:
            file.write(kept.tobytes())
        self.seen, self.lacking, self.width = self.seen + 1, self.lacking - len(kept), frames.shape[1]
        return len(kept)

    def keep(self) -> None:
        with self.file.open("rb") as file:
            os.fsync(file.fileno())
        write_json(self._record, [self.seen, self.lacking, self.width])
