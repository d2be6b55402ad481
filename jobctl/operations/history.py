"""What did jobctl change?"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from jobctl.model import Selection
from jobctl.operations.journal import DONE, JournalFile, Line
from jobctl.operations.select import is_pattern, matching

UNKNOWN = "unknown"
_OF_A_RUN = ("run", "at", "who", "action", "store", "archive")


@dataclass
class PastRun:
    run: str
    at: datetime
    who: str
    action: str
    store: dict[str, str]
    archive: str | None
    outcomes: dict[str, int] = field(default_factory=Counter)
    wire_names: list[str | None] = field(default_factory=list)


class History(NamedTuple):
    runs: list[PastRun]  # oldest first
    has_earlier: bool
    jobs: Iterator[dict[str, Any]]  # those of the runs, read when they are asked for


def history(file: JournalFile, selection: Selection, limit: int | None) -> History:
    """The last `limit` runs that touched a selected job. It reads back no further than them."""
    found: dict[str, PastRun] = {}
    begun, start = set(), 0
    for start, intent, outcome in _batches_backwards(file, selection.since):  # noqa: B007
        for change in _changes(intent, outcome, selection):
            run = found.setdefault(change["run"], PastRun(*map(change.__getitem__, _OF_A_RUN)))
            run.at = change["at"]
            run.outcomes[change["outcome"]] += 1
            if change["wire_name"] not in run.wire_names:
                run.wire_names.append(change["wire_name"])
        if intent["batch"] == 1 and intent["run"] in found:
            begun.add(intent["run"])
            if limit and len(found) > limit and begun >= {r.run for r in _last(found, limit)}:
                break
    runs = _last(found, limit or len(found))
    ids = {run.run for run in runs}
    lines = (line for line in file.forwards(start, selection.since) if line["run"] in ids)
    return History(runs, len(found) > len(runs), changes(lines, selection))


def _last(found: dict[str, PastRun], limit: int) -> list[PastRun]:
    return sorted(found.values(), key=lambda run: run.at, reverse=True)[:limit][::-1]


def _batches_backwards(
    file: JournalFile, since: datetime | None
) -> Iterator[tuple[int, Line, Line | None]]:
    outcomes: dict[tuple[str, int], Line] = {}
    for start, line in file.backwards(since):
        if line["event"] == "outcome":
            outcomes[line["run"], line["batch"]] = line
        else:
            yield start, line, outcomes.pop((line["run"], line["batch"]), None)


def changes(lines: Iterable[Line], selection: Selection) -> Iterator[dict[str, Any]]:
    """Each selected job that a run set out to change, with the outcome. Errors are masked."""
    intents: dict[tuple[str, int], Line] = {}
    for line in lines:
        key = (line["run"], line["batch"])
        if line["event"] == "intent":
            intents[key] = line
        elif key in intents:
            yield from _changes(intents.pop(key), line, selection)
    for intent in intents.values():  # of runs that were cut off
        yield from _changes(intent, None, selection)


def _changes(intent: Line, outcome: Line | None, selection: Selection) -> Iterator[dict[str, Any]]:
    if selection.until and intent["at"] > selection.until:
        return
    run, done = {key: intent.get(key) for key in _OF_A_RUN}, DONE.get(intent["action"], "changed")
    asked = ((selection.ids, "id"), (selection.queues, "queue"), (selection.causes, "cause"))
    patterns = list(filter(is_pattern, selection.names))
    for job in intent["jobs"]:
        name = job["wire_name"]
        pattern = next((each for each in patterns if matching(each, [name or ""])), None)
        if selection.admits(pattern or name, job["version"], job["state"]) and all(
            not values or job[key] in values for values, key in asked
        ):
            job["error"] = job.pop("masked_error")
            result = outcome["skipped"].get(job["id"], done) if outcome else UNKNOWN
            yield {**job, **run, "outcome": result}
