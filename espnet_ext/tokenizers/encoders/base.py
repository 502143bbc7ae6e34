"""What every encoder offers."""

import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.data.audio import SAMPLE_RATE

_MIN_SAMPLES = SAMPLE_RATE // 20
# Threads queue whole batches in turn: that bounds the GPU's memory, and Triton's compiler is not thread-safe.
_GPU_LAUNCH_LOCK = threading.Lock()


class Encoder:
    """A subclass defines `compute_batch_states`, or `states` if padding would change its features.

    An utterance's features don't depend on the others in its batch.
    """

    depth: int
    hop: int = 320
    window: int = 60 * SAMPLE_RATE

    def __call__(self, wave: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        return {layer: features for layer, (features,) in self.encode_batch([wave], layers).items()}

    def encode_batch(self, waves: Sequence[Tensor], layers: Collection[int]) -> dict[int, list[Tensor]]:
        """For each of `layers`, the float32 features (frames, dimensions) of each of `waves`."""
        padded = [wave if len(wave) >= _MIN_SAMPLES else F.pad(wave, (0, _MIN_SAMPLES - len(wave))) for wave in waves]
        windows = [wave.tensor_split(-(-len(wave) // self.window)) for wave in padded]
        with _GPU_LAUNCH_LOCK if waves[0].is_cuda else nullcontext(), torch.cuda.device_of(waves[0]):
            states = self.compute_batch_states([window for of_wave in windows for window in of_wave], layers)
        ranges = list(pairwise(accumulate(map(len, windows), initial=0)))
        return {
            layer: [(torch.cat(states[layer][a:b]) if b - a > 1 else states[layer][a]).float() for a, b in ranges]
            for layer in layers
        }

    def hop_at(self, layer: int) -> int:
        """Samples a frame."""
        return self.hop

    def compute_batch_states(self, waves: Sequence[Tensor], layers: Collection[int]) -> dict[int, list[Tensor]]:
        """As `encode_batch`, for `waves` of at most `window` samples."""
        results = [self.states(wave, layers) for wave in waves]
        return {layer: [states[layer] for states in results] for layer in layers}

    def states(self, wave: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        """The features of one waveform of at most `window` samples."""
        raise NotImplementedError
