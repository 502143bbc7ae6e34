"""The real SCTK, through the commands."""

import json
import os
import random
from pathlib import Path

import pytest
from commands import cli, shell, table_of
from hypothesis import given
from hypothesis import strategies as st

from espnet_ext.scoring import sclite
from espnet_ext.scoring.counts import total
from espnet_ext.scoring.metric import Metric
from espnet_ext.scoring.rover import METHODS, Voting, Words, rover, texts_of
from espnet_ext.scoring.sclite import align, pairs_of
from espnet_ext.scoring.score import oracle
from espnet_ext.scoring.tuning import grid_errors, voting_grid

CASES = Path(__file__).parent / "data/scoring"
WORDS = st.lists(st.text("aB@;*\\{}/()<>-%:,\"'_é你", min_size=1, max_size=4) | st.sampled_from(["<alt", "**", ";;"]))


def case(number, *names):
    folder = next(CASES.glob(f"{number:02d}_*"))
    return [folder / name for name in names] if names else sorted(folder.glob("hyp*"))


def score(*files):
    return json.loads(cli("score", *files, "--json").ok)


def errors(row):
    return row["sub"], row["del"], row["ins"]


def written(folder, **files):
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return [folder / name for name in files]


@pytest.mark.parametrize("number", [1, 2, 4, 8, 9])
def test_majority_voting_gives_the_reference(number):
    assert cli("rover", *case(number)).ok == case(number, "ref")[0].read_text()


def test_a_missing_utterance_is_named_and_order_does_not_matter():
    assert "spk-03" in cli("rover", *case(3)).refusal
    assert "spk-03" in cli("score", *case(3, "ref", "hyp1")).refusal
    assert "unknown utterances: spk-03" in cli("score", *case(3, "hyp1", "ref")).refusal
    assert cli("rover", *case(3, "hyp3", "hyp2")).ok == case(3, "ref")[0].read_text()


@pytest.mark.parametrize(("method", "word"), [("avgconf", "left"), ("meth1", "lift"), ("maxconf", "lift")])
def test_each_method_has_its_formula(method, word):
    confidences = case(5, "conf1", "conf2", "conf3")
    assert (
        cli("rover", *case(5), "--conf", *confidences, "--method", method, "--alpha", 0).ok
        == f"spk-01 turn {word} here\n"
    )


def test_zero_confidence():
    assert cli("rover", *case(6), "--conf", *case(6, "conf1", "conf2", "conf3")).ok == "spk-01 call me now\n"


def test_ties_go_to_the_earliest_system_and_a_word_beats_a_gap():
    assert list(table_of(cli("rover", *case(7)).ok).values()) == ["take the bus", "we are so late", "it is very cold"]
    assert table_of(cli("rover", *case(7)[::-1]).ok)["spk-01"] == "take a bus"
    assert len(cli("rover", *case(9)[:2]).ok.split()) > 2000


def test_sclite_reads_no_markup_and_keeps_its_own_costs():
    row = score(*case(10, "ref", "hyp1"))
    assert (row["utterances"], row["words"], errors(row)) == (5, 14, (2, 0, 2))
    assert errors(score(*case(12, "ref", "hyp1"))) == (0, 3, 3)


def test_characters_are_code_points_and_spaces_count_beside_a_wer():
    assert score(*case(11, "ref", "hyp1"))["cer"] == pytest.approx(100 / 14)
    row = score(*case(11, "ref", "hyp1"), "--unit", "word")
    assert (row["chars"], row["char_sub"], row["char_del"]) == (17, 1, 1)
    assert row["cer"] == pytest.approx(200 / 17)


def test_case_unicode_form_and_saving_habits_change_nothing(tmp_path):
    files = written(tmp_path, ref="b ÉCOLE Straße\na x\nA y\n", hyp="\ufeffa\tX \r\n\r\nA y\r\nb  e\u0301cole STRAẞE")
    assert score(*files)["wer"] == 0
    assert score(*files, "--case-sensitive")["sub"] == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a 0.5", "conf:1: 1 confidences for 2 words"),
        ("a 0,5 1", "conf:1: confidences must"),
        ("a nan 1", "must be"),
        ("", "lacks a"),
    ],
)
def test_bad_confidences_are_refused(tmp_path, content, cause):
    text, confidence = written(tmp_path, text="a x y\n", conf=content)
    assert cause in cli("rover", text, text, "--conf", confidence, confidence).refusal


