"""Long transcripts are scored and combined in segments, and those past the limits are refused at once."""

import json
import os
import random
import time

import pytest
from commands import cli
from hypothesis import given
from hypothesis import strategies as st

from espnet_ext.scoring import rover as rover_module
from espnet_ext.scoring import sclite
from espnet_ext.scoring.metric import MAX_CHARACTERS, MAX_WORDS
from espnet_ext.scoring.rover import Voting, Words, rover
from espnet_ext.scoring.sclite import align, pairs_of
from espnet_ext.scoring.segmentation import split_at_agreement


def sample_words(count, seed=0):
    rng = random.Random(seed)
    return [f"w{rng.randrange(1000):03d}" for _ in range(count)]


def corrupt_words(words, seed):
    rng = random.Random(seed)
    return [output for word in words for output in rng.choice([[word]] * 20 + [[], ["x"], [word, "y"]])]


def combine_words(hypotheses):
    return rover([{"u": Words(words, [1.0] * len(words))} for words in hypotheses], Voting())["u"].words


def get_cpu_seconds():
    return sum(os.times()[:4])


@given(st.lists(st.text("abc", max_size=60), min_size=2, max_size=4), st.integers(2, 10))
def test_segments_cover_every_token_once_and_are_bounded(sequences, max_length):
    segments = list(split_at_agreement(sequences, max_length))
    assert [
        "".join(sequence[spans[index]] for spans in segments) for index, sequence in enumerate(sequences)
    ] == sequences
    for spans in segments:
        second_longest, longest = sorted(span.stop - span.start for span in spans)[-2:]
        assert second_longest * longest <= max_length**2


@pytest.mark.parametrize("defect", ["none", "gap", "loop"])
def test_segmented_scoring_equals_sclite_on_the_whole_utterance(monkeypatch, defect):
    reference = sample_words(800)
    hypothesis = corrupt_words(reference, 1)
    hypothesis[300:500] = {"none": hypothesis[300:500], "gap": [], "loop": ["so", "on"] * 200}[defect]
    pairs = pairs_of({"a": "", "u": " ".join(reference), "z": "b"}, {"a": "", "u": " ".join(hypothesis), "z": "c"})
    expected = [alignment.counts for alignment in align(pairs)]
    monkeypatch.setattr(sclite, "_MAX_SEGMENT_LENGTH", 100)
    assert [alignment.counts for alignment in align(pairs)] == expected


def test_segmented_voting_equals_rover_on_the_whole_utterance(monkeypatch):
    hypotheses = [corrupt_words(sample_words(600), seed) for seed in range(3)]
    segmented = combine_words(hypotheses)
    monkeypatch.setattr(rover_module, "_SEGMENT_TOKEN_BUDGET", 10_000)
    assert segmented == combine_words(hypotheses)


@pytest.mark.parametrize("outlier", [[], ["loop"] * 6000, sample_words(400, 1)], ids=["empty", "loop", "unrelated"])
def test_two_equal_hypotheses_outvote_an_outlier(outlier):
    words = sample_words(400)
    assert combine_words([outlier, words, words]) == words


@pytest.mark.slow
def test_an_hour_is_scored_and_combined_within_a_minute(tmp_path):
    reference = sample_words(10_000)
    files = [tmp_path / name for name in ("ref", "a", "b", "c")]
    for offset, file in enumerate(files):
        words = ("oops" if offset and index % 10 == 3 * offset else word for index, word in enumerate(reference))
        file.write_text(f"u {' '.join(words)}\n")
    start = get_cpu_seconds()
    row = json.loads(cli("score", *files[:2], "--json").ok)
    assert cli("rover", *files[1:]).ok == files[0].read_text()
    assert get_cpu_seconds() - start < 60
    assert (row["words"], row["wer"], row["chars"], row["char_sub"]) == (10_000, 10, 49_999, 4_000)


@pytest.mark.parametrize("command", ["score", "rover"])
@pytest.mark.parametrize("text", ["x " * (MAX_WORDS + 1), "字" * (MAX_CHARACTERS + 1)], ids=["words", "characters"])
def test_input_past_a_limit_is_refused_before_any_work(tmp_path, command, text):
    valid, oversized = tmp_path / "valid", tmp_path / "oversized"
    valid.write_text(f"a {'x ' * MAX_WORDS}\nz x\n")
    oversized.write_text(f"a x\nz {text}\n")
    start = time.process_time()
    assert "oversized: z has" in cli(command, valid, valid, oversized).refusal
    assert time.process_time() - start < 1
