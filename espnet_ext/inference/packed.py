"""A packed model, opened on a device."""

from collections.abc import Mapping
from pathlib import Path

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import unknown
from espnet_ext.inference.pack import open_pack
from espnet_ext.tokenizers.base import Tokenizer
from espnet_ext.tokenizers.encoders.pool import EncoderPool
from espnet_ext.tokenizers.registry import load_tokenizer


class PackedModel:
    def __init__(self, name: str | Path, device: str, precision: str | None, moved: Mapping[str, str] | None) -> None:
        self.folder, self.index = open_pack(name)
        self.compute, self.moved = Compute.choose(device, precision or self.index.precision), dict(moved or {})
        for model in self.moved:
            if model not in (known := [record["name"] for record in self.index.base_models]):
                raise unknown("base model", model, known)
        self._pool = EncoderPool(self.compute, self.moved, self.folder)

    def tokenizer(self, name: str) -> Tokenizer:
        return load_tokenizer(self.folder / "tokenizers" / name, self._pool, self.folder)
