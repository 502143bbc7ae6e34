"""The plug-in point: what a tokenizer is. Importing this does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.options import Options
from espnet_ext.data.audio import Wave
from espnet_ext.data.directory import Utterance
from espnet_ext.training.placement import ResourceOptions

if TYPE_CHECKING:
    from espnet_ext.tokenizers.encoders.pool import EncoderPool

Units = NDArray[np.integer[Any]]
MAX_UNITS = 65536
TRAINING_FOLDER = "training"  # Within a tokenizer's directory, it outlives a kill and is not packed.


@dataclass(frozen=True)
class Corpus:
    """The training set in a seeded random order, so that any prefix is a fair sample."""

    utterances: Sequence[Utterance]
    seed: int
    text: Mapping[str, str] = field(default_factory=dict)  # Filled for tokenizers that set `uses_text`.
    seconds: Mapping[str, float] = field(default_factory=dict)  # Filled by a recipe, which has measured them.
    resources: ResourceOptions = field(default_factory=ResourceOptions)
    gpus: int = 0


class Tokenizer(ABC):
    """Turns a 16 kHz waveform into unit ids. `encode` may be called from several threads at once."""

    Config: ClassVar[type[Options]] = Options
    uses_text: ClassVar[bool] = False
    n_units: int

    def __init__(self, config: Any, encoders: "EncoderPool") -> None:
        self.config, self.encoders = config, encoders

    @abstractmethod
    def fit(self, corpus: Corpus, directory: Path) -> None:
        """Learns from the corpus, and writes all that `load` needs as safetensors or plain text."""

    @abstractmethod
    def load(self, directory: Path) -> None:
        """Reads what `fit` wrote, and sets `n_units`."""

    @abstractmethod
    def encode(self, wave: Wave) -> Units:
        """One id below `n_units` for each frame."""

    def encode_batch(self, waves: Sequence[Wave]) -> list[Units]:
        """Optional: what `encode` gives for each of `waves`. A GPU is handed minutes of audio at a time."""
        return [self.encode(wave) for wave in waves]

    def unit_vectors(self) -> NDArray[np.float32] | None:
        """A vector for each unit, near for units that sound alike. Speech embeddings can start from these."""
        return None

    def base_models(self) -> list[dict[str, Any]]:
        """Names and digests of the pretrained models that `load` relies on."""
        return []

    @classmethod
    def base_model_places(cls, config: Any) -> list[str | None]:
        """Where the config has each of `base_models`, so that one that was moved after `fit` is still found."""
        return []

    def noise_heard(self) -> list[str]:
        """Digests of the noise clips that it was trained on, so that none of them passes for unseen."""
        return []

    @classmethod
    def identity(cls, config: Any) -> dict[str, Any]:
        """What decides the result. Override it to put a file's digest in the place of its path."""
        return dict(config.plain())

    @classmethod
    def fit_together(cls, jobs: Sequence[tuple[Any, Path]], corpus: Corpus) -> None:
        """Fits (tokenizer, directory) pairs. Override it to share work between them."""
        for tokenizer, directory in jobs:
            tokenizer.fit(corpus, directory)
