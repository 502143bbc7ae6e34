"""`transcribe`, `tokenize` and the Python classes, on a packed model."""

import json
import shutil

import kaldiio
import numpy as np
import pytest
import soundfile
import soxr
import torch
from commands import cli, table_of
from hypothesis import given
from hypothesis import strategies as st
from tone_recipe import PITCHES, say

from espnet_ext import Speech2Text, Speech2Units
from espnet_ext.common.errors import UserError
from espnet_ext.data.table import read_table
from espnet_ext.inference.cutting import cut_at_pauses
from espnet_ext.inference.pack import pack_digests


@pytest.fixture
def pack(built, tmp_path):
    return shutil.copytree(built.pack, tmp_path / "moved pack")


@pytest.fixture
def clips(built):
    return list(read_table(built.folder / "data/test/wav.scp").values())


@pytest.mark.parametrize("view", ["a", "b", "c", "rover"])
def test_transcribe_gives_the_recipes_own_hypotheses(built, pack, clips, view):
    wanted = (built.exp / f"multiview/decode/{view}/test/text").read_text()
    for inputs in (clips, [built.folder / "data/test"], [built.folder / "data/test/wav.scp"]):
        assert cli("transcribe", pack, *inputs, "--view", view).ok == wanted


def test_python_takes_paths_and_arrays_singly_or_in_batches(built, pack, clips):
    model, wave = Speech2Text.from_pretrained(pack, view="a"), soundfile.read(clips[0], dtype="int16")[0]
    first = model(clips[0])
    stored = read_table(built.exp / "multiview/decode/a/test/confidence")["u74"]
    assert first.confidences == pytest.approx(list(map(float, stored.split())), abs=1e-5)
    forms = [wave, torch.from_numpy(wave / 32768)[None], np.stack([0 * wave, wave], 1)]
    assert [result.words for result in model(forms)] == [first.words] * 3
    assert model(soxr.resample(wave, 16000, 44100), sample_rate=44100).text == first.text
    assert (model(np.zeros(16000)).words, model([])) == ([], [])
    with pytest.raises(UserError, match="no such file"):
        model("absent.wav")


def test_units_are_the_recipes_in_every_form(built, pack, clips, tmp_path):
    stored = built.folder / "dump/units/b/test"
    text = cli("export-units", stored).ok
    units = {key: list(map(int, row.split())) for key, row in table_of(text).items()}
    assert cli("tokenize", pack, *clips, "--view", "b").ok == text
    assert Speech2Units.from_pretrained(pack, "b")(clips[0]).tolist() == units["u74"]
    characters = table_of(cli("export-units", stored, "--format", "asr2").ok)
    assert {key: [ord(c) - 0x4E00 for c in row] for key, row in characters.items()} == units
    assert cli("tokenize", pack, *clips, "--view", "b", "--ark", tmp_path / "u.ark").status == 0
    assert {key: row.tolist() for key, row in kaldiio.load_scp(str(tmp_path / "u.scp")).items()} == units
    assert "choose a view from a, b, c" in cli("tokenize", pack, *clips).refusal


def test_output_formats_agree(pack, clips):
    text, trn, ctm, line = (
        cli("transcribe", pack, clips[0], "--format", f).ok for f in ("text", "trn", "ctm", "jsonl")
    )
    record = json.loads(line)
    assert (text, trn) == (f"u74 {record['text']}\n", f"{record['text']} (u74)\n")
    rows = [row.split() for row in ctm.splitlines()]
    assert [(row[4], float(row[5])) for row in rows] == list(zip(record["words"], record["confidences"], strict=True))
    assert float(rows[-1][2]) + float(rows[-1][3]) == pytest.approx(soundfile.info(clips[0]).duration, abs=0.002)


def test_a_bad_file_is_named_and_the_rest_are_done(pack, clips, tmp_path):
    (tmp_path / "junk.wav").write_text("junk")
    piped = shutil.copy(clips[1], tmp_path / "touch pwned |")
    done = cli("transcribe", pack, clips[0], tmp_path / "junk.wav", piped, tmp_path / "gone.wav")
    assert list(table_of(done.out)) == ["u74", "touch_pwned_|"]
    assert "2 of 4 inputs could not be read: junk, gone" in done.refusal
    assert "would both have the id 'u74'" in cli("transcribe", pack, clips[0], clips[0]).refusal


