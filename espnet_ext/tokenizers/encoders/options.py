"""How a config names an encoder and a layer. Importing this does not import torch."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from espnet_ext.common.checkpoint import ENCODER_FILES, find_checkpoint
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import file_digest
from espnet_ext.common.options import Options

# S3PRL upstreams that only wrap a transformers checkpoint, with the model type that each is for.
TRANSFORMERS_UPSTREAMS = {"hf_wav2vec2_custom": "wav2vec2", "hf_hubert_custom": "hubert"}


def accepts_checkpoint(upstream: str) -> bool:
    """Whether S3PRL's entry point reads its `ckpt` argument. The others are tied to their stock weights."""
    return upstream.endswith(("_local", "_url", "_custom")) or upstream == "customized_upstream"


class EncoderOptions(Options):
    upstream: str | None = None
    checkpoint: str | None = None
    layer: NonNegativeInt | Literal["auto"]
    pad_to_window: bool = True
    speed: float = Field(default=1, ge=0.5, le=2)

    @model_serializer(mode="wrap")
    def _without_natural_speed(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Naming it would make every stored tokenizer stale."""
        return {key: value for key, value in serialise(self).items() if (key, value) != ("speed", 1)}

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.checkpoint and (not self.upstream or self.upstream in TRANSFORMERS_UPSTREAMS):
            raise ValueError("give an S3PRL 'upstream', a 'checkpoint', or both")
        return self

    @property
    def in_transformers_layout(self) -> bool:
        return self.upstream is None or self.upstream in TRANSFORMERS_UPSTREAMS

    @property
    def model(self) -> tuple[str | None, str | None, bool]:
        """Equal for all layers and speeds that one loaded model can serve."""
        return self.upstream, self.checkpoint, self.pad_to_window

    def identity(self) -> dict[str, Any]:
        """These options with the checkpoint's content in place of its location."""
        identity = self.plain()
        if self.checkpoint and self.upstream and not accepts_checkpoint(self.upstream):
            identity["replaces_stock_weights"] = True  # Without this key, a stored tokenizer has the stock weights.
        if self.checkpoint is None or self.checkpoint.startswith(("http://", "https://")):
            return identity
        if self.in_transformers_layout:
            return identity | {"checkpoint": find_checkpoint(self.checkpoint, ENCODER_FILES).digest}
        if not Path(self.checkpoint).is_file():
            raise UserError(f"the checkpoint of the upstream {self.upstream} is not a file: {self.checkpoint}")
        return identity | {"checkpoint": file_digest(Path(self.checkpoint))}
