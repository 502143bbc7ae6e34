"""The permutation test keeps its level, and intervals their coverage, on small sets with few errors."""

import json
from itertools import product

import numpy as np
import pytest
from commands import cli
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from espnet_ext.recipe.report.table import interval_text
from espnet_ext.scoring.counts import Counts
from espnet_ext.scoring.significance import compute_interval, compute_p_value

WORDS_PER_UTTERANCE = 8


def build_counts(errors):
    return {str(index): Counts(WORDS_PER_UTTERANCE, insertions=int(count)) for index, count in enumerate(errors)}


def sample_errors(rng, utterance_count, error_rate, burst_mean):
    """Errors come in bursts of geometric length, at an expected `error_rate` for each word."""
    burst_counts = rng.poisson(error_rate * WORDS_PER_UTTERANCE / burst_mean, utterance_count)
    return burst_counts + rng.negative_binomial(np.maximum(burst_counts, 1), 1 / burst_mean) * (burst_counts > 0)


def test_two_differing_utterances_give_one_half(tmp_path):
    lines = [f"u{index} open the window now" for index in range(40)]
    (tmp_path / "ref").write_text("\n".join(lines))
    (tmp_path / "hyp").write_text("\n".join(["u0 open a window now", "u1 open a widow now", *lines[2:]]))
    files = [tmp_path / name for name in ("ref", "ref", "hyp")]
    assert json.loads(cli("score", *files, "--json").ok)["comparisons"][0]["p"] == 0.5
    assert "0.0 to 7.5" in cli("score", *files).ok


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=9))
def test_p_equals_the_enumeration_of_all_swaps(error_pairs):
    first, second = np.array(error_pairs).T
    sums = np.array(list(product([1, -1], repeat=len(first)))) @ (first - second)
    expected = np.mean(abs(sums) >= abs((first - second).sum()))
    assert compute_p_value(build_counts(first), build_counts(second)) == pytest.approx(expected)


def test_p_equals_the_sign_test_on_a_large_set():
    errors = np.arange(20_000) < 9_800
    assert compute_p_value(build_counts(errors), build_counts(~errors)) == pytest.approx(
        binomtest(9_800, 20_000).pvalue
    )
    assert 0 < compute_p_value(build_counts([1] * 500), build_counts([0] * 500)) < 1e-15


@pytest.mark.parametrize(
    ("utterance_count", "error_rate", "burst_mean"), [(5, 0.3, 1), (20, 0.02, 3), (40, 0.005, 1), (130, 0.05, 3)]
)
def test_level_and_coverage_hold_in_simulation(utterance_count, error_rate, burst_mean):
    rng, p_values, is_covered = np.random.default_rng(0), [], []
    for _ in range(600):
        first, second = (build_counts(sample_errors(rng, utterance_count, error_rate, burst_mean)) for _ in range(2))
        p_values.append(compute_p_value(first, second))
        low, high = compute_interval(list(first.values()))
        is_covered.append(low <= 100 * error_rate <= high)
    # Each bound is the nominal value plus two standard errors of 600 trials.
    assert np.mean(np.array(p_values) < 0.01) <= 0.018
    assert np.mean(np.array(p_values) < 0.05) <= 0.068
    assert np.mean(is_covered) >= 0.932


def test_the_test_detects_a_better_system():
    rng = np.random.default_rng(0)
    trials = [[build_counts(sample_errors(rng, 130, rate, 1)) for rate in (0.02, 0.05)] for _ in range(100)]
    assert sum(compute_p_value(*trial) < 0.05 for trial in trials) > 85


def test_the_interval_is_close_to_the_binomial_one_for_one_word_utterances():
    expected = [100 * limit for limit in binomtest(100, 1000).proportion_ci()]
    assert compute_interval([Counts(1, 1)] * 100 + [Counts(1)] * 900) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "utterances", [[Counts(5)] * 40, [Counts(30)] * 20_000, [Counts(5, 5)] * 40, [Counts(5, 1)] * 40]
)
def test_an_interval_has_a_width_without_sample_variance(utterances):
    low, high = map(float, interval_text(compute_interval(utterances)).split(" to "))
    assert low <= utterances[0].rate < high


def test_there_is_no_interval_without_enough_data():
    assert compute_interval([Counts(5, 1)] * 4) is compute_interval([Counts(insertions=1)] * 9) is None
