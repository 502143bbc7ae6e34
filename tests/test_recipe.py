"""The ten stages on the tone corpus: results, and what each change makes stale."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile
from commands import cli
from tone_recipe import say

from espnet_ext.common.errors import UserError
from espnet_ext.data.table import read_text, write_table

QUICK = "train.epochs=1", "decoder.draft.epochs=1"


def kinds(built):
    """Names of artifacts without their views and sets."""
    return {re.sub(r"(?:dump/(\w+)/.*|exp/\w+/(?:.*(score)_.er|(\w+).*))", r"\1\2\3", name) for name in built}


def status(recipe, *options):
    return {row["artifact"]: row for row in json.loads(cli("status", recipe.folder, "--json", *options).ok)}


def test_it_learns_and_every_result_is_sclites(built):
    results = built.results()
    assert {view for _, view, _ in results} == {"a", "b", "c", "rover", "oracle"}
    assert results["multiview", "oracle", "test"]["wer"] <= min(results["multiview", v, "test"]["wer"] for v in "abc")
    assert built.measure_wer("rover") < 30
    for (_, _, name), row in results.items():
        hypothesis = built.exp / row["hyp"]
        scored = json.loads(cli("score", built.folder / "data" / name / "text", hypothesis, "--json").ok)
        assert all(row[key] == scored[key] for key in ("words", "sub", "del", "ins", "wer", "cer"))
        for unit, size in (("wer", "words"), ("cer", "chars")):
            assert re.search(
                rf"Sum/Avg *\| +10 +{row[size]} ", (hypothesis.parent / f"score_{unit}/result.txt").read_text()
            )
    assert built.output.out == (built.exp / "RESULTS.md").read_text()
    assert "|dataset|Snt|Wrd|Corr|Sub|Del|Ins|Err|S.Err|" in built.output.out
    assert list(built.exp.glob("multiview/train/tensorboard/train/events*"))


def test_a_second_run_does_nothing_even_after_a_move_and_imports_no_torch(recipe):
    before = recipe.manifests()
    done = recipe.run_sh("--nj=3", "--stop-stage", 10, PYTHONPROFILEIMPORTTIME=1)
    assert (done.status, done.err.count("up to date"), recipe.manifests()) == (0, 9, before)
    assert not re.search(r"\| +torch\n", done.err)
    assert {row["state"] for row in status(recipe).values()} == {"built"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--stag", "3"], "unknown option '--stag'"),
        (["--nj", "many"], "whole number"),
        (["--stage"], "needs a value"),
        (["--stage", "7", "--expdir", "other"], "run stage 6 first"),
        (["--stage", "2", "--datadir", "other"], "run stage 1 first"),
        (["--set", "seed=1", "train.epoch=1"], "Did you mean 'epochs'"),
        (["--set", "decoder.llm=/no/such/model"], "neither a folder nor a Hugging Face id"),
        (["--set", "bpe.pieces=10"], "needs at least 24"),
        (["--systems", "multi"], "unknown system"),
        (["--test_sets", "train"], "can't also be a dev or test set"),
    ],
)
def test_mistakes_are_refused_before_any_work(recipe, arguments, cause):
    before = recipe.manifests()
    assert cause in recipe.run_sh(*arguments).refusal
    assert recipe.manifests() == before


def test_help_lists_options_and_stages(built):
    assert re.search(r"(?s)--stop_stage.*--local_data_opts.*Pack the model", built.run_sh("--help").ok)


def test_a_corrected_transcript_tokenizes_nothing(recipe):
    write_table(recipe.folder / "data/test/text", read_text(recipe.folder / "data/test/text") | {"u80": "<script>"})
    assert kinds(recipe.run()) == {"sets", "decode", "score", "pack"}
    assert not [name for name in recipe.run() if "test" in name]
    page = (recipe.exp / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    write_table(recipe.folder / "data/train/text", read_text(recipe.folder / "data/train/text") | {"u00": "four four"})
    assert kinds(recipe.run(stop_stage=5)) == {"sets"}
    assert status(recipe)["exp/multiview/train"]["why"] == "its input 'training text' changed"


def test_a_new_test_set_or_changed_audio_retrains_nothing_and_drops_nobody(recipe):
    folder = recipe.folder / "data/extra"
    folder.mkdir()
    waves = {"a;$(x)": say(["one"] * 9, np.random.default_rng(5)), "short": np.full(30, 0.1), "silent": np.zeros(9000)}
    for number, wave in enumerate(waves.values()):
        soundfile.write(folder / f"{number}.wav", wave, 16000)
    write_table(folder / "wav.scp", {key: f"data/extra/{number}.wav" for number, key in enumerate(waves)})
    write_table(folder / "text", dict.fromkeys(waves, "<a> <|endoftext|>"))
    assert all("extra" in name or "pack" in name for name in recipe.run(test_sets=["test", "extra"]))
    assert recipe.results()["multiview", "rover", "extra"]["words"] == 6
    heard = read_text(recipe.exp / "multiview/decode/rover/extra/text")
    assert (heard.keys(), heard["silent"]) == (waves.keys(), "")
    (folder / "0.wav").touch()
    assert kinds(recipe.run(test_sets=["test", "extra"])) == {"audio"}
    soundfile.write(folder / "0.wav", say(["two"], np.random.default_rng(5)), 16000)
    changed = recipe.run(test_sets=["test", "extra"])
    assert "dump/units/a/extra" in changed
    assert all("extra" in name or "pack" in name for name in changed)


def test_an_edited_config_starts_afresh_and_going_back_costs_no_training(recipe):
    assert status(recipe, "--set", "train.lr=0.5")["exp/multiview/train"]["why"] == "train.lr: 0.01 -> 0.5"
    decodes, weights = recipe.decodes(), recipe.exp / "multiview/train/model/speech.safetensors"
    first = weights.stat().st_mtime_ns
    assert kinds(recipe.run(*QUICK, "train.max_seconds=0.7", stop_stage=9)) == {
        "train",
        "decode",
        "rover_tuning",
        "score",
    }
    dropped = (recipe.exp / "multiview/train/dropped").read_text().splitlines()
    assert f"left {len(dropped)} utterances out" in (recipe.exp / "RESULTS.md").read_text()
    assert "longer than train.max_seconds" in dropped[0]
    recipe.run()
    assert (recipe.decodes(), weights.stat().st_mtime_ns) == (decodes, first)


def test_a_changed_base_model_makes_only_its_dependants_stale(recipe, encoders, tmp_path):
    moved = shutil.copytree(encoders["b"], tmp_path / "b")

    def stale():
        rows = status(recipe, "--set", f"encoders.b.checkpoint={moved}")
        return {name for name, row in rows.items() if row["state"] != "built" and name.startswith("dump")}

    assert stale() == set()
    with (moved / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert {name.split("/")[2] for name in stale()} == {"b"}


def test_a_truncated_artifact_is_rebuilt_the_same_for_any_nj(recipe):
    decodes = recipe.decodes()
    (recipe.folder / "dump/units/a/test/values.u16").write_bytes(b"1234")
    for decode in recipe.exp.glob("multiview/decode/[abc]/*/text"):
        decode.write_text("")
    with pytest.raises(UserError, match="values.u16 is missing or damaged.*run stage 4 first"):
        recipe.run(stage=7)
    assert kinds(recipe.run(nj=1)) == {"units", "decode", "score"}
    assert recipe.decodes() == decodes


def test_stage_2_reports_the_problems_of_all_sets_at_once(recipe):
    data = recipe.folder / "data"
    training_audio = read_text(data / "train/wav.scp")["u00"]
    soundfile.write(recipe.folder / "leak.flac", *soundfile.read(training_audio, dtype="int16"))
    write_table(data / "test/wav.scp", read_text(data / "test/wav.scp") | {"u74": "leak.flac", "u75": "gone.wav"})
    with (data / "dev/text").open("a") as text:
        text.write("u64 again\n")
    refusal = recipe.run_sh("--stage", 2).refusal
    assert "data/dev/text:11: duplicate id" in refusal
    assert "data/test/wav.scp:1: 'u74' is the same recording as the training utterance 'u00'" in refusal
    assert "data/test/wav.scp:2: can't read the audio 'gone.wav'" in refusal
    assert "Stage 3" not in refusal


def test_fusions_controls_and_combinations_share_tokens_and_fill_the_papers_tables(recipe):
    methods = {"one": "single", "thrice": "repeat"}
    systems = [f"systems.{name}={{method: {method}, of: [a]}}" for name, method in methods.items()]
    for method in ("early_fusion", "tag_fusion", "pipe_fusion", "string_fusion", "same", "split", "multi_view"):
        systems.append(f"systems.{method}={{method: {method}, of: [b, a]}}")
    quick = [text.replace("}", ", train: {epochs: 1}, decoder: {draft: {epochs: 1}}}") for text in systems]
    config = *quick, "combinations.mixed=[one, multiview/b, multiview/c]"
    assert {name.split("/")[1] for name in recipe.run(*config, systems=["one"])} == {"one"}
    assert {system for system, _, _ in recipe.results()} == {"one", "multiview"}
    built = recipe.run(*config, stop_stage=9)
    assert {name.split("/")[2] for name in built if name.startswith("dump")} == {"b+a", "b+a.string"}
    assert recipe.results()["mixed", "rover", "test"]["against"].startswith("multiview/")
    assert re.findall(r"## Table (\w+)", (recipe.exp / "tables.md").read_text()) == ["I", "II", "IV", "V", "VI"]
    assert r"tag\_fusion & b+a" in (recipe.exp / "tables.tex").read_text()


def test_valid_rows_of_earlier_runs_stay_and_omitted_ones_are_named(recipe):
    shutil.copytree(recipe.folder / "data/test", recipe.folder / "data/test2")
    earlier = recipe.results()
    system = "systems.two={method: single, of: [a], train: {epochs: 1}, decoder: {draft: {epochs: 1}}}"
    options = {"systems": ["two"], "test_sets": ["test2"], "stop_stage": 9}

    def get_reported_sets():
        return {(name, set_name) for name, _, set_name in recipe.results()}

    recipe.run(system, **options)
    assert get_reported_sets() == {("multiview", "dev"), ("multiview", "test"), ("two", "dev"), ("two", "test2")}
    assert all(recipe.results()[key]["wer"] == row["wer"] for key, row in earlier.items())
    assert "multiview/rover/test|" in (recipe.exp / "RESULTS.md").read_text()
    assert "omitted" not in (recipe.exp / "RESULTS.md").read_text()

    recipe.run(system, "rover.grid_steps=3", "scoring.unit=char", **options)
    assert recipe.results()["multiview", "a", "test"]["unit"] == "char"
    assert ("multiview", "rover", "test") not in recipe.results()
    assert re.search("multiview/rover/dev.* are omitted", (recipe.exp / "RESULTS.md").read_text())

    shutil.rmtree(recipe.folder / "data/test")
    recipe.run(system, **options)
    assert get_reported_sets() == {("multiview", "dev"), ("two", "dev"), ("two", "test2")}
    assert re.search("multiview/a/test.* are omitted.*wav.scp is missing", (recipe.exp / "RESULTS.md").read_text())


def test_characters_drive_every_choice_for_a_script_without_spaces(recipe):
    characters = {"one": "一", "two": "二", "three": "三", "four": "四"}
    for file in recipe.folder.glob("data/*/text"):
        write_table(file, {key: "".join(map(characters.get, text.split())) for key, text in read_text(file).items()})
    recipe.run("probe.encoders=[a]", "probe.steps=20", "train.epochs=4", "scoring.language=zh-CN")
    results, dev_text = recipe.results(), read_text(recipe.folder / "data/dev/text")
    assert all(row["unit"] == "char" and row["wer"] == row["cer"] for row in results.values())
    dev = {view: row for (_, view, name), row in results.items() if name == "dev"}
    assert dev["rover"]["words"] == sum(map(len, dev_text.values()))
    assert dev["oracle"]["cer"] <= min(dev[view]["cer"] for view in "abc")
    grid = json.loads((recipe.exp / "multiview/rover_tuning/grid.json").read_text())
    assert min(point["errors"] for point in grid) == sum(dev["rover"][key] for key in ("sub", "del", "ins"))
    index = json.loads((recipe.pack / "pack.json").read_text())
    assert (index["rover"]["voting"]["unit"], index["scoring"]["language"]) == ("char", "zh")
    assert dev[index["default_view"]]["cer"] == min(dev[view]["cer"] for view in [*"abc", "rover"])
    transcribed = cli("transcribe", recipe.pack, recipe.folder / "data/test", "--view", "rover").ok
    assert transcribed == (recipe.exp / "multiview/decode/rover/test/text").read_text()
    metrics = json.loads(cli("robustness", recipe.folder, "--snr", 40, "--json").ok)
    clean = metrics["recognisers"]["multiview"]["errors"][0]
    assert (metrics["unit"], clean["wer"]) == ("char", results["multiview", index["default_view"], "test"]["cer"])
    for name in ("RESULTS.md", "tables.md", "probe/a/probe.md", "multiview/pack/README.md", "robustness/robustness.md"):
        report = (recipe.exp / name).read_text()
        assert "CER" in report
        assert "WER" not in report
    assert "CER by speaker" in (recipe.exp / "report.html").read_text()


def test_the_probe_chooses_a_layer_on_the_dev_set(recipe):
    recipe.run("encoders.a.layer=auto", "probe.steps=40", stop_stage=3)
    probe = recipe.exp / "probe/a"
    rates = [
        tuple(map(float, row)) for row in re.findall(r"\|\d\|([\d.]+)\|([\d.]+)\|", (probe / "probe.md").read_text())
    ]
    stored = json.loads((recipe.folder / "dump/tokenizers/a/model/espnet_ext_tokenizer.json").read_text())
    assert len(rates) == 4
    assert min(cer for _, cer in rates) < 90
    assert stored["conf"]["encoders"][0]["layer"] == rates.index(min(rates))
    assert (probe / "probe.png").read_bytes().startswith(b"\x89PNG")


def test_the_llm_itself_learns_from_speech_tokens_without_a_draft(recipe):
    recipe.run("decoder.draft=false", "decoder.ctc_weight=0.3", "train.epochs=25", "train.lr=5e-3")
    assert recipe.measure_wer("rover") < 40


def test_a_loss_that_is_not_finite_stops_training(recipe):
    with pytest.raises(UserError, match="not finite.*lower train.lr"):
        recipe.run(*QUICK, "train.lr=1e30", "train.embedding_lr=1e30")
    assert status(recipe)["exp/multiview/train"]["state"] == "stale"


def test_base_models_that_only_moved_are_used_where_they_are_now(recipe, encoders, llms, tmp_path):
    llm, encoder = shutil.copytree(llms["llama"], tmp_path / "llm"), shutil.copytree(encoders["c"], tmp_path / "b")
    recipe.run(*QUICK, f"decoder.llm={llm}", f"encoders.b.checkpoint={encoder}", test_sets=[], stop_stage=6)
    moved = f"decoder.llm={llm.rename(tmp_path / 'x')}", f"encoders.b.checkpoint={encoder.rename(tmp_path / 'y')}"
    assert kinds(recipe.run(*QUICK, *moved, stop_stage=7)) == {"units", "tokens", "decode"}
