"""Batched beam search, with the rules of transformers' `generate`, which the paper's settings refer to.

The vocabulary is reduced to each utterance's best extensions on the device, and one transfer a step brings those over.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from espnet_ext.common.compute import Compute, upload
from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.backbone import Backbone
from espnet_ext.decoder.kernels import summarize_blocks
from espnet_ext.decoder.options import SearchOptions

BLOCK_SIZE = 128


class TokenHypothesis(NamedTuple):
    """Tokens without the EOS token, and their log probabilities before any penalty."""

    score: float
    tokens: list[int]
    log_probabilities: list[float]


class _Beams(NamedTuple):
    """`scores` is (utterances, beams). The others are (utterances, beams, generated tokens)."""

    scores: NDArray[np.float32]
    tokens: Ints  # Indices into the output tokens.
    log_probabilities: NDArray[np.float32]
    is_repeat: NDArray[np.bool_]  # The token also occurs earlier in its beam.


def require_finite(scores: NDArray[Any]) -> NDArray[Any]:
    if np.isnan(scores).any():
        raise UserError("the decoder's output is not finite: set the precision to fp32")
    return scores


def beam_search(
    backbone: Backbone,
    prompts: Sequence[Tensor],
    max_lengths: Sequence[int],
    output_ids: Ints,
    eos_token_id: int,
    options: SearchOptions,
) -> list[TokenHypothesis]:
    """The best hypothesis for each of the embedded `prompts`, of at most its `max_lengths` tokens."""
    count, beam_size = len(prompts), min(options.beams, max(1, len(output_ids) - 1))
    state = backbone.prefill(torch.cat(list(prompts)), [len(prompt) for prompt in prompts], beam_size)
    active, limits = np.arange(count), np.array(max_lengths)
    best = [TokenHypothesis(-np.inf, [], [])] * count
    finished_scores = np.full((count, beam_size), -np.inf, np.float32)  # In ascending order.
    empty = np.zeros((count, 1, 0), np.int64)
    beams = _Beams(np.zeros((count, 1), np.float32), empty, empty.astype(np.float32), empty.astype(bool))
    for length in range(1, max(max_lengths) + 1):
        scores, parents, tokens, log_probabilities = _find_extensions(
            state.logits, beams, 2 * beam_size, options.repetition_penalty, backbone.compute
        )
        has_ended, at_limit = output_ids[tokens] == eos_token_id, limits[active] == length
        normalized = scores / np.float32(length**options.length_penalty)
        finishing = np.where((has_ended | at_limit[:, None])[:, :beam_size], normalized[:, :beam_size], -np.inf)
        for row in np.flatnonzero(finishing.max(1) > finished_scores[:, -1]).tolist():
            rank = finishing[row].argmax()
            parent, kept = parents[row, rank], length - int(has_ended[row, rank])
            best[active[row]] = TokenHypothesis(
                float(finishing[row, rank]),
                output_ids[np.append(beams.tokens[row, parent], tokens[row, rank])[:kept]].tolist(),
                np.append(beams.log_probabilities[row, parent], log_probabilities[row, rank])[:kept].tolist(),
            )
        finished_scores = np.sort(np.concatenate([finished_scores, finishing], 1), 1)[:, -beam_size:]

        running = has_ended.argsort(1, kind="stable")[:, :beam_size]
        can_improve = np.take_along_axis(normalized, running[:, :1], 1)[:, 0] > finished_scores[:, 0]
        if len(rows := np.flatnonzero(can_improve & ~at_limit)) == 0:
            break
        active, finished_scores, selected = active[rows], finished_scores[rows], (rows[:, None], running[rows])
        state.advance(rows, parents[selected], output_ids[tokens[selected]])
        ancestors, new_tokens = (rows[:, None], parents[selected]), tokens[selected][:, :, None]
        history = beams.tokens[ancestors]
        beams = _Beams(
            scores[selected],
            np.concatenate([history, new_tokens], 2),
            np.concatenate([beams.log_probabilities[ancestors], log_probabilities[selected][:, :, None]], 2),
            np.concatenate([beams.is_repeat[ancestors], (history == new_tokens).any(2, keepdims=True)], 2),
        )
    return best


def _find_extensions(
    logits: Tensor, beams: _Beams, count: int, penalty: float, compute: Compute
) -> tuple[NDArray[np.float32], Ints, Ints, NDArray[np.float32]]:
    """Each utterance's best `count` extensions, in order: scores, parent beams, tokens and log probabilities."""
    utterances, device, logits = len(logits), logits.device, logits.flatten(0, 1)
    # Generated tokens are penalized, so they are taken out of the logits and ranked beside the best of the rest.
    generated = upload(beams.tokens.reshape(len(logits), -1)[:, : 0 if penalty == 1 else None], device)
    is_repeat = upload(beams.is_repeat.reshape(len(logits), -1)[:, : generated.shape[1]], device)
    generated_logits = logits.gather(1, generated).float().masked_fill_(is_repeat, -torch.inf)
    maxima, normalizer = summarize_blocks(logits.scatter_(1, generated, -torch.inf), BLOCK_SIZE, compute)
    top_logits, top_tokens = select_top_k(logits, maxima, min(count, logits.shape[1]))
    normalizer = torch.cat([normalizer[:, None], generated_logits], 1).logsumexp(1, keepdim=True)
    log_probabilities = torch.cat([top_logits, generated_logits], 1) - normalizer
    scores = log_probabilities.clone()
    scores[:, top_logits.shape[1] :] *= penalty
    scores += upload(beams.scores.reshape(-1, 1), device)
    scores, order = (ranked[:, :count] for ranked in scores.view(utterances, -1).sort(stable=True, descending=True))
    tokens = torch.cat([top_tokens, generated], 1).view(utterances, -1).gather(1, order)
    selected = log_probabilities.view(utterances, -1).gather(1, order)
    # Indices are exact in float32, which lets one transfer carry all four.
    result = require_finite(torch.stack([scores, order.float(), tokens.float(), selected]).cpu().numpy())
    return result[0], result[1].astype(np.int64) // log_probabilities.shape[1], result[2].astype(np.int64), result[3]


def select_top_k(logits: Tensor, block_maxima: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row, in float32. The winners lie in the `count` blocks with the highest maxima."""
    size = logits.shape[1]
    blocks = block_maxima.topk(min(count, block_maxima.shape[1])).indices
    columns = (blocks[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=logits.device)).flatten(1)
    is_past_end, columns = columns >= size, columns.clamp(max=size - 1)
    values, order = logits.gather(1, columns).masked_fill_(is_past_end, -torch.inf).topk(count)
    return values.float(), columns.gather(1, order)
