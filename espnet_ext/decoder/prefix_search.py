"""CTC prefix beam search and exact scoring within the slots of a confusion network, compiled by Numba.

Label sequences are nodes of a trie: a (nodes, 5) array whose root, node 0, is the empty sequence.
Probabilities are linear and rescaled at every frame. A prefix has two: ending in a blank, and ending in its last label.
"""

# mypy: allow-untyped-decorators
import math
from typing import Any

import numpy as np
from numba import njit

from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.best_path import LogProbs

_PRUNING_BEAM = 12.0  # In nats. An alternative further behind the best can't be saved by the LLM.
_MAX_STREAM_PENALTY = 25.0  # The most that one stream can hold against an alternative.
_LABELS_PER_FRAME = 6
_PARENT, _LABEL, _FIRST_CHILD, _NEXT_SIBLING, _INDEX = range(5)  # _INDEX is scratch space, -1 when unused.


def search_slots(log_probs: LogProbs, edges: Ints, nbest: int) -> tuple[list[int], list[int], list[float], list[int]]:
    """`edges` (streams, slots + 1) are rows of `log_probs`, which has the frames of all streams.

    Returns all alternatives' labels, the boundaries of the alternatives in them, the alternatives' scores, and the
    boundaries of the slots in those.
    """
    labels, label_ends, scores, slot_ends = _search_slots(log_probs, edges.astype(np.int64), nbest)
    return labels, label_ends, scores, slot_ends


