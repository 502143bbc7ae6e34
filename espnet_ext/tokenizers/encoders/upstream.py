"""Encoders from S3PRL. Those of the wav2vec2 family hand their weights to the fast implementation."""

import hashlib
import threading
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from espnet_ext.common.compute import Compute
from espnet_ext.tokenizers.encoders.base import Encoder

# fairseq's parameter names to those of transformers.
RENAMES = [
    (r"^layer_norm", "feature_projection.layer_norm"),
    (r"^post_extract_proj", "feature_projection.projection"),
    (r"(conv_layers\.\d+)\.0\.", r"\1.conv."),
    (r"(conv_layers\.\d+)\.2\.(1\.)?", r"\1.layer_norm."),
    (r"pos_conv\.0", "pos_conv_embed.conv"),
    (r"self_attn_layer_norm", "layer_norm"),
    (r"self_attn", "attention"),
    (r"fc1", "feed_forward.intermediate_dense"),
    (r"fc2", "feed_forward.output_dense"),
    (r"grep_linear", "gru_rel_pos_linear"),
    (r"grep_a", "gru_rel_pos_const"),
    (r"relative_attention_bias", "rel_attn_embed"),
]


def weights_digest(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()


def as_wav2vec2(upstream: Any) -> tuple[dict[str, Any], float | None] | None:
    """The upstream's config in transformers' terms and its waveform epsilon, if it is a plain member of the family."""
    expert = upstream.upstream
    if type(expert).__module__ not in {f"s3prl.upstream.{name}.expert" for name in ("hubert", "wavlm", "wav2vec2")}:
        return None
    model = expert.model
    block, names = model.encoder.layers[0], model.state_dict()
    if not (
        type(block).__name__ == "TransformerSentenceEncoderLayer"
        and block.activation_fn.__name__ == "gelu"
        and {"encoder.pos_conv.0.weight_g", "post_extract_proj.weight"} <= names.keys()
        and getattr(model, "input_quantizer", None) is None
        and getattr(expert, "feature_selection", None) is None
    ):
        return None
    config = {
        "num_hidden_layers": len(model.encoder.layers),
        "num_attention_heads": block.self_attn.num_heads,
        "do_stable_layer_norm": block.layer_norm_first,
        "conv_stride": [layer[0].stride[0] for layer in model.feature_extractor.conv_layers],
        "feat_extract_norm": "layer" if "feature_extractor.conv_layers.0.2.1.weight" in names else "group",
        "max_bucket_distance": getattr(model.encoder, "max_distance", None),
    }
    if hasattr(expert, "wav_normalize"):
        standardises = expert.wav_normalize
    else:
        standardises = (getattr(expert, "task_cfg", None) or expert.cfg).normalize
    return config, 1e-5 if standardises else None


class UpstreamEncoder(Encoder):
    """Any upstream, run by S3PRL itself in float32."""

    def __init__(self, upstream: Any, compute: Compute) -> None:
        self.upstream = upstream.to(compute.device)
        self.depth = upstream.num_layers - 1
        self.lock = threading.Lock()  # Upstreams collect their states in a list of their own.

    def hop_at(self, layer: int) -> int:
        return int(self.upstream.downsample_rates[layer])

    def states(self, wave: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        with self.lock:
            states, _ = self.upstream(wave[None], torch.tensor([len(wave)], device=wave.device))
        return {layer: states[layer][0] for layer in layers}
