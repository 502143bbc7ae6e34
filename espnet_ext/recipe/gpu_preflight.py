"""The GPU check that precedes all downloads. It is launched like any GPU job, so on a cluster it tests a GPU node."""

import os
from importlib.metadata import version
from pathlib import Path

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of, read_json, write_json
from espnet_ext.common.gpus import list_gpu_models, list_visible_devices
from espnet_ext.recipe.outcomes import clear_outcome, has_succeeded, record_outcome
from espnet_ext.recipe.plan import plan
from espnet_ext.recipe.run import GPU_STAGES, Run


def plan_gpu_check(run: Run, cuda_cmd: str) -> Path | None:
    """The round file of the check. None if the run has no GPU work, or if the same setup has already passed."""
    options = run.options
    stages = [stage for stage in GPU_STAGES if options.stage <= stage <= options.stop_stage]
    if not options.ngpu or not stages:
        return None
    setup = [version("torch"), list_visible_devices(), list_gpu_models(), options.ngpu, cuda_cmd]
    round_file = Run.file_in(run.exp).with_name("gpu_checks") / f"{digest_of(setup)[:16]}.json"
    if has_succeeded(round_file, 1) or _are_stages_up_to_date(run, stages):
        return None
    clear_outcome(round_file, 1)
    write_json(round_file, {"name": "the GPU check", "shares": [[]], "gpu_count": options.ngpu})
    return round_file


def _are_stages_up_to_date(run: Run, stages: list[int]) -> bool:
    if not Run.file_in(run.exp).is_file():
        return False
    os.environ["HF_HUB_OFFLINE"] = "1"  # Planning would download a model that is not cached.
    try:
        return all(artifact.built for artifact in plan(run, stages[-1]) if artifact.stage in stages)
    except UserError:  # A model or a data directory is missing, so there is work to do.
        return False


def run_gpu_check(round_file: Path) -> None:
    from espnet_ext.common.gpu_check import check_gpus

    with record_outcome(round_file, 1):
        check_gpus(read_json(round_file)["gpu_count"])
