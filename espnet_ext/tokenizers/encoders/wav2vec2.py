"""wav2vec2, HuBERT, WavLM and MMS from their weights, in transformers' naming."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.compute import Compute, FrozenLinear, round_up, upload
from espnet_ext.tokenizers.encoders.base import Encoder
from espnet_ext.tokenizers.encoders.blocks import Transformer, Weights, patches

# The convolutions take this many frames at a time for each core, so that their activations stay in its cache.
_CPU_CHUNK_FRAMES = 32


def is_supported(config: Mapping[str, Any]) -> bool:
    return (
        config["model_type"] in ("wav2vec2", "hubert", "wavlm")
        and config.get("hidden_act", "gelu") == config.get("feat_extract_activation", "gelu") == "gelu"
        and not (config.get("conv_pos_batch_norm") or config.get("adapter_attn_dim"))
    )


class _FrontEnd:
    """The convolutions over the waveform."""

    def __init__(self, weights: Weights, strides: list[int], layer_norm: bool) -> None:
        layers = [weights.under(f"conv_layers.{i}") for i in range(len(strides))]
        self.shapes = [(layer["conv.weight"].shape[-1], stride) for layer, stride in zip(layers, strides, strict=True)]
        self.exact = Compute(weights.compute.device, torch.float32)
        self.first = layers[0]["conv.weight"][:, 0].float(), layers[0].bias("conv").float()
        self.rest = [layer.linear("conv") for layer in layers[1:]]
        self.norms = [layer.norm("layer_norm") for layer in layers] if layer_norm else None
        self.group_norm = None if layer_norm else layers[0].norm("layer_norm")
        self.dtype, self.fused = weights.compute.dtype, weights.compute.fused_kernels
        self.hop = math.prod(strides)
        self.span = 1
        for kernel, stride in reversed(self.shapes):
            self.span = (self.span - 1) * stride + kernel

    def count_frames(self, wave: Tensor) -> int:
        return (len(wave) - self.span) // self.hop + 1

    def __call__(self, waves: Sequence[Tensor]) -> Tensor:
        """The frames of all `waves` end to end, as (frames, channels)."""
        return self._run_packed(waves) if self.fused else torch.cat(list(map(self._run_in_chunks, waves)))

    def _run_packed(self, waves: Sequence[Tensor]) -> Tensor:
        """Each waveform starts on a frame boundary. The frames that straddle two of them are dropped at the end."""
        from espnet_ext.tokenizers.encoders.triton_kernels import add_layer_norm, convolve, convolve_waveform

        norms = [norm.parameters for norm in self.norms] if self.norms else [None] * len(self.shapes)
        stride, slot_counts = self.shapes[0][1], np.array([-(-len(wave) // self.hop) for wave in waves])
        row_counts = (slot_counts * (self.hop // stride)).tolist()
        x = waves[0].new_empty(sum(row_counts), len(self.first[0]), dtype=self.dtype)
        for wave, rows in zip(waves, x.split(row_counts), strict=True):
            weight, bias = self._get_first_convolution(wave)
            convolve_waveform(wave, weight.T.contiguous(), bias, stride, norms[0], rows)
        for linear, (width, stride), norm in zip(self.rest, self.shapes[1:], norms[1:], strict=True):
            assert linear.bias is not None
            x = convolve(x, linear.weight.unflatten(1, (width, -1)), linear.bias, stride, 0, gelu=norm is None)
            x = x if norm is None else add_layer_norm(x, None, norm, self.dtype, gelu=True)[1]
        firsts = zip(slot_counts.cumsum() - slot_counts, waves, strict=True)
        frames = np.concatenate([first + np.arange(self.count_frames(wave)) for first, wave in firsts])
        return x.index_select(0, upload(frames, x.device))

    def _run_in_chunks(self, wave: Tensor) -> Tensor:
        """Each convolution is a matrix product over patches."""
        convolutions = [FrozenLinear(*self._get_first_convolution(wave), self.exact), *self.rest]
        frames = self.count_frames(wave)
        chunk = _CPU_CHUNK_FRAMES * torch.get_num_threads() if wave.is_cpu else frames
        outputs = []
        for start in range(0, frames, chunk):
            x = wave[start * self.hop : (start + chunk - 1) * self.hop + self.span, None]
            for i, (convolution, shape) in enumerate(zip(convolutions, self.shapes, strict=True)):
                x = convolution(patches(x, *shape), gelu=self.norms is None).to(self.dtype)
                if self.norms is not None:
                    x = F.gelu(self.norms[i](x)).to(self.dtype)
            outputs.append(x)
        return torch.cat(outputs)

    def _get_first_convolution(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 weight and bias. GroupNorm's statistics follow from those of the input, so it folds in."""
        weight, bias = self.first
        if (norm := self.group_norm) is not None:
            windows, exact = patches(wave[:, None].double(), *self.shapes[0]), weight.double()
            centered = windows - (mean := windows.mean(0))
            variance = ((exact @ (centered.T @ centered)) * exact).sum(1) / len(windows)
            weight = exact * (norm.weight * (variance + norm.eps).rsqrt())[:, None]
            bias = norm.bias - weight @ mean
        return weight.float(), bias.float()


