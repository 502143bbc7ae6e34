"""Scoring and ROVER by word, character and mixed token, and case folding by language."""

import json
import random
import re
from types import SimpleNamespace

import pytest
from commands import cli
from hypothesis import given
from hypothesis import strategies as st

from espnet_ext.common.errors import UserError
from espnet_ext.inference.formats import FORMATS
from espnet_ext.recipe.config import ScoringOptions
from espnet_ext.scoring.counts import total
from espnet_ext.scoring.metric import Metric, detect_unit
from espnet_ext.scoring.rover import Voting, Words, rover, texts_of
from espnet_ext.scoring.sclite import pairs_of
from espnet_ext.scoring.score import count_errors, oracle
from espnet_ext.scoring.sctk import run_sctk
from espnet_ext.scoring.tuning import grid_errors, voting_grid


@pytest.fixture
def write_texts(tmp_path):
    def write_files(*texts):
        for index, text in enumerate(texts):
            (tmp_path / str(index)).write_text(f"u1 {text}\n")
        return [tmp_path / str(index) for index in range(len(texts))]

    return write_files


@pytest.mark.parametrize(
    ("reference", "hypothesis", "options", "expected_wer"),
    [
        ("in Maßen", "in Massen", [], 50),
        ("İzmir IŞIK", "izmir ışık", ["--language", "tr"], 0),
        ("İzmir IŞIK", "izmir ışık", ["--language", "TR-tr"], 0),
        ("SIK", "sik", ["--language", "tr"], 100),
        ("SIK", "sik", [], 0),
        ("ΟΔΟΣ", "οδος", [], 0),
    ],
)
def test_case_folding(write_texts, reference, hypothesis, options, expected_wer):
    row = json.loads(cli("score", *write_texts(reference, hypothesis), "--json", *options).ok)
    assert (row["wer"], row["cer"] == 0) == (expected_wer, expected_wer == 0)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "unit", "expected"),
    [
        ("今天 天气 很 好", "今天天气很好", "auto", ("char", 6, 0, 6, 0)),
        ("今天 天气 很 好", "今天天气很好", "word", ("word", 4, 100, 9, 100 / 3)),
        ("我用 iPhone 打电话", "我用ipad打电话", "auto", ("mixed", 6, 100 / 6, 11, 400 / 11)),
        ("ab cd", "abcx", "CHAR", ("char", 4, 25, 4, 25)),
        ("ខ្មែរ\u200bល្អ", "ខ្មែរល្អ", "auto", ("char", 8, 0, 8, 0)),
    ],
)
def test_the_unit_selects_what_is_counted(write_texts, reference, hypothesis, unit, expected):
    row = json.loads(cli("score", *write_texts(reference, hypothesis), "--json", "--unit", unit).ok)
    assert tuple(row[key] for key in ("unit", "words", "wer", "chars", "cer")) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected_unit"),
    [
        ("2024年のコーヒー。", "char"),
        ("วันนี้อากาศดี", "char"),
        ("오늘 날씨 좋다", "word"),
        ("col·legi नमस्ते", "word"),
        ("we went to 北京 " + "and back " * 30, "word"),
        ("这个 project 的 deadline", "mixed"),
        ("", "word"),
    ],
)
def test_unit_detection(text, expected_unit):
    assert detect_unit([text]) == expected_unit


@pytest.mark.parametrize(("unit", "sclite_options"), [("char", ["-c"]), ("mixed", ["-c", "NOASCII"])])
def test_counts_equal_those_of_sclites_own_character_modes(tmp_path, unit, sclite_options):
    rng, pieces = random.Random(0), [*"今天气很好", " ", " ok ", " app "]
    texts = [{f"s-{index}": "".join(rng.choices(pieces, k=12)) for index in range(30)} for _ in range(2)]
    for name, table in zip("rh", texts, strict=True):
        (tmp_path / name).write_text("".join(f"{text} ({key})\n" for key, text in table.items()))
    inputs = ["-r", "r", "trn", "-h", "h", "trn", "-i", "rm", "-e", "utf-8"]
    report = run_sctk("sclite", [*inputs, *sclite_options, "-o", "rsum", "stdout"], tmp_path)
    _, length, _, *errors, _, _ = map(int, re.findall(r"\d+", re.search(r"\| *Sum .*", report)[0]))
    counts = total(count_errors(pairs_of(*texts), Metric(unit)).values())
    assert [counts.words, counts.substitutions, counts.deletions, counts.insertions] == [length, *errors]


