"""Answers `history`: reads past changes back from the local journal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from jobctl.common.disk_collections import Pending
from jobctl.common.name_patterns import matching
from jobctl.errors import JobctlError
from jobctl.model import Selection
from jobctl.operations.filters import passes_error
from jobctl.operations.journal import UNKNOWN, JournalFile, Line, outcome_of

_MOST_RUNS = 250_000  # which take about 400 MB
_OF_A_RUN = ("run", "at", "who", "action", "store", "archive", "note")


@dataclass
class PastRun:
    """A summary of one command that changed jobs, or a queue."""

    run: str
    at: datetime
    who: str
    action: str
    store: dict[str, str]
    archive: str | None  # a path on the machine of `who`
    note: str | None
    outcomes: dict[str, int] = field(default_factory=Counter)
    wire_names: list[str | None] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # what an edit changed
    queue: str | None = None  # that was paused or resumed
    undoes: str | None = None  # a run
    undone_by: list[str] = field(default_factory=list)  # runs
    local: bool = True  # this machine's journal has it
    shared: bool = False  # the shared journal has it
    archive_shared: bool = False

    @classmethod
    def from_line(cls, line: Mapping[str, Any]) -> "PastRun":
        """Return the run of an intent, or of a summary in the shared journal, with no jobs yet."""
        fields: dict[str, Any] = {key: line.get(key) for key in (*_OF_A_RUN, "queue", "undoes")}
        return cls(**fields, changes=line.get("changes", []))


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
        add_batch(found, intent, outcome, selection)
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


def add_batch(
    found: dict[str, PastRun], intent: Line, outcome: Line | None, selection: Selection
) -> None:
    """Count what a batch did to the selected jobs, or to a selected queue, in its run."""
    jobs = list(_changes(intent, outcome, selection))
    outcomes = [job["outcome"] for job in jobs]
    if "queue" in intent and _selects_queue(intent, selection):
        outcomes.append(outcome_of(intent["queue"], outcome) if outcome else UNKNOWN)
    if not outcomes:
        return
    if intent["run"] not in found:
        found[intent["run"]] = PastRun.from_line(intent)
    run = found[intent["run"]]
    run.at = min(run.at, intent["at"])
    run.outcomes = Counter(run.outcomes) + Counter(outcomes)
    run.wire_names = list(dict.fromkeys([*run.wire_names, *(job["wire_name"] for job in jobs)]))


def is_in_period(at: datetime, selection: Selection) -> bool:
    return (selection.since or at) <= at <= (selection.until or at)


def filters_jobs(selection: Selection) -> bool:
    """Return whether a selection asks for more than a period."""
    return replace(selection, since=None, until=None) != Selection()


def _selects_queue(intent: Line, selection: Selection) -> bool:
    """Return whether a change to a queue is selected. No filter on jobs but --queue takes it."""
    return (
        is_in_period(intent["at"], selection)
        and not filters_jobs(replace(selection, queues=frozenset()))
        and (not selection.queues or intent["queue"] in selection.queues)
    )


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
    if not is_in_period(intent["at"], selection):
        return
    run = {key: intent.get(key) for key in _OF_A_RUN}
    asked = ((selection.ids, "id"), (selection.queues, "queue"), (selection.causes, "cause"))
    for job in intent["jobs"]:
        job["via"] = job["wire_name"] if "inner_name" in job else None
        job["wire_name"] = job.pop("inner_name", job["wire_name"])
        names = [name for name in (job["wire_name"], job["via"]) if name]
        wanted = next((each for each in selection.names if matching(each, names)), None)
        if (
            selection.admits(wanted, job["version"], job["state"])
            and all(not values or job[key] in values for values, key in asked)
            and passes_error(job.get("error"), selection)
        ):
            job["error"] = job.pop("masked_error", None)  # the shared journal has none
            yield {**job, **run, "outcome": outcome_of(job["id"], outcome) if outcome else UNKNOWN}
