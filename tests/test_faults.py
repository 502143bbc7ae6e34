"""Kills, full disks, rival runs and several ranks, through run.sh."""

import errno
import os
import shutil
import signal
import subprocess
import time
from itertools import count
from unittest import mock

import psutil
import pytest
import torch
from commands import environment, shell
from safetensors.torch import load_file

from espnet_ext.decoder import draft_training
from espnet_ext.recipe.stages import tokenizers
from espnet_ext.tokenizers import kmeans
from espnet_ext.tokenizers.sample import Sample

WEIGHTS = "multiview/train/model/adapter_model.safetensors"


def start(recipe, *arguments):
    log = (recipe.folder / "output").open("a")
    command = [recipe.folder / "run.sh", *arguments]
    # A shell that starts the tests in the background makes them ignore Ctrl-C.
    command = ["env", "--default-signal=INT", *command]
    return subprocess.Popen(command, stdout=log, stderr=log, env=environment(), start_new_session=True)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def survivors(process):
    def belongs(other):
        try:
            return os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.NoSuchProcess):
            return False

    return list(filter(belongs, psutil.process_iter()))


def test_a_kill_inside_an_epoch_and_ctrl_c_change_nothing(built, recipe):
    shutil.rmtree(recipe.exp)
    arguments = "--stage", "6", "--set", "resources.checkpoint_seconds=0"
    for sent, epoch in ((signal.SIGKILL, 2), (signal.SIGINT, 5)):
        process = start(recipe, *arguments)
        wait_for(lambda: list(recipe.exp.glob(f"multiview/train.partial-*/{epoch}epoch.pth")), process)  # noqa: B023
        (workspace,) = recipe.exp.glob("multiview/train.partial-*")
        wait_for(lambda: torch.load(workspace / "resume_step.pth")["epoch"] > epoch, process)  # noqa: B023
        os.killpg(process.pid, sent)
        assert process.wait(20) != 0
        assert sent == signal.SIGKILL or not survivors(process)
        (workspace / "checkpoint.pth").write_bytes(b"half written")
    assert recipe.run_sh(*arguments).ok
    assert "Resumed inside epoch" in "".join(log.read_text() for log in recipe.exp.glob("log/stage6*"))
    assert (recipe.exp / WEIGHTS).read_bytes() == (built.exp / WEIGHTS).read_bytes()
    assert recipe.decodes() == built.decodes()
    assert "Traceback" not in (recipe.folder / "output").read_text()


def test_a_full_disk_while_tokenizing_costs_only_the_part_at_hand(built, recipe, monkeypatch):
    shutil.rmtree(recipe.folder / "dump/units")
    monkeypatch.setattr(tokenizers.UnitsOfSet, "part_size", 8)
    real = tokenizers.np.savez

    def until_full(file, ids, **arrays):
        if ids[0] == "u40":
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(file, ids=ids, **arrays)

    with mock.patch.object(tokenizers.np, "savez", until_full), pytest.raises(OSError, match="No space"):
        recipe.run()
    assert not (recipe.folder / "dump/units/a/train").exists()
    with mock.patch.object(tokenizers.np, "savez", wraps=real) as saving:
        assert all(name.startswith("dump/units") for name in recipe.run(nj=3))
    assert [call for call in saving.call_args_list if call.kwargs["ids"][0] < "u40"] == []


def test_a_second_run_in_one_expdir_waits(recipe):
    shutil.rmtree(recipe.exp / "multiview/decode/rover")
    first = start(recipe)
    wait_for(lambda: "Stage 2" in (recipe.folder / "output").read_text(), first)
    second = recipe.run_sh()
    assert (first.wait(60), second.status, second.err.count("up to date")) == (0, 0, 9)
    assert "waiting for it" in second.err


def test_two_ranks_match_one_at_the_same_batch(recipe):
    # 192 pairs leave a last batch of one, so that the second rank gets none of it.
    settings = ["precision=fp32", "decoder.draft=false", "train.epochs=3", "train.batch_size=191", "train.lr=1e-3"]
    recipe.run(*settings, stop_stage=6)
    assert recipe.run_sh("--expdir", "two", "--num_nodes", 2, "--stop_stage", 6, "--set", *settings).status == 0
    one, two = (load_file(recipe.folder / expdir / WEIGHTS) for expdir in ("exp", "two"))
    assert all(torch.allclose(one[name], two[name], atol=2e-5) for name in one)
    assert min(weight.abs().max() for weight in one.values()) > 1e-3


@pytest.mark.parametrize(
    ("launcher", "cause"),
    [
        ("""bash -c 'echo last words >"${3//JOB/1}"' --""", "last words"),
        ("true", "did not start: check cmd.sh"),
    ],
)
def test_a_job_that_did_not_finish_is_named_whatever_the_launcher_says(recipe, launcher, cause):
    shutil.rmtree(recipe.exp / "multiview/pack")
    script = recipe.folder / "launcher"
    script.write_text(f'#!/bin/bash\n{launcher} x "$@"\n')
    script.chmod(0o755)
    (recipe.folder / "cmd.sh").write_text("train_cmd=./launcher cuda_cmd=./launcher decode_cmd=./launcher")
    assert cause in recipe.run_sh().refusal


def test_one_failed_job_stops_the_others(tmp_path):
    command = "bash", "-c", "echo job JOB; [ JOB = 2 ] && exit 3; sleep 100.25"
    done = shell("espnet-ext", "launch", "--max-jobs-run", 2, "JOB=1:2", tmp_path / "JOB.log", *command)
    assert "job 2 ended with status 3" in done.refusal
    assert (tmp_path / "2.log").read_text().endswith("job 2\n")
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", "100.25"]
    ]


class Killed(Exception):
    pass


def dying_at(function, call):
    calls = count(1)

    def dying(*arguments):
        if next(calls) == call:
            raise Killed
        return function(*arguments)

    return dying


@pytest.mark.parametrize(
    ("folder", "stage", "owner", "name", "last_call", "most_calls_left"),
    [
        ("dump/tokenizers", 3, Sample, "add", 110, 3 * 64 - 100),
        ("dump/tokenizers", 3, kmeans, "fit_kmeans", 3, 2),
        ("exp", 6, draft_training, "compute_ctc_loss", 75, 20),
    ],
)
def test_sampling_clustering_and_the_drafter_go_on_where_they_were_killed(
    built, recipe, folder, stage, owner, name, last_call, most_calls_left
):
    shutil.rmtree(recipe.folder / folder)
    real, setting = getattr(owner, name), "resources.checkpoint_seconds=0"
    with mock.patch.object(owner, name, dying_at(real, last_call)), pytest.raises(Killed):
        recipe.run(setting)
    with mock.patch.object(owner, name, dying_at(real, most_calls_left)):
        recipe.run(setting, stop_stage=stage)
    file = (
        "dump/tokenizers/b/model/codebook.safetensors" if stage == 3 else "exp/multiview/train/model/speech.safetensors"
    )
    again, undisturbed = (load_file(one.folder / file) for one in (recipe, built))
    key = "centroids" if stage == 3 else "drafter.head.weight"
    assert torch.allclose(again[key], undisturbed[key], atol=1e-6)
