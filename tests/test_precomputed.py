"""Precomputed units: the import command, the checks of stage 2, and the LJSpeech recipe."""

import lzma
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from commands import ROOT, cli, shell
from tone_recipe import ToneRecipe

from espnet_ext.common.errors import UserError
from espnet_ext.data.sequences import Sequences
from espnet_ext.data.table import read_table, write_table

WORDS = ["one", "two", "three", "four"]
FRAMES_PER_WORD = {"slow": 3, "fast": 6}


def write_unit_set(directory, utterance_count, rng):
    """Word i is the unit i + 1, and 0 is the pause after it."""
    labels = {f"{directory.name}{index:02d}": rng.integers(4, size=3) for index in range(utterance_count)}
    write_table(directory / "text", {key: " ".join(WORDS[i] for i in row) for key, row in labels.items()})
    write_table(directory / "utt2dur", dict.fromkeys(labels, 0.9))
    for name, frame_count in FRAMES_PER_WORD.items():
        rows = {key: " ".join(f"{i + 1} " * frame_count + "0" for i in row) for key, row in labels.items()}
        write_table(directory / f"units.{name}", rows)


@pytest.fixture
def unit_recipe(tmp_path, llms):
    rng = np.random.default_rng(0)
    for name, utterance_count in (("train", 48), ("dev", 4), ("test", 4)):
        write_unit_set(tmp_path / "data" / name, utterance_count, rng)
    config = {
        "tokenizers": {
            "slow": {"tokenizer": "precomputed"},
            "fast": {"tokenizer": "precomputed", "tokenizer_conf": {"n_units": 8}},
        },
        "bpe": {"pieces": 8},
        "decoder": {
            "llm": llms["qwen2"],
            "text_vocabulary": "seen",
            "draft": {"epochs": 10, "width": 32, "layers": 1, "noise": 0.1, "lr": 2e-2, "in_prompt": False},
        },
        "train": {"epochs": 1},
        "search": {"ctc_weight": 0.9},
        "rover": {"grid_steps": 2},
        "systems": {"multiview": {"of": ["slow", "fast"]}},
    }
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/default.yaml").write_text(yaml.safe_dump(config))
    return ToneRecipe(tmp_path)


def update_table(path, **rows):
    write_table(path, {key: value for key, value in (read_table(path) | rows).items() if value is not None})


def test_all_stages_run_without_audio_and_the_pack_refuses_audio(unit_recipe, tmp_path, speech):
    unit_recipe.run()
    assert unit_recipe.results()["multiview", "joint", "test"]["wer"] < 20
    exported = cli("export-units", tmp_path / "dump/units/fast/test").ok
    assert exported == (tmp_path / "data/test/units.fast").read_text()
    assert [len(Sequences(tmp_path / f"dump/units/{name}/dev").counts) for name in FRAMES_PER_WORD] == [5, 8]
    soundfile.write(tmp_path / "speech.wav", speech, 16000)
    assert "precomputed, so it can't take audio" in cli("transcribe", unit_recipe.pack, tmp_path / "speech.wav").refusal

    update_table(tmp_path / "data/test/units.fast", test00="1 0 2")
    rebuilt = unit_recipe.run(stop_stage=6)
    assert rebuilt == {"dump/sets/test", "dump/units/fast/test", "dump/tokens/fast/test"}


def test_stage_2_names_every_problem_with_file_and_line(unit_recipe, tmp_path):
    data = tmp_path / "data"
    long_row = " ".join(["1 2"] * 20)
    update_table(data / "train/units.fast", train00=long_row, train01="1 8", train02="1 -1", train03="")
    update_table(data / "dev/units.slow", dev00=None, dev01="5", extra="1")
    update_table(data / "test/units.fast", test00=long_row, test01="1 " + "9" * 30)
    update_table(data / "test/utt2dur", test02="1,5")
    with pytest.raises(UserError) as raised:
        unit_recipe.run(stop_stage=2)
    for expected in (
        "train/units.fast:2: 'train01' has the unit 8, outside the range 0 to 7",
        "train/units.fast:3: 'train02' has the unit '-1'",
        "train/units.fast:4: 'train03' has no units",
        "dev/utt2dur:1: 'dev00' is missing from units.slow",
        "'dev01' has the unit 5, outside the range 0 to 4 of the training set: set tokenizers.slow.tokenizer_conf",
        "dev/units.slow:4: 'extra' is missing from utt2dur",
        "test/units.fast:1: 'test00' has the same units as the training utterance 'train00'",
        "test/units.fast:2: 'test01' has the unit 1000",
        "test/utt2dur:3: 'test02' has the duration '1,5'",
    ):
        assert expected in str(raised.value)