@pytest.mark.parametrize(
    ("hypotheses", "options", "expected"),
    [
        (["金天天气很好", "今天天汽很好", "今天天气很号"], [], "今天天气很好"),
        (["金天 天气 很 好", "今天 天汽 很 好", "今天天气很号"], [], "今天 天气 很 好"),
        (["金天天气很好", "今天天汽很好", "今天天气很号"], ["--unit", "word"], "金天天气很好"),
        (["我用 ipad pro 打电话", "我有 iPhone pro 打电话", "我用iphone pro大电话"], [], "我用 iPhone pro 打电话"),
        (["ılık", "ISIK", "ısık"], ["--language", "tr"], "ISIK"),
    ],
)
def test_rover_votes_in_the_unit_and_keeps_the_spacing(write_texts, hypotheses, options, expected):
    assert cli("rover", *write_texts(*hypotheses), *options).ok == f"u1 {expected}\n"


@given(st.lists(st.text("aB今天ก้@", min_size=1, max_size=4), max_size=8), st.sampled_from(["char", "mixed"]))
def test_unanimous_hypotheses_are_reproduced(words, unit):
    decode = {"u": Words(words, [0.5] * len(words))}
    combined = rover([decode] * 3, Voting(unit=unit), case_sensitive=True)["u"]
    assert (combined.words, len(combined.confidences)) == (words, len(words))


@pytest.mark.parametrize("unit", ["char", "mixed"])
def test_tuning_and_the_oracle_use_the_unit(unit):
    rng, metric, pieces = random.Random(0), Metric(unit), [*"今天气很好", " ok "]
    reference = {f"u{index}": rng.choices(pieces, k=300 if index == 0 else 8) for index in range(20)}

    def corrupt_text(tokens):
        words = "".join(rng.choice([token] * 5 + ["", "错", " no "]) for token in tokens).split()
        return Words(words, [round(rng.random(), 6) for _ in words])

    decodes = [{key: corrupt_text(tokens) for key, tokens in reference.items()} for _ in range(3)]
    reference = {key: "".join(tokens) for key, tokens in reference.items()}
    grid = voting_grid(["avgconf"], 2, metric)
    outputs = [texts_of(rover(decodes, voting)) for voting in grid]
    expected = [total(count_errors(pairs_of(reference, output), metric).values()).errors for output in outputs]
    assert grid_errors(reference, decodes, grid, metric) == expected
    assert len(set(expected)) > 1
    assert oracle({"u": "今天很好"}, [{"u": "金田很好"}, {"u": "今天很号"}], metric) == {"u": "今天很号"}


def test_languages_are_validated(write_texts):
    assert "ISO 639" in cli("score", *write_texts("a", "a"), "--language", "12").refusal
    assert ScoringOptions.parse({"language": False}, "conf").language == "no"
    with pytest.raises(UserError, match="conf: language: .*ISO 639"):
        ScoringOptions.parse({"language": "12"}, "conf")


@pytest.mark.parametrize(
    ("utterance_id", "text", "expected_id"),
    [("take_(1)", "a b c", "take_%281%29"), ("s_1", "** b c", "s_1"), ("s_1", ";;a { c", "s_1")],
)
def test_sclite_reads_the_whole_id_and_all_words_of_trn_output(tmp_path, utterance_id, text, expected_id):
    (line,) = FORMATS["trn"](utterance_id, SimpleNamespace(text=text))
    (tmp_path / "h").write_text(line + "\n")
    report = run_sctk("sclite", ["-r", "h", "trn", "-h", "h", "trn", "-i", "rm", "-o", "pralign", "stdout"], tmp_path)
    assert f"id: ({expected_id})" in report
    assert "(#C #S #D #I) 3 0 0 0" in report
