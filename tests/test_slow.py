"""The demo with its real models, from an installed wheel and on Slurm, and recipes made from public corpora."""

import json
import os
import shutil
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from commands import ROOT, cli, shell
from safetensors.torch import load_file

pytestmark = pytest.mark.slow
UV = shutil.which("uv") or ROOT / "tools/.bootstrap/bin/uv"
needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root, slurm-wlm and munge"
)


def rover_wer(recipe):
    rows = json.loads((recipe / "exp/results.json").read_text())
    return next(row["wer"] for row in rows if (row["view"], row["set"]) == ("rover", "test"))


def other_python():
    for minor in {11, 12} - {sys.version_info.minor}:
        for python in (f"python3.{minor}", *Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python")):
            if shutil.which(python) and (found := shell(python, "-c", "import sys; print(sys.executable)")).status == 0:
                return found.out.strip()
    pytest.skip("there is no other Python 3.11 or 3.12")


def test_the_wheel_runs_the_demo_on_another_python(tmp_path):
    venv = tmp_path / "venv"
    for command in (
        ["build", "--out-dir", tmp_path, "--python", sys.executable, ROOT],
        ["venv", "--python", other_python(), venv],
    ):
        assert shell(UV, *command).ok == ""
    (wheel,) = tmp_path.glob("*.whl")
    lock = "--constraint", ROOT / "tools/constraints.txt", "--override", ROOT / "tools/overrides.txt"
    assert shell(UV, "pip", "install", "--python", venv, *lock, f"{wheel}[demo]").ok == ""
    bare = {
        "PATH": f"/usr/bin:/bin:{Path(shutil.which('sclite') or '/usr/bin/x').parent}",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    assert shell(venv / "bin/espnet-ext", "init", "demo", tmp_path / "demo", **bare).status == 0
    assert "synthetic" in shell(tmp_path / "demo/run.sh", **bare).ok
    assert rover_wer(tmp_path / "demo") <= 10
    heard = shell(
        venv / "bin/espnet-ext",
        "transcribe",
        "exp/multiview/pack",
        "data/test",
        "--view",
        "rover",
        cwd=tmp_path / "demo",
        **bare,
    )
    assert heard.ok == (tmp_path / "demo/exp/multiview/decode/rover/test/text").read_text()
    shutil.rmtree(venv)


@needs_slurm
def test_the_demo_runs_on_slurm(tmp_path):
    assert cli("init", "demo", tmp_path).status == 0
    assert shell(ROOT / "tests/with_slurm.sh", tmp_path / "run.sh", "--nj", 2, CMD_BACKEND="slurm").ok
    assert rover_wer(tmp_path) <= 10
    assert len(list(tmp_path.glob("exp/log/slurm/*_result.pkl"))) == len(list(tmp_path.glob("exp/log/*.log"))) > 9


@needs_slurm
@pytest.mark.parametrize("ending", ["exit 3", 'scancel --signal=KILL "$SLURM_JOB_ID"; sleep 60'])
def test_a_failed_or_killed_slurm_job_is_named(tmp_path, ending):
    launch = "espnet-ext", "launch", "--slurm", "TASK=1:1", tmp_path / "TASK.log", "bash", "-c", ending
    assert "job 1 ended with status" in shell(ROOT / "tests/with_slurm.sh", *launch).refusal


@needs_slurm
def test_a_gang_is_requeued_together_at_the_time_limit(tmp_path):
    script = 'echo "$SLURM_JOB_ID $SLURMD_NODENAME" >>"$0"; [ "$(wc -l <"$0")" = 2 ] || sleep 600'
    launch = "espnet-ext", "launch", "--slurm", "--gang", "--time", "0:01:00", "TASK=1:2", tmp_path / "TASK.log"
    assert shell(ROOT / "tests/with_slurm.sh", *launch, "bash", "-c", script, tmp_path / "starts.TASK").status == 0
    for rank in (1, 2):
        assert (tmp_path / f"starts.{rank}").read_text() == f"1 node{rank}\n" * 2
        assert "was requeued: restart 1" in (tmp_path / f"{rank}.log").read_text()


@needs_slurm
def test_two_nodes_resume_one_training_after_a_requeue(recipe):
    settings = ["precision=fp32", "train.epochs=4", "resources.checkpoint_seconds=0"]
    recipe.run(*settings, stop_stage=6)
    # USR2 is the signal that Slurm sends before the time limit.
    script = """./run.sh "$@" &
        until compgen -G 'two/multiview/train.partial-*/1epoch.pth' >/dev/null; do kill -0 $! || exit; sleep 0.05; done
        scancel --signal=USR2 $(squeue -h -o %i) && wait $!"""
    arguments = "--expdir", "two", "--ngpu", 0, "--num_nodes", 2, "--stop_stage", 6, "--set", *settings
    command = ROOT / "tests/with_slurm.sh", "bash", "-c", script, "bash", *arguments
    done = shell(*command, cwd=recipe.folder, CMD_BACKEND="slurm")
    assert done.status == 0, done.err
    logs = [log.read_text() for log in sorted(recipe.folder.glob("two/log/stage6*.log"))]
    assert ["was requeued: restart 1" in log for log in logs] == [True, True]
    assert "Resumed inside epoch" in logs[0]
    weights = "multiview/train/model/adapter_model.safetensors"
    expected, actual = (load_file(recipe.folder / expdir / weights) for expdir in ("exp", "two"))
    assert all(torch.allclose(expected[name], actual[name], atol=1e-3) for name in expected)


@pytest.fixture(scope="module")
def kaldi_launchers(tmp_path_factory):
    """Kaldi's own scripts, which ESPnet's source archive carries."""
    folder = tmp_path_factory.mktemp("kaldi")
    download = "download", "--no-deps", "--no-binary", "espnet", "--dest", folder, f"espnet=={version('espnet')}"
    assert shell(UV, "tool", "run", "--python", sys.executable, "pip", *download).ok
    with tarfile.open(*folder.glob("*.tar.gz")) as archive:
        for member in archive:
            if "/TEMPLATE/asr1/utils/parallel/" in member.name and member.isfile():
                script = folder / Path(member.name).name
                script.write_bytes(archive.extractfile(member).read())
                script.chmod(0o755)
    return folder


@pytest.mark.parametrize("launcher", ["run.pl", pytest.param("slurm.pl", marks=needs_slurm)])
def test_kaldis_own_launchers_work_unchanged(built, recipe, kaldi_launchers, launcher):
    command = f"{kaldi_launchers / launcher} --config slurm.conf"
    (recipe.folder / "slurm.conf").write_text("command sbatch --export=PATH\n")
    (recipe.folder / "cmd.sh").write_text(f"train_cmd='{command}' cuda_cmd='{command}' decode_cmd='{command}'")
    shutil.rmtree(recipe.exp / "multiview/decode")
    shutil.rmtree(recipe.exp / "log")
    cluster = [ROOT / "tests/with_slurm.sh"] * (launcher == "slurm.pl")
    assert shell(*cluster, recipe.folder / "run.sh", "--nj", 2).ok
    assert recipe.decodes() == built.decodes()
    assert "# Accounting:" in next(recipe.exp.glob("log/stage7.*.2.log")).read_text()


@pytest.mark.parametrize(
    ("variable", "manifest", "clips"), [("COMMON_VOICE", "validated.tsv", 60), ("LJSPEECH", "metadata.csv", 8)]
)
def test_a_public_corpus_runs_through_all_stages_unedited(tmp_path, variable, manifest, clips):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a sample of {clips} clips of that corpus")
    assert cli("new-recipe", tmp_path, "--from", Path(os.environ[variable], manifest)).status == 0
    assert shell(tmp_path / "run.sh").ok
    assert sum(len(text.read_text().splitlines()) for text in tmp_path.glob("data/*/text")) == clips
    assert (tmp_path / "exp/multiview/pack/pack.json").is_file()