def test_missing_files_and_augmentation_are_refused(unit_recipe, tmp_path):
    with pytest.raises(UserError, match="can't tokenize new audio"):
        unit_recipe.run("augment.non_speech=3", stop_stage=2)
    (tmp_path / "data/dev/units.fast").unlink()
    with pytest.raises(UserError, match=r"dev/units\.fast: no such file"):
        unit_recipe.run(stop_stage=2)
    (tmp_path / "data/dev/utt2dur").unlink()
    with pytest.raises(UserError, match=r"neither wav\.scp nor utt2dur"):
        unit_recipe.run(stop_stage=2)


def test_import_pairs_fairseq_shards_with_the_manifest_in_numeric_order(tmp_path):
    rows = [f"speaker/u{index:02d}.flac\t{8000 * (index + 1)}" for index in range(12)]
    (tmp_path / "train.tsv").write_text("\r\n".join(["/corpus/train-100", *rows]))
    for index in range(12):
        (tmp_path / f"train_{index}_12.km").write_text(f"{index} {index} 3\n")
    shards = sorted(tmp_path.glob("*.km"))
    assert "lists 12 audio files, but there are 11" in cli("import-units", "a", *shards[1:], tmp_path / "data").refusal
    assert cli("import-units", "a", *shards, tmp_path / "data").status == 0
    assert read_table(tmp_path / "data/units.a") == {f"u{index:02d}": f"{index} {index} 3" for index in range(12)}
    assert read_table(tmp_path / "data/utt2dur")["u02"] == "1.5"
    assert "already exists" in cli("import-units", "a", *shards, tmp_path / "data").refusal
    (tmp_path / "train.tsv").write_text("/corpus\na.flac\t16,000\n")
    assert "train.tsv:2: expected" in cli("import-units", "b", shards[0], tmp_path / "data").refusal


@pytest.mark.parametrize("content", ["b 2 0\na 0 1 1 2\n", "\ufeffb\t2 0\r\n\r\na [ 0 1 1 2 ]", "b 丂一\na 一丁丁丂\n"])
def test_import_reads_espnet_labels(tmp_path, content):
    (tmp_path / "labels").write_text(content)
    assert "--frame-rate" in cli("import-units", "a", tmp_path / "labels", tmp_path / "data").refusal
    assert cli("import-units", "a", tmp_path / "labels", tmp_path / "data", "--frame-rate", 50).status == 0
    assert (tmp_path / "data/units.a").read_text() == "a 0 1 1 2\nb 2 0\n"
    assert (tmp_path / "data/utt2dur").read_text() == "a 0.08\nb 0.04\n"
    write_table(tmp_path / "data/text", {"a": "x", "c": "y"})
    assert (
        "text lists c, but the labels don't" in cli("import-units", "b", tmp_path / "labels", tmp_path / "data").refusal
    )


def test_ljspeech_download_and_local_copy_give_the_same_directories(tmp_path):
    recipe = Path(shutil.copytree(ROOT / "egs2/ljspeech/asr2/local", tmp_path / "local")).parent
    constants = {}
    exec((recipe / "local/prepare.py").read_text(), constants)
    for index, (name, upstream_name) in enumerate(constants["UPSTREAM_SETS"].items()):
        key = f"LJ001-000{index}"
        file_list = tmp_path / "mirror" / constants["TEXT_PATH"] / f"ljs_audio_text_{upstream_name}_filelist.txt"
        write_table(file_list, {f"DUMMY1/{key}.wav|\"Müller's": "forty-two, 'Bible.'"})
        write_table(tmp_path / "copy" / name / "text", {key: "MULLER'S FORTY TWO BIBLE"})
        write_table(tmp_path / "copy" / name / "utt2dur", {key: 4.56})
        for view, upstream_view in constants["UPSTREAM_VIEWS"].items():
            record = {"audio": f"data/wavs_16khz/{key}.wav", view: f"7 {index}", "duration": 4.56}
            path = tmp_path / "mirror" / constants["UNITS_PATH"] / upstream_view / f"{upstream_name}.txt"
            write_table(path, {repr(record): ""})
            (tmp_path / "copy" / name / f"units.{view}.xz").write_bytes(lzma.compress(f"{key} 7 {index}\n".encode()))
    prepare = ["espnet-ext", "recipe", "python", "local/prepare.py"]
    download = shell(*prepare, "", "downloaded", "--mirror", (tmp_path / "mirror").as_uri(), cwd=recipe)
    assert download.status == 0 and "non-commercial" in download.err
    assert shell(*prepare, "copy", "copied", cwd=recipe).status == 0
    assert sorted(os.listdir(tmp_path / "copied/dev")) == sorted(os.listdir(tmp_path / "downloaded/dev"))
    for path in (tmp_path / "copied").glob("*/[tu]*"):
        assert path.read_text() == (tmp_path / "downloaded" / path.parent.name / path.name).read_text()
    assert read_table(tmp_path / "copied/test/units.cpc") == {"LJ001-0002": "7 2"}
