"""The CTC loss of the auxiliary head and of the drafter."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from espnet_ext.common.compute import upload, upload_concatenated
from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.examples import Example
from espnet_ext.decoder.spelling import Spelling


def compute_ctc_loss(
    log_probs: Tensor, starts: Ints, lengths: Ints, examples: Sequence[Example], spelling: Spelling
) -> Tensor:
    """Summed over `examples`. Each stream of each one has `lengths` rows of `log_probs` (rows, classes) from `starts`.

    Each stream of a view spells the whole transcript, and a view's streams share its weight.
    """
    labels = [spelling.classes(example.text) for example in examples for _ in example.prompt.spans]
    weights = [1 / len(example.prompt.spans) for example in examples for _ in example.prompt.spans]
    device, frames = log_probs.device, np.arange(max(1, lengths.max()))[:, None]
    # Frames past a stream's end are never read. Spread over all rows, they don't slow the gradient's sum.
    padded = F.embedding(upload((starts + frames) % len(log_probs), device), log_probs)
    sizes = torch.from_numpy(lengths), torch.tensor([len(label) for label in labels])
    losses = F.ctc_loss(padded, upload_concatenated(labels, device), *sizes, reduction="none", zero_infinity=True)
    return losses @ upload(np.array(weights, np.float32), device)
