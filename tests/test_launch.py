"""GPU allocation, the GPU preflight check and the choice of a torch build, against a fake nvidia-smi."""

import argparse
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from commands import ROOT, cli, shell
from espnet2.train.distributed_utils import resolve_distributed_mode

from espnet_ext.common import gpu_check
from espnet_ext.common.errors import UserError
from espnet_ext.common.gpus import list_visible_devices
from espnet_ext.recipe import rounds
from espnet_ext.recipe.gpu_preflight import plan_gpu_check
from espnet_ext.recipe.launch.gpu_pool import GpuPool, release_gpus
from espnet_ext.recipe.launch.slurm import parse_time_limit
from espnet_ext.recipe.outcomes import record_outcome
from espnet_ext.recipe.run import Run, RunOptions
from espnet_ext.training.placement import ATTEMPT_VARIABLE, Placement
from espnet_ext.training.task import build_distributed_arguments

H100, V100, B200, K80 = "NVIDIA H100, 9.0", "Tesla V100-SXM2-32GB, 7.0", "NVIDIA B200, 10.0", "Tesla K80, 3.7"
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel must fail")


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    """A function that installs an nvidia-smi with the given GPUs."""

    def install_nvidia_smi(count, model=H100, driver="580.95.05", listing=None):
        name = model.partition(",")[0]
        listing = listing or "\n".join(f"GPU {index}: {name} (UUID: GPU-{index}a{index}b)" for index in range(count))
        table = "\n".join(f"GPU-{index}a{index}b, {model}, {driver}" for index in range(count))
        script = tmp_path / "bin/nvidia-smi"
        script.write_text(f"#!/bin/sh\nif [ $1 = -L ]; then echo '{listing}'; else echo '{table}'; fi\n")
        script.chmod(0o755)

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install_nvidia_smi


def launch_jobs(directory, job_count, *options, concurrency=1):
    """Each job waits until `concurrency` jobs have started, and fails if another job has one of its GPUs."""
    script = f"""cd "$0"; gpus=${{CUDA_VISIBLE_DEVICES//,/ }}; mkdir $gpus || exit 9
        echo $CUDA_VISIBLE_DEVICES >TASK.out
        for _ in {{1..400}}; do [ $(ls *.out | wc -l) -ge {concurrency} ] && break; sleep 0.02; done
        sleep 0.1; rmdir $gpus; [ $(ls *.out | wc -l) -ge {concurrency} ]"""
    done = cli("launch", *options, f"TASK=1:{job_count}", directory / "TASK.log", "bash", "-c", script, directory)
    assert done.status == 0, done.err
    return [(directory / f"{number}.out").read_text().strip() for number in range(1, job_count + 1)]


def test_eight_one_gpu_jobs_run_at_once_on_a_gpu_each(fake_gpus, tmp_path):
    fake_gpus(8)
    assert launch_jobs(tmp_path, 8, "--gpu", 1, concurrency=8) == list("01234567")


