"""StableToken as a registered tokenizer: trained on the corpus, or taken from a released checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.checkpoint import check_digest, find_checkpoint
from espnet_ext.common.files import read_versioned, write_json
from espnet_ext.data.audio import Wave
from espnet_ext.tokenizers.base import TRAINING_FOLDER, Corpus, Tokenizer, Units
from espnet_ext.tokenizers.stable.options import WHISPER_FILES, StableOptions

if TYPE_CHECKING:
    from espnet_ext.common.checkpoint import Checkpoint

FORMAT = 1
_FACTS = "stabletoken.json"


def _layout_in(folder: str) -> "Checkpoint":
    """A download of the released model has the tokenizer in a subfolder."""
    inner = Path(folder, "tokenizer")
    return find_checkpoint(str(inner) if inner.is_dir() else folder, ("config.json",))


class StableTokenizer(Tokenizer):
    Config = StableOptions
    config: StableOptions
    uses_text = True

    @classmethod
    def identity(cls, config: StableOptions) -> dict[str, Any]:
        if config.released:
            return {"released": _layout_in(config.released).digest}
        whisper = find_checkpoint(config.whisper, WHISPER_FILES).digest
        return config.plain() | {"whisper": whisper, "noise": config.noise.identity(), "noisy_voters": config.minority}

    def fit(self, corpus: Corpus, directory: Path) -> None:
        if self.config.released:  # Its licence is its own, so it is named and never copied.
            weights = _layout_in(self.config.released)
            ours = weights.folder.parent / _FACTS  # One of ours says which noise it heard.
            facts = read_versioned(ours, FORMAT) if ours.is_file() else {}
            write_json(directory / _FACTS, facts | {"format": FORMAT, "released": weights.record()})
            return
        from espnet_ext.tokenizers.stable.training import StableJob, StableTraining
        from espnet_ext.training.placement import Placement
        from espnet_ext.training.task import train

        job = StableJob(self.config, corpus, self.encoders.compute.dtype)
        train(StableTraining, job, directory / TRAINING_FOLDER, corpus.resources, Placement(corpus.gpus))
        for checkpoint in (directory / TRAINING_FOLDER).glob("*.pth"):
            checkpoint.unlink()
        write_json(
            directory / _FACTS, {"format": FORMAT, "noise": self.config.noise.heard() * bool(self.config.minority)}
        )

    def load(self, directory: Path) -> None:
        from espnet_ext.tokenizers.stable.layout import VotingEncoder

        self.facts, folder = read_versioned(directory / _FACTS, FORMAT), str(directory)
        if record := self.facts.get("released"):
            folder = self.encoders.moved.get(record["name"], record["name"])
            check_digest(record, _layout_in(folder).digest)
        self.encoder = VotingEncoder(_layout_in(folder), self.encoders.compute)
        self.n_units = 2**self.encoder.bits

    def encode(self, wave: Wave) -> Units:
        return self.encode_batch([wave])[0]

    def encode_batch(self, waves: Sequence[Wave]) -> list[Units]:
        from espnet_ext.common.compute import upload

        on_device = [upload(wave, self.encoders.compute.device) for wave in waves]
        return [tokens.cpu().numpy() for tokens in self.encoder.compute_batch_tokens(on_device)]

    def unit_vectors(self) -> NDArray[np.float32]:
        import torch

        from espnet_ext.tokenizers.stable.voting import codes_of

        return codes_of(torch.arange(self.n_units), self.encoder.bits).numpy()

    def base_models(self) -> list[dict[str, Any]]:
        return [self.facts["released"]] if "released" in self.facts else []

    @classmethod
    def base_model_places(cls, config: StableOptions) -> list[str | None]:
        return [config.released]

    def noise_heard(self) -> list[str]:
        return list(self.facts.get("noise", []))
