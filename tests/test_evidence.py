"""`search.min_evidence`: its calibration, both searches, and the reports of what it suppresses."""

import json

import numpy as np
import pytest
import torch
from commands import cli
from decoding import VIEW, VOCABULARY, build_model

from espnet_ext import Speech2Text
from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.data.table import read_table
from espnet_ext.decoder.best_path import ctc_greedy_search
from espnet_ext.decoder.evidence import calibrate_min_evidence, is_non_speech_by_consensus
from espnet_ext.decoder.examples import Heard
from espnet_ext.decoder.options import SearchOptions
from espnet_ext.decoder.recognition import Decoder
from espnet_ext.decoder.stored import save_decoder
from espnet_ext.inference.pack import find_pack


def test_the_threshold_is_below_the_dev_margins_and_ignores_all_blank_paths():
    margins = np.linspace(4, 20, 200).tolist()
    threshold = calibrate_min_evidence(margins)
    assert 0 < threshold < 0.6 * min(margins)
    assert calibrate_min_evidence(margins + [0.0] * 50) == threshold
    assert calibrate_min_evidence([margin / 10 for margin in margins]) == pytest.approx(threshold / 10, abs=0.01)
    assert calibrate_min_evidence([16.0, 20.0]) == calibrate_min_evidence([160.0, 200.0]) < 4
    assert calibrate_min_evidence([0.0]) == calibrate_min_evidence([]) == 0


def make_log_probs(labels, margin):
    """One frame for each label, which beats the blank by `margin` nats, and a final blank frame."""
    logits = torch.full((len(labels) + 1, 6), -30.0)
    logits[:, 0] = 0
    logits[range(len(labels)), labels] = float(margin)
    return logits.log_softmax(1).numpy()


@pytest.mark.parametrize(
    ("label_sequences", "margin", "expected"),
    [
        ([[1], [2], []], 4, True),
        ([[1, 2], [3], [1, 2]], 4, True),
        ([[1, 2], [3, 2], [2]], 1, False),
        ([[1], [2], [3]], 9, False),
        ([[1]], 1, False),
    ],
)
def test_consensus_needs_both_disagreement_and_a_low_margin(label_sequences, margin, expected):
    streams = [make_log_probs(labels, margin) for labels in label_sequences]
    assert is_non_speech_by_consensus(streams, list(map(ctc_greedy_search, streams))) is expected


def test_min_evidence_is_auto_or_a_non_negative_number():
    assert SearchOptions.parse({"min_evidence": "AUTO"}, "search") == SearchOptions()
    for invalid in (-1, True, "dev"):
        with pytest.raises(UserError, match="min_evidence"):
            SearchOptions.parse({"min_evidence": invalid}, "search")


@pytest.mark.parametrize("ctc_weight", [0, 0.5])
def test_both_searches_suppress_exactly_the_utterances_below_the_threshold(llms, tmp_path, ctc_weight):
    model, options = build_model(llms["qwen2"], draft={"width": 8, "layers": 1})
    model.speech.table.normal_()
    metadata = {"llm": find_checkpoint(llms["qwen2"], LLM_FILES).record(), "options": options.plain()}
    metadata |= {"blocks": VOCABULARY.blocks, "upper_case": False, "tokens_per_second": 4, "usual_seconds": 5}
    ids = {"output_ids": model.output_ids, "symbols": torch.from_numpy(model.spelling.symbols)}
    save_decoder(tmp_path, metadata, model.adapter, model.speech.exported() | ids)
    decoder, rng = Decoder(tmp_path, Compute.choose("cpu", "fp32")), np.random.default_rng(0)
    utterances = [Heard({"a": rng.integers(0, 50, 3)}, 0.2) for _ in range(6)]
    margins = decoder.compute_blank_margins([VIEW], utterances)
    search, threshold = SearchOptions(ctc_weight=ctc_weight, rivals=2), float(np.median(margins))
    ungated, gated = (dict(decoder.recognise([VIEW], utterances, search.with_min_evidence(t))) for t in (0, threshold))
    assert [gated[index].suppressed for index in range(6)] == [margin < threshold for margin in margins]
    assert sum(hypothesis.suppressed for hypothesis in gated.values()) == 3
    for index, hypothesis in gated.items():
        assert not ungated[index].suppressed
        assert hypothesis.words == ([] if hypothesis.suppressed else ungated[index].words)


def test_the_dev_set_gives_each_view_a_threshold_that_the_pack_keeps(built):
    _, index = find_pack(built.pack)
    for view in "abc":
        applied = json.loads((built.exp / f"multiview/decode/{view}/test/min_evidence.json").read_text())
        assert index.get_search_options(view).min_evidence == applied["min_evidence"] > 0
        assert built.results()["multiview", view, "dev"]["suppressed"] == 0
    assert "search.min_evidence of multiview is" in built.output.out


def test_an_explicit_threshold_holds_and_every_suppressed_utterance_is_reported(recipe):
    recipe.run("search.min_evidence=1000")
    for view in ("a", "rover"):
        row = recipe.results()["multiview", view, "test"]
        assert (row["suppressed"], row["suppressed_words"], row["del"]) == (10, 22, 22)
    assert "multiview/rover suppressed 10 of 10 utterances" in (recipe.exp / "RESULTS.md").read_text()
    paths = read_table(recipe.folder / "data/test/wav.scp")
    assert (recipe.exp / "multiview/decode/a/test/suppressed").read_text().split() == sorted(paths)
    result = cli("transcribe", recipe.pack, paths["u74"], "--view", "rover", "--format", "jsonl")
    assert [segment["suppressed"] for segment in json.loads(result.ok)["segments"]] == [True]
    assert "u74: suppressed as non-speech: 0.0-" in result.err


def test_a_pack_without_thresholds_suppresses_by_consensus(recipe, monkeypatch):
    index, path = json.loads((recipe.pack / "pack.json").read_text()), recipe.folder / "data/test/wav.scp"
    clip = read_table(path)["u74"]
    expected_words = Speech2Text.from_pretrained(recipe.pack, "rover")(clip).words
    monkeypatch.setattr("espnet_ext.inference.speech2text.is_non_speech_by_consensus", lambda streams, paths: True)
    assert Speech2Text.from_pretrained(recipe.pack, "rover")(clip).words == expected_words != []
    del index["min_evidence"]
    index["search"]["min_evidence"] = 0.0
    (recipe.pack / "pack.json").write_text(json.dumps(index | {"format": 2}))
    transcript = Speech2Text.from_pretrained(recipe.pack, "rover")(clip)
    assert (transcript.words, len(transcript.suppressed_segments)) == ([], 1)
    assert Speech2Text.from_pretrained(recipe.pack, "a")(clip).words
