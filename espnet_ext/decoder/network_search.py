"""Beam search in which the LLM chooses among a confusion network's alternatives, and can write nothing else.

Each slot is a trie of tokens. A node's `best` is the most that its slot can still score, and an arc scores the drop in
`best`, so a cost is paid early and no arc scores above 0. The loops over arcs are compiled by Numba.
"""

# mypy: allow-untyped-decorators
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray

from espnet_ext.common.compute import Compute, upload
from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.backbone import DecodingState
from espnet_ext.decoder.kernels import summarize_blocks
from espnet_ext.decoder.search import BLOCK_SIZE, TokenHypothesis, require_finite

TokenSlot = Mapping[tuple[int, ...], float]  # Each alternative's tokens, and its score without the LLM.
_OOV_LOG_PROB = -20.0  # For a token outside `decoder.text_vocabulary`.
_TOKEN, _FIRST_CHILD, _NEXT_SIBLING, _NEXT_ROOT = range(4)  # A node with no _NEXT_ROOT ends its utterance.
_BEST, _FINAL = range(2)  # _FINAL is the score of the alternative that ends at the node, or -inf.


class _Graph(NamedTuple):
    links: Ints  # (nodes, 4). The first nodes are the roots of the slots.
    scores: NDArray[np.float64]  # (nodes, 2)


def rescore_confusion_networks(
    state: DecodingState,
    networks: Sequence[Sequence[TokenSlot]],
    output_ids: Ints,
    eos_token_id: int,
    beam_size: int,
    llm_weight: float,
    compute: Compute,
) -> list[TokenHypothesis]:
    """The best path through each network. A token's probability is its share among those that could stand there."""
    graph, first_nodes = _build_graph(networks, eos_token_id)
    output_indices = np.full(max(output_ids.max(), graph.links[:, _TOKEN].max()) + 1, -1)
    output_indices[output_ids] = np.arange(len(output_ids))
    count = len(networks)
    best, finished_scores = [TokenHypothesis(-math.inf, [], [])] * count, np.full(count, -np.inf)
    active, nodes, scores = np.arange(count), first_nodes[:, None], np.zeros((count, 1))
    tokens, shares = np.zeros((count, 1, 0), np.int64), np.zeros((count, 1, 0))
    while True:
        arc_beams, arc_nodes, gains = _list_arcs(*graph, nodes.reshape(-1))
        arc_indices = output_indices[graph.links[arc_nodes, _TOKEN]]
        gains += llm_weight * _get_log_probabilities(state.logits.flatten(0, 1), arc_beams, arc_indices, compute)
        nodes, scores, parents, new_shares, finishing = _select_arcs(
            graph.links, arc_beams, arc_nodes, gains, scores, finished_scores, beam_size
        )
        for row in np.flatnonzero(finishing >= 0).tolist():
            path = tokens[row, finishing[row]].tolist(), shares[row, finishing[row]].tolist()
            best[active[row]] = TokenHypothesis(float(finished_scores[row]), *path)
        if len(rows := np.flatnonzero(nodes[:, 0] >= 0)) == 0:
            return best
        active, finished_scores, nodes, scores = active[rows], finished_scores[rows], nodes[rows], scores[rows]
        new_tokens = graph.links[np.where(nodes >= 0, nodes, nodes[:, :1]), _TOKEN]
        state.advance(rows, parents[rows], new_tokens)
        tokens = np.concatenate([tokens[rows[:, None], parents[rows]], new_tokens[:, :, None]], 2)
        shares = np.concatenate([shares[rows[:, None], parents[rows]], new_shares[rows][:, :, None]], 2)


def _get_log_probabilities(logits: torch.Tensor, rows: Ints, columns: Ints, compute: Compute) -> NDArray[np.float64]:
    normalizers = summarize_blocks(logits, BLOCK_SIZE, compute)[1]
    row_indices, column_indices = upload(np.stack([rows, np.maximum(columns, 0)]), logits.device)
    log_probabilities = (logits[row_indices, column_indices] - normalizers[row_indices]).cpu().numpy()
    return np.where(columns < 0, _OOV_LOG_PROB, require_finite(log_probabilities).astype(float))