def test_jobs_wait_for_the_inherited_gpus(fake_gpus, tmp_path, monkeypatch):
    fake_gpus(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,2,GPU-3a,5,7")
    assert set(launch_jobs(tmp_path, 5, "--gpu", 2, "--max-jobs-run", 5, concurrency=2)) == {"6,2", "GPU-3a,5"}


def test_a_gang_starts_together_or_is_refused(fake_gpus, tmp_path):
    fake_gpus(4)
    options = "--gang", "--gpu", 2, "--max-jobs-run", 1
    assert launch_jobs(tmp_path, 2, *options, concurrency=2) == ["0,1", "2,3"]
    assert "count is 6, but nvidia-smi -L lists 4" in cli("launch", *options, "N=1:3", tmp_path / "N", "true").refusal


def test_launchers_share_the_gpus_of_one_machine(fake_gpus, tmp_path):
    fake_gpus(2)
    leases = GpuPool(1, 1).acquire_gpus()
    assert launch_jobs(tmp_path, 2, "--gpu", 1) == ["1", "1"]
    assert GpuPool(2, 1).acquire_gpus() is None
    assert [lease.device.identifier for lease in GpuPool(2, 2).acquire_gpus()] == ["1", "0"]
    release_gpus(leases)


def test_a_launcher_inside_a_job_uses_that_jobs_gpu(fake_gpus, tmp_path):
    fake_gpus(1)
    inner = "espnet-ext", "launch", "--gpu", 1, "INNER=1:1", tmp_path / "inner.log", "printenv", "CUDA_VISIBLE_DEVICES"
    assert shell("timeout", 30, "espnet-ext", "launch", "--gpu", 1, "OUTER=1:1", tmp_path / "log", *inner).status == 0
    assert (tmp_path / "inner.log").read_text().endswith("\n0\n")


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [("", []), ("-1", []), ("NoDevFiles", []), ("1,-1,0", ["1"]), ("0, 1", ["0", "1"]), ("0,2,1", ["0"])],
)
def test_cuda_visible_devices_ends_at_its_first_invalid_entry(fake_gpus, monkeypatch, inherited, expected):
    fake_gpus(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert [device.identifier for device in list_visible_devices()] == expected


def test_mig_instances_replace_their_gpu(fake_gpus):
    instances = "".join(f"  MIG 3g.40gb     Device  {index}: (UUID: MIG-{index}c)\n" for index in range(2))
    fake_gpus(2, listing=f"GPU 0: NVIDIA A100 (UUID: GPU-0a)\n{instances}GPU 1: NVIDIA A100 (UUID: GPU-1a)")
    assert [device.identifier for device in list_visible_devices()] == ["MIG-0c", "MIG-1c", "1"]


@pytest.mark.parametrize(("stage", "expected"), [(4, ["0", "1", "2"]), (6, ["0,1", "2,3", "0,1"]), (5, [None] * 3)])
def test_jobs_of_run_pl_take_gpus_round_robin(fake_gpus, stage, expected):
    fake_gpus(4)
    for job, identifiers in enumerate(expected, 1):
        with mock.patch.dict(os.environ):
            rounds._divide_host(mock.Mock(**{"options.ngpu": 2}), stage, job, 3)
            assert os.environ.get("CUDA_VISIBLE_DEVICES") == identifiers


@pytest.mark.parametrize(
    ("model", "driver", "expected_backend", "expected_message"),
    [
        (H100, "580.95.05", "cu130", ""),
        (H100, "550.54.15", "cu126", ""),
        (V100, "580.95.05", "cu126", ""),
        (B200, "590.44", "cu130", ""),
        (B200, "570.86.10", "", "update the NVIDIA driver to 580"),
        (V100, "515.65.01", "", "update the NVIDIA driver to 525"),
        (K80, "470.256.02", "", "no torch build has kernels for Tesla K80"),
    ],
)
def test_the_installer_chooses_a_build_without_dependencies(
    fake_gpus, model, driver, expected_backend, expected_message
):
    fake_gpus(2, model, driver)
    done = shell(sys.executable, "-S", "-m", "espnet_ext.common.gpus", cwd=ROOT)
    assert done.ok.strip() == expected_backend
    assert expected_message in done.err


def test_install_sh_follows_the_gpu_and_keeps_its_build_on_a_login_node(fake_gpus, tmp_path):
    tools = tmp_path / "checkout/tools"
    for directory in (".bootstrap/bin", "venv/bin"):
        (tools / directory).mkdir(parents=True)
    for name in ("setup.py", "pyproject.toml", "tools/install.sh", "tools/bootstrap.sh", "tools/constraints.txt"):
        shutil.copy(ROOT / name, tools.parent / name)
    for name in ("__init__.py", "common/__init__.py", "common/errors.py", "common/gpus.py"):
        (tools.parent / "espnet_ext" / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / "espnet_ext" / name, tools.parent / "espnet_ext" / name)
    for name in ("python", "sclite"):
        (tools / "venv/bin" / name).symlink_to(sys.executable)
    uv, calls = tools / ".bootstrap/bin/uv", tmp_path / "calls"
    uv.write_text(f'#!/bin/bash\n. {tools}/bootstrap.sh\necho "uv $uv_version"\n[ $1 != pip ] || echo "$*" >>{calls}')
    uv.chmod(0o755)
    for count, model in ((1, H100), (1, V100), (0, V100)):
        fake_gpus(count, model)
        assert shell(tools / "install.sh", PYTHON=sys.executable).status == 0
    default_call, legacy_call = calls.read_text().splitlines()
    assert "--constraint tools/constraints.txt" in default_call and "--torch-backend" not in default_call
    assert "--torch-backend cu126 --reinstall" in legacy_call
    constraints = (tools / "venv/.constraints.txt").read_text()
    assert "\ntorch==" in constraints and "nvidia" not in constraints


@needs_no_gpu
@pytest.mark.parametrize(
    ("count", "model", "driver", "pattern"),
    [
        (1, V100, "580.95.05", r"Architecture mismatch.*V100.*\n.*(BACKEND=|backend )cu126"),
        (1, H100, "550.54.15", r"Driver mismatch.*needs driver 580.*550.54.15.*\n.*(BACKEND=|backend )cu126"),
        (1, B200, "570.86.10", "update the NVIDIA driver to 580"),
        (1, H100, "580.95.05", "The build supports NVIDIA H100"),
        (0, H100, "580.95.05", "lists no usable GPU"),
    ],
)
def test_a_failed_kernel_is_explained(fake_gpus, monkeypatch, count, model, driver, pattern):
    fake_gpus(count, model, driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_75 sm_80 sm_90 sm_100 compute_120", raising=False)
    with pytest.raises(UserError, match=pattern):
        gpu_check.check_gpus(1)


@needs_no_gpu
def test_run_sh_refuses_an_unusable_gpu_before_any_download(fake_gpus, tmp_path):
    fake_gpus(1, V100, "550.54.15")
    assert cli("init", "demo", tmp_path / "demo").status == 0
    message = shell(tmp_path / "demo/run.sh", HF_HOME=tmp_path / "hub", HF_HUB_OFFLINE=1).refusal
    assert "Tesla V100" in message and "cu126" in message
    assert not (tmp_path / "hub").exists() and not (tmp_path / "demo/data").exists()


def create_run(directory, **options):
    defaults = {"config": "conf/default.yaml", "train_set": "train", "valid_set": "dev", "ngpu": 1}
    return Run(RunOptions(recipe=directory, **defaults | options))


def test_the_gpu_check_runs_once_for_a_setup(fake_gpus, tmp_path):
    fake_gpus(1)
    assert cli("init", "demo", tmp_path / "demo").status == 0
    for options in ({"ngpu": 0}, {"stop_stage": 2}, {"stage": 8}):
        assert plan_gpu_check(create_run(tmp_path / "demo", **options), "launch") is None
    run = create_run(tmp_path / "demo")
    with pytest.raises(UserError), record_outcome(plan_gpu_check(run, "launch"), 1):
        raise UserError("mismatch")
    with record_outcome(plan_gpu_check(run, "launch"), 1):
        pass
    assert plan_gpu_check(run, "launch") is None
    assert plan_gpu_check(run, "launch --slurm")
    fake_gpus(1, driver="550.54.15")
    assert plan_gpu_check(run, "launch")


def test_a_finished_recipe_needs_no_gpu_check(recipe, monkeypatch):
    monkeypatch.chdir(recipe.folder)
    with mock.patch.dict(os.environ):
        assert plan_gpu_check(create_run(recipe.folder, test_sets=["test"]), "new") is None
        assert plan_gpu_check(create_run(recipe.folder, test_sets=["test"], overrides=["train.epochs=1"]), "new")


def test_a_restarted_job_skips_its_finished_parts(tmp_path):
    artifacts = [mock.Mock(**{"parts.return_value": 2, "run.shown.return_value": "units"}) for _ in range(2)]
    for index, artifact in enumerate(artifacts):
        artifact.part_file.return_value = tmp_path / str(index)
    (tmp_path / "0").touch()
    type(artifacts[0]).build = build = mock.Mock(side_effect=lambda *_: (tmp_path / "1").touch())
    for _ in range(2):
        rounds._do(artifacts, 0)
    build.assert_called_once_with(artifacts[1:], 0)


@pytest.mark.parametrize(
    ("gpus", "nodes", "is_distributed", "spawns"),
    [(0, 1, False, False), (1, 1, False, False), (2, 1, True, True), (1, 2, True, False), (2, 2, True, True)],
)
def test_inherited_ranks_are_ignored(tmp_path, monkeypatch, gpus, nodes, is_distributed, spawns):
    for name, value in {"WORLD_SIZE": "8", "RANK": "5", "LOCAL_RANK": "5", ATTEMPT_VARIABLE: "7.1"}.items():
        monkeypatch.setenv(name, value)
    arguments = build_distributed_arguments(Placement(gpus, 0, nodes, tmp_path / "shared"), tmp_path / "local")
    args = argparse.Namespace(**arguments, dist_launcher=None)
    resolve_distributed_mode(args)
    assert (args.distributed, args.multiprocessing_distributed) == (is_distributed, spawns)
    assert args.dist_init_method == f"file://{tmp_path}/{'shared' if nodes > 1 else 'local'}.7.1"


def test_time_limits_are_read_as_sbatch_reads_them():
    expected = {"90": 90, "1:30": 2, "2:30:00": 150, "1-2": 1560, "1-0:30": 1470, "1-00:00:01": 1441, "UNLIMITED": 0}
    assert {text: parse_time_limit(text) for text in expected} == expected
    with pytest.raises(UserError, match="'2h' is not"):
        parse_time_limit("2h")


@pytest.mark.cuda
def test_the_gpu_check_passes_and_counts_real_gpus():
    gpu_count = torch.cuda.device_count()
    assert len(list_visible_devices()) == gpu_count
    gpu_check.check_gpus(gpu_count)
    assert gpu_check._diagnose_failure().startswith("The build supports")
    with pytest.raises(UserError, match="lower --ngpu"):
        gpu_check.check_gpus(gpu_count + 1)


@pytest.mark.cuda
def test_a_launched_job_sees_one_real_gpu(tmp_path):
    code = "import torch; print(torch.cuda.device_count(), int(torch.ones(3, device='cuda').sum()))"
    assert cli("launch", "--gpu", 1, "TASK=1:1", tmp_path / "log", sys.executable, "-c", code).status == 0
    assert (tmp_path / "log").read_text().endswith("\n1 3\n")
