"""Samplers: pure, seeded functions from utterances and views to (utterance, view) pairs."""

from typing import Literal

import numpy as np

from espnet_ext.data.sequences import Ints

SamplerName = Literal["all", "same", "split"]


def sample_pairs(sampler: SamplerName, utterances: int, views: int, seed: int, epoch: int) -> Ints:
    """Rows of (utterance, view). The seed alone decides which pairs; the epoch decides their order.

    `all` gives every pair. `same` gives 1/views of the utterances in every view, and `split` every utterance in one.
    """
    chosen = np.random.default_rng(seed).permutation(utterances)
    if sampler == "same":
        chosen = chosen[: -(-utterances // views)]
    if sampler != "split":
        chosen = chosen.repeat(views)
    pairs = np.stack([chosen, np.arange(len(chosen)) % views], axis=1)
    return pairs[np.random.default_rng([seed, epoch]).permutation(len(pairs))]
