"""Progress saved now and then, so that a kill costs minutes."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from espnet_ext.common.files import atomic


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


class Checkpoints:
    """Every rank restores from `path`, and only the first one saves."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds, self._saved_at = path, seconds, time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved_at > self.seconds

    def save(self, parts: Mapping[str, Any], **place: int) -> None:
        if is_first_rank():
            with atomic(self.path) as scratch, scratch.open("wb") as file:
                torch.save({name: part.state_dict() for name, part in parts.items()} | place, file)
        self._saved_at = time.monotonic()

    def restore(self, parts: Mapping[str, Any], **place: int) -> int | None:
        """The step to go on from, if what was saved is from this `place`."""
        saved = torch.load(self.path, "cpu", weights_only=True) if self.path.exists() else None
        if saved is None or any(saved[name] != value for name, value in place.items()):
            return None
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        return int(saved["step"])
