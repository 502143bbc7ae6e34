"""Runs a job array to its end, shows its progress bars, and stops the rest when one job fails."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from espnet_ext.common.progress import BAR, note


class Job(NamedTuple):
    number: int
    log: Path
    command: list[str]


class Exit(NamedTuple):
    job: Job
    status: int


class Allocation(Protocol):
    """A gang of jobs that were scheduled together. Usually it has one job."""

    def poll(self) -> Exit | None:
        """The exit of a job that failed, or of any job once all have succeeded. None while the gang is running."""

    def stop(self) -> None:
        """Kills the jobs that still run, and frees the resources."""


class _ProgressBars:
    def __init__(self) -> None:
        self.offsets, self.is_terminal = dict[Path, int](), sys.stderr.isatty()

    def show(self, job: Job) -> None:
        if not job.log.is_file():
            return
        with job.log.open("rb") as log:
            log.seek(self.offsets.setdefault(job.log, 0))
            lines = log.read().rpartition(b"\n")[0]
        self.offsets[job.log] += len(lines)
        for bar in [line for line in lines.decode(errors="replace").splitlines() if BAR.match(line)][-1:]:
            print(f"\r  {bar}\033[K" if self.is_terminal else f"  {bar}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        print("\r\033[K" if self.is_terminal else "", end="", file=sys.stderr, flush=True)


def run_array(
    gangs: Sequence[Sequence[Job]],
    start_gang: Callable[[Sequence[Job]], Allocation | None],
    max_running: int,
    poll_seconds: float,
) -> int:
    """Returns the launcher's exit status. `start_gang` returns None while resources are busy, and is then retried."""
    pending, running, bars = list(gangs), dict[Allocation, Sequence[Job]](), _ProgressBars()
    for directory in {job.log.parent for gang in gangs for job in gang}:
        directory.mkdir(parents=True, exist_ok=True)
    try:
        while pending or running:
            while pending and len(running) < max_running and (started := start_gang(pending[0])):
                running[started] = pending.pop(0)
            time.sleep(poll_seconds)
            for allocation, gang in list(running.items()):
                for job in gang:
                    bars.show(job)
                if (result := allocation.poll()) is None:
                    continue
                allocation.stop()
                del running[allocation]
                if result.status:
                    bars.clear()
                    note(f"job {result.job.number} ended with status {result.status}: see {result.job.log}")
                    return 1
        return 0
    finally:
        bars.clear()
        for allocation in running:
            allocation.stop()