@njit(cache=True, nogil=True)
def _search_slots(log_probs: Any, edges: Any, nbest: int) -> Any:
    labels, label_ends, scores, slot_ends = [0][:0], [0], [0.0][:0], [0]
    for slot in range(edges.shape[1] - 1):
        frame_count = 0
        for stream in range(len(edges)):
            frame_count += edges[stream, slot + 1] - edges[stream, slot]
        trie, node_count, proposed = np.empty((frame_count * nbest + 1, 5), np.int64), 1, [0][:0]
        trie[0] = -1
        for stream in range(len(edges)):
            frames = log_probs[edges[stream, slot] : edges[stream, slot + 1]]
            beam, node_count = _search_prefixes(frames, trie, node_count, nbest)
            for node in beam:
                if node not in proposed:
                    proposed.append(node)
        mean = np.zeros(len(proposed))
        for stream in range(len(edges) if len(proposed) > 1 else 0):
            frames = log_probs[edges[stream, slot] : edges[stream, slot + 1]]
            probabilities = _score_nodes(frames, trie, proposed)
            best = probabilities.max()
            for index in range(len(proposed) if len(frames) else 0):
                ratio = max(probabilities[index] / best, math.exp(-_MAX_STREAM_PENALTY))
                mean[index] += math.log(ratio) / len(edges)
        order = _rank(mean, len(mean), len(mean))
        for index in order:
            if mean[index] - mean[order[0]] > -_PRUNING_BEAM:
                node, start = proposed[index], len(labels)
                while node:
                    labels.append(trie[node, _LABEL])
                    node = trie[node, _PARENT]
                for offset in range((len(labels) - start) // 2):
                    labels[start + offset], labels[-1 - offset] = labels[-1 - offset], labels[start + offset]
                label_ends.append(len(labels))
                scores.append(mean[index] - mean[order[0]])
        slot_ends.append(len(scores))
    return labels, label_ends, scores, slot_ends


@njit(cache=True, nogil=True)
def _rank(values: Any, size: int, count: int) -> Any:
    """Indices of the `count` highest of `values[:size]`, in descending order. Ties keep their order."""
    order, filled = np.empty(min(size, count), np.int64), 0
    for index in range(size):
        position = filled
        while position and values[order[position - 1]] < values[index]:
            if position < len(order):
                order[position] = order[position - 1]
            position -= 1
        if position < len(order):
            order[position], filled = index, min(filled + 1, len(order))
    return order


@njit(cache=True, nogil=True)
def _search_prefixes(frames: Any, trie: Any, node_count: int, nbest: int) -> Any:
    """The nodes of the final beam, and the trie's new size."""
    capacity, floor = nbest * (_LABELS_PER_FRAME + 1), math.exp(-_PRUNING_BEAM)
    nodes, blank, held, size = np.zeros(nbest, np.int64), np.ones(nbest), np.zeros(nbest), 1
    # Candidates 0 to size - 1 are the beam itself. The others extend a parent, and have a node only if it exists.
    new_nodes, new_parents, new_labels = np.empty((3, capacity), np.int64)
    new_blank, new_held, totals = np.empty((3, capacity))
    for time in range(len(frames)):
        frame, count = frames[time], size
        top_labels = _rank(frame, len(frame), _LABELS_PER_FRAME)
        for index in range(size):
            trie[nodes[index], _INDEX], new_nodes[index] = index, nodes[index]
            new_blank[index] = new_held[index] = 0.0
        for label in top_labels:
            share = math.exp(frame[label] - frame[top_labels[0]])
            for index in range(size):
                node, gain = nodes[index], (blank[index] + held[index]) * share
                if gain < floor:
                    break
                if label == 0:
                    new_blank[index] += gain
                    continue
                if label == trie[node, _LABEL]:
                    new_held[index] += held[index] * share
                    gain = blank[index] * share
                child = trie[node, _FIRST_CHILD]
                while child >= 0 and trie[child, _LABEL] != label:
                    child = trie[child, _NEXT_SIBLING]
                if child >= 0 and trie[child, _INDEX] >= 0:
                    new_held[trie[child, _INDEX]] += gain
                else:
                    new_nodes[count], new_parents[count], new_labels[count] = child, node, label
                    new_blank[count], new_held[count], count = 0.0, gain, count + 1
        for index in range(size):
            trie[nodes[index], _INDEX] = -1
        for index in range(count):
            totals[index] = new_blank[index] + new_held[index]
        order, size = _rank(totals, count, nbest), 0
        for index in order:
            if totals[index] > 0:
                if new_nodes[index] < 0:
                    parent, new_nodes[index] = new_parents[index], node_count
                    trie[node_count] = parent, new_labels[index], -1, trie[parent, _FIRST_CHILD], -1
                    trie[parent, _FIRST_CHILD], node_count = node_count, node_count + 1
                nodes[size] = new_nodes[index]
                blank[size], held[size] = new_blank[index] / totals[order[0]], new_held[index] / totals[order[0]]
                size += 1
    return nodes[:size], node_count


@njit(cache=True, nogil=True)
def _score_nodes(frames: Any, trie: Any, nodes: Any) -> Any:
    """The probabilities of `nodes` over all their alignments, up to one factor. Shared prefixes are computed once."""
    states, trie[0, _INDEX] = [0], 0
    for node in nodes:  # Every node's ancestors become states too, each after its parent.
        path = [0][:0]
        while trie[node, _INDEX] < 0:
            path.append(node)
            node = trie[node, _PARENT]
        while path:
            trie[path[-1], _INDEX] = len(states)
            states.append(path.pop())
    blank, held, scale = np.zeros(len(states)), np.zeros(len(states)), 1.0
    blank[0] = 1.0
    for time in range(len(frames)):
        blank_probability, maximum = math.exp(float(frames[time, 0])) * scale, 1e-300
        for index in range(len(states) - 1, -1, -1):
            node, stayed = states[index], held[index]
            if index:
                label, parent = trie[node, _LABEL], trie[node, _PARENT]
                entered = blank[trie[parent, _INDEX]] + held[trie[parent, _INDEX]] * (trie[parent, _LABEL] != label)
                held[index] = (stayed + entered) * math.exp(float(frames[time, label])) * scale
            blank[index] = (blank[index] + stayed) * blank_probability
            maximum = max(maximum, blank[index] + held[index])
        scale = 1 / maximum
    probabilities = np.empty(len(nodes))
    for index in range(len(nodes)):
        probabilities[index] = blank[trie[nodes[index], _INDEX]] + held[trie[nodes[index], _INDEX]] + 1e-300
    for node in states:
        trie[node, _INDEX] = -1
    return probabilities
