"""What training and search need from a causal LM. Sequences come packed end to end, with no padding."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from espnet_ext.common.compute import Compute
from espnet_ext.data.sequences import Ints

IGNORED = -100
_CPU_BATCH_TOKENS, _MAX_GPU_BATCH_TOKENS = 4096, 1 << 17
_GPU_MEMORY_PER_CACHED_BYTE = 40  # Leaves room for generated tokens, activations and logits.


class PackedBatch(NamedTuple):
    embeddings: Tensor  # (tokens, hidden_size), float32.
    lengths: Sequence[int]
    text_ids: Ints  # (tokens,): the LLM's token id, or -1 in a prompt.
    rows: Ints  # (targets,): the tokens whose next token is predicted.
    targets: Ints  # (targets,): indices into the output tokens, or IGNORED.


class TextLoss(NamedTuple):
    total: Tensor
    correct: Tensor
    states: Tensor | None  # (tokens, hidden_size)


class DecodingState(Protocol):
    logits: Tensor  # (utterances, beams, output tokens), which a search may overwrite. A prefill gives one beam.

    def advance(self, active_indices: Ints, beam_indices: Ints, token_ids: Ints) -> None:
        """Keeps the utterances `active_indices`. New beam (i, j) is old beam `beam_indices[i, j]` plus a token."""


class EnsembleDecodingState:
    """A `DecodingState` whose logits are the mean log probabilities of several prompts for the same utterances."""

    def __init__(self, members: Sequence[DecodingState]) -> None:
        self.members = members
        self._average_logits()

    def _average_logits(self) -> None:
        # Each member's normalizer is constant over the tokens, so the search's own softmax removes it.
        self.logits = self.members[0].logits.to(torch.float32, copy=True).contiguous()
        for member in self.members[1:]:
            self.logits += member.logits
        self.logits /= len(self.members)

    def advance(self, active_indices: Ints, beam_indices: Ints, token_ids: Ints) -> None:
        for member in self.members:
            member.advance(active_indices, beam_indices, token_ids)
        self._average_logits()


class Backbone(Protocol):
    compute: Compute
    hidden_size: int
    batch_tokens: int  # Prompt tokens worth searching at once.

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def compute_text_loss(self, batch: PackedBatch, return_states: bool) -> TextLoss:
        """Summed cross-entropy of `batch.targets` at `batch.rows`."""

    def prefill(self, embeddings: Tensor, lengths: Sequence[int], beams: int) -> DecodingState: ...


def get_batch_tokens(cache_bytes_per_token: int, compute: Compute) -> int:
    """A `Backbone.batch_tokens` that depends on the GPU's size, and never on what else runs on it."""
    if not compute.is_gpu:
        return _CPU_BATCH_TOKENS
    memory: int = torch.cuda.get_device_properties(compute.device).total_memory
    # A tiny cache would allow batches whose logits and activations alone fill the card.
    return min(_MAX_GPU_BATCH_TOKENS, memory // (_GPU_MEMORY_PER_CACHED_BYTE * max(cache_bytes_per_token, 12_288)))
