"""Prints the table of jobs in a list, with every id whole so that it can be pasted."""

from collections.abc import Mapping, Sequence
from typing import Any

from jobctl.cli import output

_LONGEST_ID_IN_A_ROW = 36  # a UUID
_ID_IS_ABOVE = "  ^"
# A narrow screen loses these, in this order.
_SPARE_COLUMNS = ("QUEUE", "WHEN", "VERSION", "CAUSE")

_Columns = dict[str, list[object]]


def print_jobs(jobs: Sequence[Mapping[str, Any]], *, with_state: bool) -> None:
    """Print a row for each job. On a narrow screen, a long id gets a line above its row."""
    columns = _columns(jobs, with_state)
    long_ids = []
    if not _fits(columns):
        long_ids = [job["id"] for job in jobs if _is_long(job["id"])]
        columns["ID"] = [_ID_IS_ABOVE if _is_long(job["id"]) else job["id"] for job in jobs]
    for header in _SPARE_COLUMNS:
        if not _fits(columns):
            columns.pop(header, None)
    screen = output.console()
    with screen.capture() as captured:
        screen.print(output.table(list(columns), zip(*columns.values(), strict=True)))
    for line in captured.get().splitlines():
        if long_ids and line.startswith(_ID_IS_ABOVE):
            output.say(long_ids.pop(0), wrap=False)
        print(line.rstrip())


def _columns(jobs: Sequence[Mapping[str, Any]], with_state: bool) -> _Columns:
    """Return the cells under each header, without the columns that say nothing."""
    has_versions = any(job["version"] != 1 for job in jobs)
    columns: _Columns = {
        "ID": [job["id"] for job in jobs],
        "WIRE NAME": [output.name_of(job["wire_name"]) for job in jobs],
        "VERSION": [str(job["version"] or "?") for job in jobs if has_versions],
        "STATE": [_state_of(job) for job in jobs if with_state],
        "QUEUE": [job["queue"] for job in jobs],
        "CAUSE": [job["cause"] or job["reason"] for job in jobs],
        "WHEN": [job["failed_at"] or job["due_at"] or job["enqueued_at"] for job in jobs],
        "VERDICT": [job.get("verdict") for job in jobs],
    }
    return {header: cells for header, cells in columns.items() if any(cells)}


def _state_of(job: Mapping[str, Any]) -> str:
    """Return a job's state for the table, where `stalled` and `stuck` take its place."""
    return next((word for word in ("stalled", "stuck") if job[word]), str(job["state"]))


def _fits(columns: _Columns) -> bool:
    return output.fits(list(columns), list(zip(*columns.values(), strict=True)))


def _is_long(job_id: str) -> bool:
    return len(output.plain(job_id)) > _LONGEST_ID_IN_A_ROW
