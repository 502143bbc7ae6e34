"""An utterance's CTC posteriors as a confusion network: a sequence of slots, each with alternative label sequences.

The utterance is cut where every stream is sure of the same label. CTC's frames are independent, so the slots are
too, and a few alternatives in each cover far more sentences than an n-best list could.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from espnet_ext.data.sequences import Ints
from espnet_ext.decoder.best_path import BestPath, Labels, LogProbs
from espnet_ext.decoder.prefix_search import search_slots

Slot = dict[Labels, float]  # Log probabilities, less that of the best, in descending order.

_BOUNDARY_ERROR_THRESHOLD = 0.02


def build_confusion_network(
    streams: Sequence[LogProbs], paths: Sequence[BestPath], is_boundary: NDArray[np.bool_], nbest_per_slot: int
) -> list[Slot]:
    """Each stream proposes `nbest_per_slot` alternatives for each slot, and scores those of all streams.

    Args:
        streams: log probabilities of one utterance. Their frames need not line up.
        paths: the best path of each stream.
        is_boundary: (classes,), whether a slot may end after the class.
    """
    first_frames = np.cumsum([0, *map(len, streams)])
    edges = [
        first + np.concatenate([[0], stops, [len(stream)]])
        for first, stream, stops in zip(first_frames, streams, _find_cuts(paths, is_boundary), strict=False)
    ]
    labels, label_ends, scores, slot_ends = search_slots(np.concatenate(streams), np.array(edges), nbest_per_slot)
    alternatives = [tuple(labels[start:stop]) for start, stop in pairwise(label_ends)]
    return [dict(zip(alternatives[a:b], scores[a:b], strict=True)) for a, b in pairwise(slot_ends)]


def _find_cuts(paths: Sequence[BestPath], is_boundary: NDArray[np.bool_]) -> Ints:
    """(streams, cuts): the frames at which slots meet."""
    first_labels = paths[0].labels.tolist()
    stops = np.full((len(paths), len(first_labels)), -1)  # By span of the first path.
    for row, path in zip(stops, paths, strict=True):
        log_error = path.sum_by_span(np.log(np.maximum(1 - np.exp(path.log_probs), 1e-30)))
        is_sure = is_boundary[path.labels] & (log_error < np.log(_BOUNDARY_ERROR_THRESHOLD))
        sure_stops, labels = np.where(is_sure, path.stops, -1), path.labels.tolist()
        blocks: Sequence[tuple[int, int, int]] = [(0, 0, len(labels))]
        if labels != first_labels:
            blocks = SequenceMatcher(None, first_labels, labels, autojunk=False).get_matching_blocks()
        for first_start, start, size in blocks:
            if size > 2:  # With both neighbours equal, it is the same position and not only the same label.
                row[first_start + 1 : first_start + size - 1] = sure_stops[start + 1 : start + size - 1]
    return stops[:, (stops >= 0).all(0)]
