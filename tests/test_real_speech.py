"""The shipped recipes' own scripts and configs, on real speech."""

import io
import json
import re
import shutil

import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from commands import cli, shell
from small_models import save_native_encoder, save_transformers_encoder

from espnet_ext.data.table import read_table

SOURCES = {
    "voxpopuli": "20180613-0900-PLENARY-15-en_20180613-15:23:0{}_4",
    "common_voice": "common_voice_en_1{}",
    "librispeech": "116-288045-000{}",
    "yodas": "a_b-C{}-00001-00000032.wav",
    "other": "unheard of {}",
}


def recipe_copy(name, folder):
    assert cli("init", name, folder / name).status == 0
    return folder / name


def shortest(librispeech, part, count):
    texts = {
        k: v for file in (librispeech / "LibriSpeech" / part).glob("*/*/*.txt") for k, v in read_table(file).items()
    }
    files = sorted((librispeech / "LibriSpeech" / part).glob("*/*/*.flac"), key=lambda file: file.stat().st_size)
    return [(file, texts[file.stem]) for file in files[:count]]


def test_an4_is_split_as_in_espnet(an4, tmp_path):
    recipe = recipe_copy("an4", tmp_path)
    assert shell(recipe / "run.sh", "--stop_stage", 2, AN4=an4).status == 0
    texts = {name: read_table(recipe / "data" / name / "text") for name in ("train_nodev", "train_dev", "test")}
    assert [len(text) for text in texts.values()] == [848, 100, 130]
    assert sum(len(line.split()) for line in texts["test"].values()) == 773
    assert next(iter(texts["train_dev"].items())) == ("fash-an251-b", "YES")


@pytest.fixture(scope="module")
def paper_run(librispeech, llms, tmp_path_factory):
    """conf/paper.yaml with only its sizes and checkpoints replaced."""
    folder = tmp_path_factory.mktemp("paper")
    for part in (
        "train-clean-100",
        "train-clean-360",
        "train-other-500",
        "dev-clean",
        "dev-other",
        "test-clean",
        "test-other",
    ):
        first = {"train-clean-360": 4, "train-other-500": 8}.get(part, 0)
        for file, text in shortest(librispeech, "train-clean-5" if "train" in part else part, first + 4)[first:]:
            chapter = folder / "LibriSpeech" / part / file.parts[-3] / file.parts[-2]
            chapter.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, chapter)
            with (chapter / f"{file.parts[-3]}-{file.parts[-2]}.trans.txt").open("a") as listing:
                listing.write(f"{file.stem} {text}\n")
    small = [
        *(
            f"encoders.{name}={{upstream: {name}_local, "
            f"checkpoint: {save_native_encoder(folder / name, name, True)}, layer: 3}}"
            for name in ("hubert", "wavlm")
        ),
        f"encoders.mms={{checkpoint: {save_transformers_encoder(folder / 'mms', 'wav2vec2', True)}, layer: 2}}",
        f"decoder.llm={llms['qwen2']}",
        "kmeans.clusters=20",
        "bpe.pieces=60",
    ]
    recipe = recipe_copy("librispeech", folder)
    assert shell(recipe / "run.sh", "--set", *small, LIBRISPEECH=folder).ok
    return recipe


@pytest.mark.slow
def test_the_papers_config_runs_through_all_ten_stages(paper_run):
    rows = json.loads((paper_run / "exp/results.json").read_text())
    views, sets = ("hubert", "wavlm", "mms", "rover", "oracle"), ("dev", "test_clean", "test_other")
    assert [(row["view"], row["set"]) for row in rows] == [(view, name) for name in sets for view in views]
    assert [len(read_table(paper_run / "data" / name / "text")) for name in ("train_960", "dev")] == [12, 8]
    heard = cli("transcribe", paper_run / "exp/multiview/pack", paper_run / "data/test_other", "--view", "rover").ok
    assert heard == (paper_run / "exp" / rows[-2]["hyp"]).read_text()


def test_a_model_that_cannot_be_fetched_stops_the_run_at_once(tmp_path):
    recipe = recipe_copy("librispeech", tmp_path)
    done = shell(recipe / "run.sh", HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path / "cache", LIBRISPEECH=tmp_path)
    assert "can't fetch the model 'Qwen/Qwen2.5-0.5B'" in done.refusal
    assert "Stage 1" not in done.err


@pytest.fixture
def loquacious(librispeech, tmp_path):
    """Shards in the published layout, from LibriSpeech clips."""
    clips = iter(shortest(librispeech, "dev-other", 40)[10:])
    for folder, split in (("small", "train"), ("dev", "dev"), ("test", "test")):
        (tmp_path / "corpus" / folder).mkdir(parents=True)
        for shard in range(2):
            rows = []
            for pattern, (file, text) in zip(SOURCES.values(), clips, strict=False):
                audio, (wave, rate) = io.BytesIO(), soundfile.read(file)
                soundfile.write(audio, wave, rate, format="WAV" if shard else "FLAC")
                wav = {"bytes": audio.getvalue(), "path": file.name}
                speaker = None if ".wav" in pattern else "1"
                rows.append(
                    {
                        "ID": pattern.format(shard),
                        "duration": len(wave) / rate,
                        "wav": wav,
                        "spk_id": speaker,
                        "sex": None,
                        "text": text,
                    }
                )
            pyarrow.parquet.write_table(
                pyarrow.Table.from_pylist(rows), tmp_path / f"corpus/{folder}/{split}-0000{shard}-of-00002.parquet"
            )
    return tmp_path / "corpus"


def test_loquacious_writes_whole_sets_and_refuses_a_missing_shard(loquacious, tmp_path):
    recipe = recipe_copy("loquacious", tmp_path)
    assert shell(recipe / "run.sh", "--stop_stage", 2, LOQUACIOUS=loquacious).status == 0
    for name in ("train", "dev", "test"):
        sources = read_table(recipe / "data" / name / "utt2source")
        assert len(sources) == 10
        assert all(
            key.endswith(tuple(SOURCES[source].replace(" ", "_").format(n) for n in "01"))
            for key, source in sources.items()
        )
    (loquacious / "test/test-00001-of-00002.parquet").unlink()
    assert "has 1 of 2" in shell(recipe / "run.sh", "--stop_stage", 1, LOQUACIOUS=loquacious).refusal


@pytest.mark.slow
def test_loquacious_scores_librispeech_models_by_source_without_training_data(loquacious, paper_run, tmp_path):
    shutil.rmtree(loquacious / "small")
    recipe = recipe_copy("loquacious", tmp_path)
    assert shell(recipe / "run.sh", "--trained", paper_run / "exp", LOQUACIOUS=loquacious).ok
    rows = {row["set"]: row for row in json.loads((recipe / "exp/results.json").read_text()) if row["view"] == "rover"}
    for key in ("words", "sub", "del", "ins"):
        assert rows["dev"][key] == sum(rows[f"dev/{source}"][key] for source in SOURCES)
        assert rows["test"][key] == rows["test/without_yodas"][key] + rows["test/yodas"][key]
    assert len(read_table(recipe / "exp" / rows["dev/yodas"]["hyp"])) == 2
    assert re.search(r"Table III: by source\s+\|system\|view\|dev/common_voice", (recipe / "exp/tables.md").read_text())
    assert not (recipe / "data/train").exists()
