"""Tells speech from noise by the CTC blank margin. Importing this does not import torch."""

from collections.abc import Iterable, Sequence

import numpy as np

from espnet_ext.decoder.best_path import BestPath, LogProbs, compute_blank_margin

MAX_CALIBRATION_UTTERANCES = 500
_DEV_QUANTILE, _DEV_MARGIN_FRACTION = 0.01, 0.5
_MAX_THRESHOLD = 3.0  # An easy dev set has margins that hard speech does not reach.
_UNCALIBRATED_MIN_MARGIN = 5.0


def calibrate_min_evidence(dev_margins: Iterable[float]) -> float:
    """A threshold well below the dev set's lowest margins, since noisy or out-of-domain speech has lower ones.

    A margin of 0 is an all-blank best path, which says nothing about speech.
    """
    margins = [margin for margin in dev_margins if margin > 0]
    if not margins:
        return 0.0
    return min(_MAX_THRESHOLD, round(_DEV_MARGIN_FRACTION * float(np.quantile(margins, _DEV_QUANTILE)), 2))


def is_non_speech_by_consensus(streams: Sequence[LogProbs], paths: Sequence[BestPath]) -> bool:
    """For a model with no calibrated threshold: several streams share no label, and their mean margin is low."""
    if len(paths) < 2 or set.intersection(*(set(path.labels.tolist()) for path in paths)):
        return False
    margins = [compute_blank_margin([stream], [path]) for stream, path in zip(streams, paths, strict=True)]
    return sum(margins) / len(margins) < _UNCALIBRATED_MIN_MARGIN
