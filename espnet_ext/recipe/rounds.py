"""A stage runs in rounds. Each round hands all work whose inputs are ready to one array of jobs."""

import os
import shutil
import socket
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of, read_json, write_json
from espnet_ext.common.gpus import list_visible_devices
from espnet_ext.common.parallel import cores
from espnet_ext.common.progress import note, progress
from espnet_ext.recipe.artifact import Artifact
from espnet_ext.recipe.launch import CONCURRENCY_VARIABLE
from espnet_ext.recipe.launch.gpu_pool import build_gpu_environment
from espnet_ext.recipe.outcomes import record_outcome
from espnet_ext.recipe.plan import needs, plan
from espnet_ext.recipe.run import GPU_STAGES, Run
from espnet_ext.recipe.stages.decoders import TrainedDecoder


def _finish_without_jobs(artifact: Artifact) -> bool:
    if artifact.recover() and artifact.built:
        return True
    parts = [artifact.part_file(part) for part in range(artifact.parts())]
    if not parts or not all(part.is_file() for part in parts):
        return False
    artifact.merge(parts)
    artifact.commit()
    return True


def _ready(run: Run, stage: int) -> list[Artifact]:
    """Completes what needs no job, and returns what needs one and can start."""
    ready = []
    for artifact in plan(run, stage):
        if artifact.built or not all(needed.built for needed in needs(artifact)):
            continue
        if artifact.stage < stage:
            raise UserError(f"{run.shown(artifact.directory)} changed during the run: start it again")
        if not _finish_without_jobs(artifact):
            ready.append(artifact)
    return ready


def next_round(run: Run, stage: int) -> tuple[int, Path] | None:
    """The number of jobs and the file that tells them their tasks, or None once the stage is done."""
    groups: dict[object, list[Artifact]] = defaultdict(list)
    for artifact in _ready(run, stage):
        artifact.prepare()
        groups[type(artifact), artifact.group].append(artifact)
    tasks = []
    for group in groups.values():
        for part in range(max(1, group[0].parts())):
            if lacking := [str(one.manifest) for one in group if not one.part_file(part).is_file()]:
                tasks.append({"artifacts": lacking, "part": part})
    if not tasks:
        return None
    options = run.options
    ranks = stage == TrainedDecoder.stage and options.num_nodes > 1
    if ranks:
        shares = [tasks[:1]] * options.num_nodes
    else:
        jobs = min(max(options.nj, options.ngpu if stage != TrainedDecoder.stage else 1), len(tasks))
        shares = [tasks[job::jobs] for job in range(jobs)]
    file = Run.file_in(run.exp).with_name("rounds") / f"{uuid.uuid4().hex[:8]}.json"
    header = {"name": f"stage {stage}", "stage": stage, "host": _host(), "ranks": ranks}
    write_json(file, header | {"run": run.saved(), "shares": shares})
    return len(shares), file


def _host() -> str:
    return f"{socket.gethostname()} {os.environ.get('SLURM_JOB_ID', '')}"


def _divide_host(run: Run, stage: int, job: int, job_count: int) -> None:
    """Restricts this job to its part of the cores and GPUs of the host that all jobs of the round run on."""
    concurrency = os.environ.get(CONCURRENCY_VARIABLE)
    os.environ["OMP_NUM_THREADS"] = str(max(1, cores() // int(concurrency or job_count)))
    if concurrency or not run.options.ngpu or stage not in GPU_STAGES:
        return
    # Kaldi's run.pl assigns no GPUs, so its jobs take them round-robin.
    gpu_count, devices = run.options.ngpu if stage == TrainedDecoder.stage else 1, list_visible_devices()
    if len(devices) > gpu_count:
        first_index = (job - 1) % (len(devices) // gpu_count) * gpu_count
        os.environ.update(build_gpu_environment(devices[first_index : first_index + gpu_count]))


def work(round_file: Path, job: int) -> None:
    """Runs one job's tasks, and records its outcome. After a requeue, finished tasks are skipped."""
    this = read_json(round_file)
    with record_outcome(round_file, job):
        run = Run.restore(this["run"])
        if this["host"] == _host():  # On a cluster each job has its own allocation.
            _divide_host(run, this["stage"], job, len(this["shares"]))
        os.environ["RAYON_NUM_THREADS"] = str(cores())
        os.chdir(run.options.recipe)
        run.node = job - 1 if this["ranks"] else 0
        artifacts = {str(artifact.manifest): artifact for artifact in plan(run, this["stage"])}
        for task in progress(this["shares"][job - 1], f"{this['name']}, job {job}"):
            _do([artifacts[name] for name in task["artifacts"]], task["part"])


def _do(together: Sequence[Artifact], part: int) -> None:
    first, run = together[0], together[0].run
    names = ", ".join(run.shown(one.directory) for one in together)
    note(f"building {names}, part {part + 1} of {first.parts() or 1}")
    if first.parts():
        if unfinished := [artifact for artifact in together if not artifact.part_file(part).is_file()]:
            type(first).build(unfinished, part)
        return
    with ExitStack() as held:
        for one in together:  # A cluster may still be running a job of a run that was killed.
            name = digest_of([str(one.manifest), run.node])[:16]
            held.enter_context(FileLock(Run.file_in(run.exp).with_name("locks") / name))
            run.states.pop(one.manifest, None)
        together = [one for one in together if not one.built]
        for one in together:
            if not one.resumes:
                shutil.rmtree(one.workspace, ignore_errors=True)
            one.workspace.mkdir(parents=True, exist_ok=True)
        if together:
            type(first).build(together, part)
        for one in together if run.node == 0 else ():
            one.commit()
