"""Jobs as processes of this machine."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from espnet_ext.common.parallel import cores
from espnet_ext.common.progress import note
from espnet_ext.recipe.launch import CONCURRENCY_VARIABLE
from espnet_ext.recipe.launch.array import Exit, Job, run_array
from espnet_ext.recipe.launch.gpu_pool import GpuLease, GpuPool, build_gpu_environment, release_gpus

_POLL_SECONDS = 0.05


def _start_process(job: Job, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    with job.log.open("w") as log:
        print(f"# {shlex.join(job.command)}", file=log, flush=True)
        # File descriptors are inherited, since the driver's locks are among them.
        return subprocess.Popen(
            job.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, close_fds=False, env=os.environ | variables
        )


class LocalAllocation:
    def __init__(self, gang: Sequence[Job], leases: list[GpuLease], concurrency: int) -> None:
        self.leases, self.processes = leases, list[tuple[Job, subprocess.Popen[bytes]]]()
        gpus_per_job = len(leases) // len(gang)
        try:
            for index, job in enumerate(gang):
                devices = [lease.device for lease in leases[index * gpus_per_job :][:gpus_per_job]]
                variables = build_gpu_environment(devices) | {CONCURRENCY_VARIABLE: str(concurrency)}
                self.processes.append((job, _start_process(job, variables)))
        except BaseException:
            self.stop()
            raise

    def poll(self) -> Exit | None:
        exits = [Exit(job, status) for job, process in self.processes if (status := process.poll()) is not None]
        return next(
            (job_exit for job_exit in exits if job_exit.status), exits[0] if len(exits) == len(self.processes) else None
        )

    def stop(self) -> None:
        """Sends SIGKILL, which is safe: all outputs are written atomically, and work is resumed."""
        for _, process in self.processes:
            if process.poll() is not None:
                continue
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()
            process.wait()
        release_gpus(self.leases)


def run_locally(gangs: Sequence[Sequence[Job]], gpus_per_job: int, jobs_per_gpu: int, max_running: int | None) -> int:
    """Runs at most `max_running` gangs at once: by default as many as the GPUs allow, or else one per core."""
    gang_size = len(gangs[0])
    pool = GpuPool(gpus_per_job * gang_size, jobs_per_gpu)
    capacity = len(pool.devices) * jobs_per_gpu // pool.required_count if gpus_per_job else max_running or cores()
    running_limit = min(capacity, max_running or capacity, len(gangs))
    has_reported_wait = False

    def start_gang(gang: Sequence[Job]) -> LocalAllocation | None:
        nonlocal has_reported_wait
        if (leases := pool.acquire_gpus()) is not None:
            return LocalAllocation(gang, leases, running_limit * gang_size)
        if not has_reported_wait:
            note(f"job {gang[0].number} is waiting for a GPU that another run uses")
            has_reported_wait = True
        return None

    return run_array(gangs, start_gang, running_limit, _POLL_SECONDS)
