"""Confidence intervals and a paired test for error rates, both valid for small sets with few errors."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincinv, gammaln, ndtri, stdtrit

from espnet_ext.common.errors import UserError
from espnet_ext.scoring.counts import Counts

_TAIL_PROBABILITY = 0.025
_MIN_UTTERANCES = 5
_NEGLIGIBLE_PROBABILITY = 1e-30
_MIN_P_VALUE = 1e-20


def compute_interval(utterances: Sequence[Counts]) -> tuple[float, float] | None:
    """The 95% interval of the error rate in %, or None without reference tokens or with too few utterances.

    It is the gamma interval of Fay and Feuer for the total of errors, with the variance between utterances.
    """
    errors, lengths = np.array([(counts.errors, counts.words) for counts in utterances], float).reshape(-1, 2).T
    utterance_count, error_count, token_count = len(errors), errors.sum(), lengths.sum()
    if utterance_count < _MIN_UTTERANCES or not token_count:
        return None
    rate = error_count / token_count
    residuals = errors - rate * lengths
    degrees_of_freedom = utterance_count - 1
    # The sample variance of a few errors can be 0, so that of independent errors is its lower bound.
    variance = max(
        residuals @ residuals * utterance_count / degrees_of_freedom, error_count * (1 - rate), min(1, error_count)
    )
    variance *= (stdtrit(degrees_of_freedom, _TAIL_PROBABILITY) / ndtri(_TAIL_PROBABILITY)) ** 2
    low = _compute_gamma_quantile(error_count, variance, _TAIL_PROBABILITY) if error_count else 0.0
    # The upper limit allows for one more utterance like the worst, and for utterances that fail entirely: by the
    # rule of three, a sample can miss those if they are up to 3 / utterance_count of the population.
    burst = max(1.0, residuals.max())
    high = _compute_gamma_quantile(error_count + burst, variance + burst**2, 1 - _TAIL_PROBABILITY)
    return float(100 * low / token_count), float(100 * max(high / token_count, 3 / utterance_count))


def _compute_gamma_quantile(mean: float, variance: float, probability: float) -> float:
    return float(gammaincinv(mean**2 / variance, probability) * variance / mean)


def compute_p_value(first: Mapping[str, Counts], second: Mapping[str, Counts]) -> float:
    """The two-sided p of the exact paired permutation test, which swaps the systems' errors within utterances."""
    if first.keys() != second.keys():
        raise UserError("the permutation test needs the same utterances from both systems")
    differences = [counts.errors - second[utterance_id].errors for utterance_id, counts in first.items()]
    # The null distribution of the sum of the positive differences: probabilities[i] is that of the sum `offset + i`.
    probabilities, offset = np.ones(1), 0
    for magnitude, count in sorted(Counter(abs(value) for value in differences if value).items()):
        successes = np.arange(count + 1)
        log_weights = -gammaln(successes + 1) - gammaln(count - successes + 1)
        weights = np.exp(log_weights - log_weights.max())
        binomial, min_successes = _trim_tails(weights / weights.sum())
        convolved = np.zeros(len(probabilities) + magnitude * (len(binomial) - 1))
        for index, weight in enumerate(binomial):
            convolved[index * magnitude :][: len(probabilities)] += weight * probabilities
        probabilities, trimmed_count = _trim_tails(convolved)
        offset += magnitude * min_successes + trimmed_count
    statistic = (sum(map(abs, differences)) - abs(sum(differences))) // 2
    lower_tail = probabilities[: max(0, statistic - offset + 1)].sum()
    return float(f"{np.clip(2 * lower_tail, _MIN_P_VALUE, 1):.10g}")


def _trim_tails(probabilities: NDArray[np.float64]) -> tuple[NDArray[np.float64], int]:
    """The distribution without its negligible tails, and the index at which it now starts."""
    start, last = np.flatnonzero(probabilities > _NEGLIGIBLE_PROBABILITY)[[0, -1]]
    return probabilities[start : last + 1], int(start)