def _build_graph(networks: Sequence[Sequence[TokenSlot]], eos_token_id: int) -> tuple[_Graph, Ints]:
    """The tries of all slots, with a last slot for each utterance's EOS token, and each utterance's first node."""
    last_slot: TokenSlot = {(eos_token_id,): 0.0}
    slots = [slot for network in networks for slot in (*network, last_slot)]
    alternatives = list(chain.from_iterable(slots))
    ends = np.cumsum([len(network) + 1 for network in networks])
    next_roots = np.arange(1, len(slots) + 1)
    next_roots[ends - 1] = -1
    graph = _build_tries(
        np.fromiter(chain.from_iterable(alternatives), np.int64),
        np.cumsum([0, *map(len, alternatives)]),
        np.fromiter(chain.from_iterable(slot.values() for slot in slots), float),
        np.repeat(np.arange(len(slots)), list(map(len, slots))),
        next_roots,
    )
    return _Graph(*graph), np.concatenate([[0], ends[:-1]])


@njit(cache=True, nogil=True)
def _build_tries(tokens: Any, token_ends: Any, alternative_scores: Any, slot_ids: Any, next_roots: Any) -> Any:
    node_count = len(next_roots)
    links, scores = np.full((node_count + len(tokens), 4), -1), np.full((node_count + len(tokens), 2), -np.inf)
    for alternative in range(len(slot_ids)):
        node, score = slot_ids[alternative], alternative_scores[alternative]
        next_root = links[node, _NEXT_ROOT] = next_roots[node]
        scores[node, _BEST] = max(scores[node, _BEST], score)
        for token in tokens[token_ends[alternative] : token_ends[alternative + 1]]:
            previous, link = node, _FIRST_CHILD
            while links[previous, link] >= 0 and links[links[previous, link], _TOKEN] != token:
                previous, link = links[previous, link], _NEXT_SIBLING
            if links[previous, link] < 0:
                links[previous, link], links[node_count, _TOKEN] = node_count, token
                links[node_count, _NEXT_ROOT], node_count = next_root, node_count + 1
            node = links[previous, link]
            scores[node, _BEST] = max(scores[node, _BEST], score)
        scores[node, _FINAL] = score
    return links, scores


@njit(cache=True, nogil=True)
def _list_arcs(links: Any, scores: Any, nodes: Any) -> Any:
    """The beam, target node and score of every arc from `nodes`, where -1 is an unused beam."""
    beams, targets, gains = [0][:0], [0][:0], [0.0][:0]
    for beam in range(len(nodes)):
        node, cost = nodes[beam], 0.0
        while node >= 0:
            child = links[node, _FIRST_CHILD]
            while child >= 0:
                beams.append(beam)
                targets.append(child)
                gains.append(cost + scores[child, _BEST] - scores[node, _BEST])
                child = links[child, _NEXT_SIBLING]
            cost += scores[node, _FINAL] - scores[node, _BEST]  # An alternative that ends here leads to the next slot.
            node = links[node, _NEXT_ROOT] if cost > -np.inf else -1
    return np.array(beams), np.array(targets), np.array(gains)


@njit(cache=True, nogil=True)
def _select_arcs(links: Any, beams: Any, targets: Any, gains: Any, scores: Any, finished: Any, beam_size: int) -> Any:
    """The new beams' nodes, scores, parents and shares, and for each row the beam that raised `finished`, or -1."""
    shape, old_size = (len(scores), beam_size), scores.shape[1]
    nodes, parents, finishing = np.full(shape, -1), np.zeros(shape, np.int64), np.full(len(scores), -1)
    new_scores, shares = np.full(shape, -np.inf), np.zeros(shape)
    maxima, masses = np.full(scores.size, -np.inf), np.zeros(scores.size)
    for arc in range(len(beams)):
        maxima[beams[arc]] = max(maxima[beams[arc]], gains[arc])
    for arc in range(len(beams)):
        masses[beams[arc]] += math.exp(gains[arc] - maxima[beams[arc]])
    for arc in range(len(beams)):
        row, parent = divmod(beams[arc], old_size)
        score, rank = scores[row, parent] + gains[arc], beam_size
        if links[targets[arc], _NEXT_ROOT] < 0:
            if score > finished[row]:
                finished[row], finishing[row] = score, parent
            continue
        while rank and new_scores[row, rank - 1] < score:
            rank -= 1
            if rank + 1 < beam_size:
                nodes[row, rank + 1], new_scores[row, rank + 1] = nodes[row, rank], new_scores[row, rank]
                parents[row, rank + 1], shares[row, rank + 1] = parents[row, rank], shares[row, rank]
        if rank < beam_size:
            nodes[row, rank], new_scores[row, rank], parents[row, rank] = targets[arc], score, parent
            shares[row, rank] = gains[arc] - maxima[beams[arc]] - math.log(masses[beams[arc]])
    for row in range(len(scores)):
        for rank in range(beam_size):
            if new_scores[row, rank] <= finished[row]:  # Scores only fall, so a beam behind a finished path is lost.
                nodes[row, rank] = -1
    return nodes, new_scores, parents, shares, finishing