def test_bad_text_is_refused(tmp_path):
    twice, empty, long = written(tmp_path, twice="a x\na y\n", empty="", long="a " + "x " * 30_000)
    assert "twice:2: duplicate id" in cli("score", twice, twice).refusal
    assert "no words" in cli("score", empty, empty).refusal
    assert "no utterances" in cli("rover", empty, empty).refusal
    assert "over the limit" in cli("score", long, long).refusal


@given(WORDS, WORDS)
def test_any_tokens_stay_text(first, second):
    (alignment,) = align(pairs_of({"a;(x)": " ".join(first)}, {"a;(x)": " ".join(second)}), Metric(case_sensitive=True))
    steps = list(alignment.steps())
    assert ([r for _, r, _ in steps if r], [h for _, _, h in steps if h]) == (first, second)
    assert (alignment.counts.errors == 0) == (first == second)
    one, other = ({"u": Words(words, [0.5] * len(words))} for words in (first, second))
    assert rover([one, one], Voting(), True)["u"].words == first
    assert oracle({"u": " ".join(first)}, [texts_of(other), texts_of(one)], Metric(case_sensitive=True)) == texts_of(
        one
    )


def noisy_decodes(systems, utterances=60):
    chooser = random.Random(systems)
    reference = {f"u{n}": chooser.choices("abcdefg", k=chooser.randint(0, 9)) for n in range(utterances)}

    def noisy(words):
        heard = [w for word in words for w in chooser.choice([[word]] * 6 + [[], ["x"], ["y"], [word, "x"]])]
        return Words(heard, [chooser.choice([0, 0.1, 0.3, 0.5, 1, round(chooser.random(), 6)]) for _ in heard])

    decodes = [{key: noisy(words) for key, words in reference.items()} for _ in range(systems)]
    return {key: " ".join(words) for key, words in reference.items()}, decodes


@pytest.mark.parametrize("systems", [2, 3, 4])
def test_tuning_counts_exactly_what_rover_and_sclite_give(systems):
    (reference, decodes), grid = noisy_decodes(systems), voting_grid(METHODS, 6)[::2]
    real = [total(a.counts for a in align(pairs_of(reference, texts_of(rover(decodes, v))))).errors for v in grid]
    assert grid_errors(reference, decodes, grid) == real
    assert len(set(real)) > 3


@pytest.mark.parametrize("metric", [Metric(), Metric().character_metric])
def test_a_large_set_is_scored_in_parts_with_the_same_alignments(tmp_path, monkeypatch, metric):
    reference, (decode, _) = noisy_decodes(2)
    pairs, report = pairs_of(reference, texts_of(decode)), tmp_path / "result.txt"
    whole = list(align(pairs, metric, report=report))
    assert report.read_text().count("Sum/Avg") == 1
    monkeypatch.setattr(sclite, "_TOKENS_A_REPORT", 100)
    assert list(align(pairs, metric, report=report)) == whole
    assert report.read_text().count("Sum/Avg") > 3
    assert report.read_text().count("\nid: ") == len(pairs)


def test_published_counts_on_librispeech_test_other(tmp_path):
    if not os.environ.get("HYPOTHESES"):
        pytest.skip("set HYPOTHESES to the test-other output of facebookresearch/fbai-speech, as Kaldi text")
    folder = Path(os.environ["HYPOTHESES"])
    (tmp_path / "rover").write_text(cli("rover", *(folder / name for name in ("b2", "s2", "b1"))).ok)
    report = score(folder / "ref", *(folder / name for name in ("b1", "b2", "s2", "s5")), tmp_path / "rover")
    published = [(3903, 563, 563), (2820, 568, 459), (3462, 542, 500), (2225, 496, 344), (3628, 524, 541)]
    assert [errors(row) for row in report["systems"]] == published
    assert len(report["comparisons"]) == 10


@pytest.mark.parametrize("arguments", [["--help"], ["score", *case(12, "ref", "hyp1")], ["rover", *case(1)]])
def test_quick_commands_do_not_import_torch(arguments):
    imports = shell("espnet-ext", *arguments, PYTHONPROFILEIMPORTTIME=1).err
    assert "espnet_ext.cli" in imports
    assert "torch" not in imports
