"""What the trainer needs from the things that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from espnet2.train.abs_espnet_model import AbsESPnetModel
from torch import Tensor

from espnet_ext.common.compute import Compute


class Example(Protocol):
    @property
    def text(self) -> Sized: ...
    @property
    def length(self) -> int:
        """Its positions in the model, by which passes are filled."""


class Epoch(Protocol):
    """The same batches on every rank, of which each takes its share."""

    @property
    def number(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, step: int) -> Sequence[Any]: ...


class Model(AbsESPnetModel):  # type: ignore[misc]
    """`forward(examples)` gives the loss and `statistics` for each target token, and the number of those tokens."""

    compute: Compute
    statistics: Sequence[str]

    def collect_feats(self, **batch: Tensor) -> dict[str, Tensor]:
        return {}

    def enable_cuda_graphs(self) -> None:
        """Optional: from now on, replay the forward and backward passes where that is possible."""


class Training(ABC):
    """One run of training. Each process makes its own from the same job."""

    rates: ClassVar[str]  # The settings to lower if it diverges.

    @abstractmethod
    def __init__(self, job: Any) -> None: ...

    @abstractmethod
    def build_model(self, device: str) -> Any: ...

    @abstractmethod
    def build_optimizer(self, model: Any) -> torch.optim.Optimizer:
        """Each group has a `peak_lr`."""

    @abstractmethod
    def epoch(self, mode: str, number: int) -> Epoch:
        """`mode` is train or valid."""

    @abstractmethod
    def prepare(self, model: Any, directory: Path, checkpoint_seconds: float) -> None:
        """Runs before the first epoch and before resuming. Every rank reads `directory`; only the first writes."""

    @abstractmethod
    def save(self, model: Any, directory: Path) -> None: ...
