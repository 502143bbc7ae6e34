"""Jobs on Slurm, through submitit. A gang is one Slurm job with a task per node, and is requeued at its time limit."""

import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

import submitit

from espnet_ext.common.errors import UserError
from espnet_ext.recipe.launch.array import Exit, Job, run_array
from espnet_ext.training.placement import ATTEMPT_VARIABLE

_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_QUERIES = 10
_MAX_SIGNAL_DELAY_SECONDS = 90
_STATUS_WITHOUT_RESULT = 137
_SIGTERM_STATUSES = (-signal.SIGTERM, 128 + signal.SIGTERM, 130)  # espnet-ext exits with 130 on SIGTERM.


def parse_time_limit(text: str) -> int:
    """Minutes, rounded up as Slurm does, from any of sbatch's time formats. 0 means no limit."""
    if text.lower() in ("unlimited", "infinite"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise UserError(f"the time limit '{text}' is not MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS:MINUTES:SECONDS")
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
    return math.ceil(seconds / 60)


def _query_state(job_id: str) -> str | None:
    """The job's state, an empty string once it has left the queue, or None if the controller does not answer."""
    # submitit asks sacct, which knows nothing on a cluster without accounting.
    query = subprocess.run(["squeue", "-h", "-j", job_id, "-o", "%T"], capture_output=True, text=True)
    return query.stdout.strip() if query.returncode == 0 or "Invalid job id" in query.stderr else None


class _GangTask(submitit.helpers.Checkpointable):
    """Runs on every node. Being `Checkpointable` makes submitit requeue it; the command resumes from its own files."""

    def __init__(self, gang: Sequence[Job]) -> None:
        self.gang = [job._replace(log=job.log.absolute()) for job in gang]

    def __call__(self) -> int:
        environment = submitit.JobEnvironment()
        job, restart_count = self.gang[environment.global_rank], int(os.environ.get("SLURM_RESTART_COUNT", 0))
        with job.log.open("a" if restart_count else "w") as log:
            if restart_count:
                print(f"# Slurm job {environment.job_id} was requeued: restart {restart_count}", file=log)
            print(f"# {shlex.join(job.command)}", file=log, flush=True)
            status = subprocess.call(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {ATTEMPT_VARIABLE: f"{environment.job_id}.{restart_count}"},
                # Slurm sends submitit's time limit signal to every process of the step.
                preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),
            )
        if status and (status in _SIGTERM_STATUSES or _query_state(environment.job_id) not in ("RUNNING", None)):
            sys.exit(1)  # Slurm is requeuing or cancelling the job, so this attempt must store no result.
        return status


class SlurmAllocation:
    def __init__(self, gang: Sequence[Job], sbatch: Mapping[str, str | bool], max_requeues: int) -> None:
        self.gang, self.queried_at, self.absence_count = gang, time.monotonic(), 0
        options = {"requeue": True} if "no-requeue" not in sbatch else {}
        minutes = parse_time_limit(str(sbatch["time"]))
        srun_arguments = ["--kill-on-bad-exit"]
        if "cpus-per-task" in sbatch:  # srun does not inherit it in Slurm 22.05 to 23.02.
            srun_arguments.append(f"--cpus-per-task={sbatch['cpus-per-task']}")
        try:
            executor = submitit.SlurmExecutor(gang[0].log.parent / "slurm", max_num_timeout=max_requeues)
            executor.update_parameters(
                job_name=gang[0].log.stem,
                time=minutes,
                signal_delay_s=min(_MAX_SIGNAL_DELAY_SECONDS, 10 * minutes),
                nodes=len(gang),
                ntasks_per_node=1,
                srun_args=srun_arguments,
                additional_parameters={**options, **sbatch, "time": minutes},
            )
            self.slurm_job = executor.submit(_GangTask(gang))
        except RuntimeError as error:
            raise UserError(f"Slurm did not take the job: {error}") from error
        self.unfinished = {job.number: self.slurm_job.task(rank) for rank, job in enumerate(gang)}

    def poll(self) -> Exit | None:
        for job in self.gang:
            task = self.unfinished.get(job.number)
            if task is None or not task.paths.result_pickle.exists():
                continue
            del self.unfinished[job.number]
            try:
                status = int(task.result())
            except submitit.core.utils.FailedJobError:
                return self._report_early_end(job, task)
            if status or not self.unfinished:
                return Exit(job, status)
        if time.monotonic() - self.queried_at > _SECONDS_BETWEEN_QUERIES:
            is_absent = _query_state(self.slurm_job.job_id) == ""
            self.queried_at, self.absence_count = time.monotonic(), self.absence_count + 1 if is_absent else 0
        if self.absence_count < 2:  # A result may reach a shared file system after the job has left the queue.
            return None
        job = next(job for job in self.gang if job.number in self.unfinished)
        return self._report_early_end(job, self.unfinished[job.number])

    def _report_early_end(self, job: Job, task: submitit.Job[int]) -> Exit:
        with job.log.open("a") as log:
            print(f"# Slurm job {task.job_id} ended early:\n{task.stderr() or ''}", file=log)
        return Exit(job, _STATUS_WITHOUT_RESULT)

    def stop(self) -> None:
        if self.unfinished:
            self.slurm_job.cancel(check=False)


def run_on_slurm(
    gangs: Sequence[Sequence[Job]], sbatch: Mapping[str, str | bool], max_requeues: int, max_running: int | None
) -> int:
    """`sbatch` holds sbatch's long options, which include `time`. A flag has the value True."""
    return run_array(
        gangs, lambda gang: SlurmAllocation(gang, sbatch, max_requeues), max_running or len(gangs), _POLL_SECONDS
    )
