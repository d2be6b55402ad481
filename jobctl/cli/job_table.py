"""Prints the table of jobs in a list, with every id whole so that it can be pasted."""

from collections.abc import Mapping, Sequence
from typing import Any

from jobctl.cli import output

_LONGEST_ID_IN_A_ROW = 36  # a UUID
_ID_IS_ABOVE = "  ^"
# A narrow screen loses these, in this order.
_SPARE_COLUMNS = ("QUEUE", "WHEN", "VERSION", "CAUSE")


def print_jobs(jobs: Sequence[Mapping[str, Any]], *, with_state: bool) -> None:
    """Print a row for each job. On a narrow screen, a long id gets a line above its row."""
    columns = _columns(jobs, with_state)
    long_ids = []
    if not output.fits(*output.as_rows(columns)):
        long_ids = [job["id"] for job in jobs if _is_long(job["id"])]
        columns["ID"] = [_ID_IS_ABOVE if _is_long(job["id"]) else job["id"] for job in jobs]
    columns = output.narrowed(columns, _SPARE_COLUMNS)
    for line in output.table_lines(*output.as_rows(columns)):
        if long_ids and line.startswith(_ID_IS_ABOVE):
            output.say(long_ids.pop(0), wrap=False)
        print(line)


def _columns(jobs: Sequence[Mapping[str, Any]], with_state: bool) -> output.Columns:
    """Return the cells under each header, without the columns that say nothing."""
    has_versions = any(job["version"] != 1 for job in jobs)
    columns: output.Columns = {
        "ID": [job["id"] for job in jobs],
        "WIRE NAME": [output.name_of(job["wire_name"]) for job in jobs],
        "VERSION": [str(job["version"] or "?") for job in jobs if has_versions],
        "STATE": [
            output.state_of(job["state"], job["stalled"], job["stuck"])
            for job in jobs
            if with_state
        ],
        "QUEUE": [job["queue"] for job in jobs],
        "CAUSE": [job["cause"] or job["reason"] for job in jobs],
        "WHEN": [job["failed_at"] or job["due_at"] or job["enqueued_at"] for job in jobs],
        "VERDICT": [job.get("verdict") for job in jobs],
    }
    return output.without_empty(columns)


def _is_long(job_id: str) -> bool:
    return len(output.plain(job_id)) > _LONGEST_ID_IN_A_ROW
