"""How the jobs of a round ended."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import read_json, write_json

_LOG_TAIL = 15


def _get_outcome_file(round_file: Path, job: int) -> Path:
    return round_file.with_suffix(f".{job}.json")


def clear_outcome(round_file: Path, job: int) -> None:
    _get_outcome_file(round_file, job).unlink(missing_ok=True)


@contextmanager
def record_outcome(round_file: Path, job: int) -> Iterator[None]:
    """Stores whether the block succeeded, with the message of an error that the user can fix."""
    outcome_file = _get_outcome_file(round_file, job)
    clear_outcome(round_file, job)
    try:
        yield
    except (UserError, OSError) as error:
        write_json(outcome_file, {"error": str(error)})
        raise
    write_json(outcome_file, {})


def has_succeeded(round_file: Path, job: int) -> bool:
    return (outcome_file := _get_outcome_file(round_file, job)).is_file() and read_json(outcome_file) == {}


def confirm(round_file: Path, log_pattern: str) -> None:
    """Goes by the jobs' own word, not the launcher's. A failed job is named, with its message or its log's end."""
    this, reports = read_json(round_file), dict[int, Any]()
    for job in range(1, len(this["shares"]) + 1):
        outcome = _get_outcome_file(round_file, job)
        reports[job] = read_json(outcome) if outcome.is_file() else None
    if all(report == {} for report in reports.values()):
        return
    explained = {job: report["error"] for job, report in reports.items() if report}
    lines = []
    for job in explained or [job for job, report in reports.items() if report is None]:
        log = Path(log_pattern.replace("JOB", str(job)))
        if job in explained:
            lines.append(f"job {job} of {this['name']} failed (log: {log}): {explained[job]}")
        elif log.is_file():
            with log.open(errors="replace") as file:
                lines.append(
                    f"job {job} of {this['name']} failed. The end of {log}:\n{''.join(deque(file, _LOG_TAIL))}"
                )
    raise UserError("\n".join(lines) or f"the jobs of {this['name']} did not start: check cmd.sh")