class Wav2Vec2Encoder(Encoder):
    def __init__(self, config: Mapping[str, Any], weights: Weights, wave_eps: float | None, stop: int) -> None:
        """`wave_eps` is the epsilon with which the waveform is standardised, or None if it is not."""
        self.wave_eps, self.compute, self.dtype = wave_eps, weights.compute, weights.compute.dtype
        self.depth = config["num_hidden_layers"]
        layer_norm = config["feat_extract_norm"] == "layer"
        self.front_end = _FrontEnd(weights.under("feature_extractor"), list(config["conv_stride"]), layer_norm)
        self.hop = self.front_end.hop
        projection = weights.under("feature_projection")
        self.projection_norm = projection.norm("layer_norm") if "layer_norm.weight" in projection else None
        self.projection = projection.linear("projection")

        encoder = weights.under("encoder")
        position = encoder.under("pos_conv_embed.conv")
        names = ("weight_g", "weight_v") if "weight_g" in position else _PARAMETRIZED
        gain, direction = (position[name].float() for name in names)
        kernel = gain * direction / direction.norm(dim=(0, 1), keepdim=True)
        self.position_kernel = kernel.to(self.dtype)[:, :, None].contiguous(memory_format=torch.channels_last)
        self.position_offset = position["bias"].to(self.dtype)
        table = "layers.0.attention.rel_attn_embed.weight"
        self.distance_bias = None
        if table in encoder:
            self.distance_bias = _build_distance_bias(encoder[table].to(self.dtype), config["max_bucket_distance"])
        heads, pre_norm = config["num_attention_heads"], config["do_stable_layer_norm"]
        self.transformer = Transformer(encoder, self.depth, heads, pre_norm, stop)

    def compute_batch_states(self, waves: Sequence[Tensor], layers: Collection[int]) -> dict[int, list[Tensor]]:
        x, lengths = self.front_end(list(map(self._standardize, waves))), list(map(self.front_end.count_frames, waves))
        x = self.projection(self.projection_norm(x) if self.projection_norm else x)
        return self.transformer(x.float() + self._embed_positions(x, lengths), lengths, layers, self.distance_bias)

    def _standardize(self, wave: Tensor) -> Tensor:
        if self.wave_eps is None:
            return wave
        if wave.is_cpu:
            return F.layer_norm(wave, wave.shape, eps=self.wave_eps)
        variance, mean = torch.var_mean(wave, correction=0)  # layer_norm would give the whole row to one block.
        return (wave - mean).mul_(variance.add_(self.wave_eps).rsqrt_())

    def _embed_positions(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """The positional convolution, with half a kernel of zeros between utterances."""
        channels, per_group, _, width = self.position_kernel.shape
        gaps = np.repeat(np.arange(len(lengths)) * (width // 2), lengths)
        rows = upload(np.arange(len(x)) + gaps, x.device)
        # Zeros up to a round length change nothing, and spare building a kernel for every length.
        spaced = x.new_zeros(round_up(len(x) + int(gaps[-1]), 32), channels).index_copy_(0, rows, x)
        if self.compute.fused_kernels:
            from espnet_ext.tokenizers.encoders.triton_kernels import convolve

            kernel = self.position_kernel[:, :, 0].transpose(1, 2)
            return convolve(spaced, kernel, self.position_offset, 1, width // 2, gelu=True).index_select(0, rows)
        image = spaced[None, None].permute(0, 3, 1, 2)
        y = F.conv2d(image, self.position_kernel, self.position_offset, 1, (0, width // 2), 1, channels // per_group)
        return F.gelu(y[0, :, 0].T.index_select(0, rows))


def _build_distance_bias(table: Tensor, max_distance: int) -> Tensor:
    """WavLM's bias (heads, 2 * max_distance + 1). Its buckets are exact for short distances, logarithmic beyond."""
    per_side = len(table) // 2
    exact = per_side // 2
    offsets = torch.arange(-max_distance, max_distance + 1)
    distance = offsets.abs()
    growth = (distance.clamp(min=1) / exact).log() / math.log(max_distance / exact)
    far = (exact + (growth * (per_side - exact)).long()).clamp(max=per_side - 1)
    buckets = (offsets > 0) * per_side + torch.where(distance < exact, distance, far)
    return table[buckets].T.contiguous()


_PARAMETRIZED = ("parametrizations.weight.original0", "parametrizations.weight.original1")
