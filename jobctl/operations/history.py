"""Answers `history`: reads past changes back from the journal."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from jobctl.common.disk_collections import Pending
from jobctl.common.name_patterns import matching
from jobctl.errors import JobctlError
from jobctl.model import Selection
from jobctl.operations.journal import DONE, JournalFile, Line

UNKNOWN = "unknown"
_MOST_RUNS = 250_000  # which take about 400 MB
_OF_A_RUN = ("run", "at", "who", "action", "store", "archive")


@dataclass
class PastRun:
    """A summary of one command that changed jobs."""

    run: str
    at: datetime
    who: str
    action: str
    store: dict[str, str]
    archive: str | None
    outcomes: dict[str, int] = field(default_factory=Counter)
    wire_names: list[str | None] = field(default_factory=list)


class JournalBatch(NamedTuple):
    """The lines of one batch."""

    intent: Line
    commits: list[Line]
    outcome: Line | None  # None if the run was cut off, or is still running


class History(NamedTuple):
    """The runs that were found in the journal, and their jobs."""

    runs: list[PastRun]  # oldest first
    has_earlier: bool
    jobs: Iterator[dict[str, Any]]  # those of the runs, read when they are asked for


def history(file: JournalFile, selection: Selection, limit: int | None) -> History:
    """Return the last `limit` runs that touched a selected job. Older lines are not read."""
    found: dict[str, PastRun] = {}
    begun, start = set(), 0
    for start, intent, outcome in _batches_backwards(file, selection.since):  # noqa: B007
        for change in _changes(intent, outcome, selection):
            run = found.setdefault(change["run"], PastRun(*map(change.__getitem__, _OF_A_RUN)))
            run.at = change["at"]
            run.outcomes[change["outcome"]] += 1
            if change["wire_name"] not in run.wire_names:
                run.wire_names.append(change["wire_name"])
        if len(found) > _MOST_RUNS:
            raise JobctlError(
                f"{file.path} has over {_MOST_RUNS:,} runs. Narrow them with --since or --limit."
            )
        if intent["batch"] == 1 and intent["run"] in found:
            begun.add(intent["run"])
            if limit and len(found) > limit and begun >= {r.run for r in _last(found, limit)}:
                break
    runs = _last(found, limit or len(found))
    ids = {run.run for run in runs}
    lines = (line for line in file.forwards(start, selection.since) if line["run"] in ids)
    return History(runs, len(found) > len(runs), changes(lines, selection))


def _last(found: dict[str, PastRun], limit: int) -> list[PastRun]:
    """Return the latest `limit` runs, oldest first."""
    return sorted(found.values(), key=lambda run: run.at, reverse=True)[:limit][::-1]


def _batches_backwards(
    file: JournalFile, since: datetime | None
) -> Iterator[tuple[int, Line, Line | None]]:
    """Yield each batch's offset, intent and outcome, newest first."""
    outcomes: Pending[Line] = Pending()
    for start, line in file.backwards(since):
        if line["event"] == "outcome":
            outcomes.put(_batch_id(line), line)
        elif line["event"] == "intent":
            yield start, line, outcomes.take(_batch_id(line))


def journal_batches(lines: Iterable[Line]) -> Iterator[JournalBatch]:
    """Group lines by batch. The batches of runs that were cut off come last."""
    unfinished: Pending[JournalBatch] = Pending()
    for line in lines:
        key = _batch_id(line)
        if line["event"] == "intent":
            unfinished.put(key, JournalBatch(line, [], None))
        elif batch := unfinished.take(key):
            if line["event"] == "outcome":
                yield batch._replace(outcome=line)
            else:
                batch.commits.append(line)
                unfinished.put(key, batch)
    yield from unfinished


def _batch_id(line: Line) -> str:
    return repr((line["run"], line["batch"]))


def changes(lines: Iterable[Line], selection: Selection) -> Iterator[dict[str, Any]]:
    """Yield each selected job that a run set out to change, with its outcome and masked error."""
    for batch in journal_batches(lines):
        yield from _changes(batch.intent, batch.outcome, selection)


def _changes(intent: Line, outcome: Line | None, selection: Selection) -> Iterator[dict[str, Any]]:
    """Yield the selected jobs of one batch, each with its outcome."""
    if selection.until and intent["at"] > selection.until:
        return
    run, done = {key: intent.get(key) for key in _OF_A_RUN}, DONE.get(intent["action"], "changed")
    asked = ((selection.ids, "id"), (selection.queues, "queue"), (selection.causes, "cause"))
    for job in intent["jobs"]:
        job["via"] = job["wire_name"] if "inner_name" in job else None
        job["wire_name"] = job.pop("inner_name", job["wire_name"])
        names = [name for name in (job["wire_name"], job["via"]) if name]
        wanted = next((each for each in selection.names if matching(each, names)), None)
        if selection.admits(wanted, job["version"], job["state"]) and all(
            not values or job[key] in values for values, key in asked
        ):
            job["error"] = job.pop("masked_error")
            result = outcome["skipped"].get(job["id"], done) if outcome else UNKNOWN
            yield {**job, **run, "outcome": result}
