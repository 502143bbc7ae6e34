"""Voting-LFQ: several voters each give a frame some bits, and each bit goes by the majority."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.tokenizers.stable.options import POOLING


def pooled(states: Tensor) -> Tensor:
    """Means of frame pairs. As in the released model, an odd last frame is paired with zeros."""
    return F.pad(states, (0, 0, 0, -states.shape[-2] % POOLING)).unflatten(-2, (-1, POOLING)).mean(-2)


def project(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Voters, frames, bits. `states` are frames by width, or have a first axis with each voter's own."""
    return states @ weight.mT + bias[:, None]


def majority_tokens(projections: Tensor) -> Tensor:
    bits = 2 * (projections > 0).sum(0) > len(projections)
    return (bits * 2 ** torch.arange(bits.shape[1], device=bits.device)).sum(1)


def codes_of(tokens: Tensor, bits: int) -> Tensor:
    """Each token's bits as -1 and 1."""
    return (tokens[:, None] >> torch.arange(bits, device=tokens.device) & 1) * 2.0 - 1


def soft_vote(projections: Tensor) -> Tensor:
    """The mean of the voters' signs. The gradient passes straight through each sign."""
    signs = torch.where(projections > 0, 1.0, -1.0)
    return (projections + (signs - projections).detach()).mean(0)


class VotingLosses(NamedTuple):
    consensus: Tensor
    commitment: Tensor
    entropy: Tensor


def voting_losses(projections: Tensor, temperature: float) -> VotingLosses:
    consensus = (projections - projections.mean(0).detach()).square().mean((1, 2)).sum()
    commitment = (projections - soft_vote(projections).detach()).square().mean()
    return VotingLosses(consensus, commitment, _entropy_loss(4 * projections / temperature))


def _entropy_loss(logits: Tensor) -> Tensor:
    """Each frame's entropy over the codes, less that of their mean, for each voter.

    A frame's bits are independent, so its distribution is the product of those over its low and its high bits.
    """
    ones = logits.sigmoid()
    own = (F.softplus(logits) - ones * logits).sum(2).mean()
    low, high = (
        (half @ (codes_of(torch.arange(2 ** half.shape[2], device=half.device), half.shape[2]).T / 2)).softmax(2)
        for half in logits.tensor_split(2, 2)
    )
    shared = low.mT @ high / logits.shape[1]
    return own + (shared * (shared + 1e-10).log()).sum((1, 2)).mean()