def test_a_long_recording_loses_and_doubles_no_words(pack, tmp_path):
    random = np.random.default_rng(3)
    sentences = [random.choice(list(PITCHES), 2) for _ in range(60)]
    parts = [part for words in sentences for part in (say(words, random), random.normal(0, 0.003, 8000))]
    soundfile.write(tmp_path / "long.flac", soxr.resample(np.concatenate(parts), 16000, 22050), 22050)
    pieces = Speech2Text.from_pretrained(pack)(tmp_path / "long.flac").segments
    assert [piece.start for piece in pieces[1:]] == pytest.approx([piece.end for piece in pieces[:-1]])
    assert pieces[-1].end == pytest.approx(sum(map(len, parts)) / 16000, abs=0.001)
    ends = np.cumsum([len(part) for part in parts]) / 16000
    assert len(pieces) > 20
    assert all(np.searchsorted(ends, piece.start) % 2 == 1 for piece in pieces[1:])


@given(st.integers(1, 400_000), st.floats(0.1, 9), st.floats(0.1, 9), st.sampled_from([0, 1]), st.integers(1, 9))
def test_pieces_cover_a_recording_exactly(samples, uncut, usual, level, blocks):
    wave = level * np.random.default_rng(0).normal(size=samples).astype(np.float32)
    pieces = list(cut_at_pauses(np.array_split(wave, blocks), uncut, usual))
    assert np.array_equal(np.concatenate([piece.wave for piece in pieces]), wave)
    assert all(0 < piece.seconds <= max(uncut, 3) + 1e-4 for piece in pieces)
    assert len(pieces) == 1 or samples > uncut * 16000


def test_a_pack_is_safetensors_and_text_with_a_card(pack):
    for file in pack.rglob("*"):
        assert file.is_dir() or file.suffix == ".safetensors" or file.read_text().strip()
    index = json.loads((pack / "pack.json").read_text())
    assert (index["format"], len(index["base_models"])) == (3, 4)
    assert all(model["digest"] in (pack / "README.md").read_text() for model in index["base_models"])


def test_a_pack_loads_by_its_hugging_face_id(pack, clips, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, revision = tmp_path / "cache/models--someone--model", "0" * 40
    shutil.copytree(pack, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("transcribe", "someone/model", clips[0]).ok == cli("transcribe", pack, clips[0]).ok
    assert "can't fetch the model 'someone/other'" in cli("transcribe", "someone/other", clips[0]).refusal


def test_base_models_may_move_but_not_change(pack, clips, llms, encoders, tmp_path):
    moved = shutil.copytree(llms["qwen2"], tmp_path / "llm")
    assert cli("transcribe", pack, clips[0], "--base-model", f"{llms['qwen2']}={moved}").ok
    for old, new in ((llms["qwen2"], llms["llama"]), (encoders["b"], encoders["c"])):
        assert (
            "digest differs" in cli("transcribe", pack, clips[0], "--view", "b", "--base-model", f"{old}={new}").refusal
        )


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_damaged_or_newer_pack_is_refused(pack, clips):
    (pack / "streams/a/pieces.txt").write_text("0\n")
    assert "pieces.txt is missing or damaged" in cli("transcribe", pack, clips[0]).refusal
    edit(pack / "pack.json", format=4)
    assert "upgrade espnet-ext" in cli("transcribe", pack, clips[0]).refusal


def test_loading_runs_no_code_from_the_pack(pack, clips, monkeypatch):
    (pack / "planted.py").write_text("raise SystemExit('the pack ran code')")
    edit(pack / "tokenizers/a/espnet_ext_tokenizer.json", tokenizer="planted:Tokenizer")
    edit(pack / "pack.json", files={k: v for k, v in pack_digests(pack).items() if k != "pack.json"})
    assert "can't import the tokenizer" in cli("tokenize", pack, clips[0], "--view", "a").refusal
    monkeypatch.syspath_prepend(pack)
    assert "never done" in cli("tokenize", pack, clips[0], "--view", "a").refusal


def test_a_pack_cannot_bring_its_own_s3prl_checkpoint(pack, clips):
    planted, tokenizer = str(pack / "planted.pt"), pack / "tokenizers/a"
    encoder = {"upstream": "hubert_local", "checkpoint": planted, "layer": 1}
    edit(tokenizer / "espnet_ext_tokenizer.json", conf={"encoders": [encoder]})
    (tokenizer / "encoders.json").write_text(json.dumps([{"name": planted, "revision": None, "digest": ""}]))
    edit(pack / "pack.json", files={})
    assert "could run code" in cli("tokenize", pack, clips[0], "--view", "a").refusal
