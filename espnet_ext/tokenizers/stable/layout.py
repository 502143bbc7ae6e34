"""StableToken's weights in the layout of the released checkpoint, which ours share, and tokens from them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from espnet_ext.common.checkpoint import Checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.common.files import write_json
from espnet_ext.tokenizers.encoders.blocks import Weights
from espnet_ext.tokenizers.encoders.pool import renamed
from espnet_ext.tokenizers.encoders.whisper import RENAMES, WhisperEncoder
from espnet_ext.tokenizers.stable.options import POOLING
from espnet_ext.tokenizers.stable.voting import majority_tokens, pooled, project

_SHAPE_KEYS = ("model_type", "d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "num_mel_bins")


def _pooling(layer: int) -> dict[str, Any]:
    return {"pooling_type": "avg", "pooling_kernel_size": POOLING, "pooling_position": layer}


def save_layout(
    folder: Path, whisper: Mapping[str, Any], layer: int, encoder: Mapping[str, Tensor], weight: Tensor, bias: Tensor
) -> None:
    """`encoder` is the state of Whisper's, and `weight` and `bias` have a row for each voter."""
    kept = ("conv1.", "conv2.", "embed_positions.", *(f"layers.{index}." for index in range(layer)))
    tensors = {name: value for name, value in encoder.items() if name.startswith(kept)}
    for voter, pair in enumerate(zip(weight, bias, strict=True)):
        tensors |= {f"quantizer.project_in.{voter}.{n}": v for n, v in zip(("weight", "bias"), pair, strict=True)}
    folder.mkdir(exist_ok=True)
    save_file({name: value.detach().cpu().clone() for name, value in tensors.items()}, folder / "model.safetensors")
    quantizer = {"quantize_position": layer, "quantize_vocab_size": 2 ** bias.shape[1], "num_voters": len(bias)}
    write_json(folder / "config.json", {key: whisper[key] for key in _SHAPE_KEYS} | _pooling(layer) | quantizer)


class VotingEncoder(WhisperEncoder):
    """Whisper's encoder up to the quantiser. Audio goes in pieces of at most 30 s, unpadded."""

    def __init__(self, checkpoint: Checkpoint, compute: Compute) -> None:
        config = checkpoint.config
        try:
            self.layer = config["quantize_position"]
            if not _pooling(self.layer).items() <= config.items() or config.get("encoder_causal_convolution"):
                raise UserError(f"'{checkpoint.name}' is causal, or does not average frame pairs just before it votes")
            # int8's rounding noise would flip the bits that this tokenizer is trained to keep stable.
            weights = Weights(renamed(checkpoint.weights(), RENAMES), replace(compute, int8=False))
            # Its states never pass Whisper's last LayerNorm, even after the last layer.
            super().__init__(config | {"encoder_layers": self.layer + 1}, weights, False, self.layer)
            voters = [f"quantizer.project_in.{voter}" for voter in range(config["num_voters"])]
            self.weight = torch.stack([weights[f"{voter}.weight"] for voter in voters]).float()
            self.bias = torch.stack([weights.bias(voter) for voter in voters]).float()
        except KeyError as error:
            raise UserError(f"'{checkpoint.name}' is not a StableToken checkpoint: it lacks {error}") from error
        self.bits = self.bias.shape[1]

    def compute_batch_states(self, waves: Sequence[Tensor], layers: Collection[int]) -> dict[int, list[Tensor]]:
        return {
            layer: list(map(pooled, states)) for layer, states in super().compute_batch_states(waves, layers).items()
        }

    def compute_batch_tokens(self, waves: Sequence[Tensor]) -> Sequence[Tensor]:
        states = self.encode_batch(waves, [self.layer])[self.layer]
        return majority_tokens(project(torch.cat(states), self.weight, self.bias)).split(list(map(len, states)))
