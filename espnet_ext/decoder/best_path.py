"""CTC greedy search, and what it says about an utterance. Log probabilities are (frames, classes); class 0 is blank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from espnet_ext.data.sequences import Ints

LogProbs = NDArray[np.float32]
Labels = tuple[int, ...]


class BestPath(NamedTuple):
    """The spans of frames that share a label other than the blank."""

    labels: Ints  # (spans,)
    stops: Ints  # (spans,): the frame after each span.
    frames: Ints  # The frames of all spans, in order.
    span_ids: Ints  # The span of each of `frames`.
    log_probs: LogProbs  # The label's log probability at each of `frames`.

    def get_peak_frames(self) -> Ints:
        """The frame of each span at which its label is most probable."""
        order = np.lexsort((-self.log_probs, self.span_ids))
        return self.frames[order[np.searchsorted(self.span_ids, np.arange(len(self.labels)))]]

    def sum_by_span(self, values: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.bincount(self.span_ids, values, len(self.labels)).astype(np.float64)


def ctc_greedy_search(log_probs: LogProbs) -> BestPath:
    labels = log_probs.argmax(1)
    frames, bordered = np.flatnonzero(labels), np.concatenate([[0], labels, [0]])
    is_first, is_last = bordered[frames] != labels[frames], bordered[frames + 2] != labels[frames]
    span_ids = is_first.cumsum() - 1
    return BestPath(labels[frames[is_first]], frames[is_last] + 1, frames, span_ids, log_probs[frames, labels[frames]])


def compute_blank_margin(streams: Sequence[LogProbs], paths: Sequence[BestPath]) -> float:
    """By how many nats, on average, a label on the streams' best paths beats the blank. Noise gives little."""
    margins = [path.log_probs - stream[path.frames, 0] for stream, path in zip(streams, paths, strict=True)]
    return float(sum(margin.sum(dtype=float) for margin in margins)) / max(1, sum(len(path.labels) for path in paths))
