"""What did jobctl change?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from jobctl.model import Selection, State
from jobctl.operations.journal import DONE, read_journal

UNKNOWN = "unknown"


@dataclass
class Run:
    run: str
    at: datetime
    who: str
    action: str
    store: dict[str, str]
    archive: str | None
    outcomes: dict[str, int] = field(default_factory=Counter)
    wire_names: list[str | None] = field(default_factory=list)


def changes(path: Path, selection: Selection) -> Iterator[dict[str, Any]]:
    """Each selected job that a run set out to change, with the outcome. Errors are masked."""
    for intent, outcome in _batches(path, selection.since):
        if selection.until and intent["at"] > selection.until:
            continue
        run = {key: intent.get(key) for key in ("run", "at", "who", "action", "store", "archive")}
        for job in intent["jobs"]:
            if _selected(job, selection):
                result = outcome and outcome["skipped"].get(job["id"], DONE[intent["action"]])
                job["error"] = job.pop("masked_error")
                yield {**job, **run, "outcome": str(result or UNKNOWN)}


def runs(path: Path, selection: Selection) -> list[Run]:
    """The runs that touched a selected job, oldest first."""
    found: dict[str, Run] = {}
    for change in changes(path, selection):
        if change["run"] not in found:
            fields = ("run", "at", "who", "action", "store", "archive")
            found[change["run"]] = Run(*(change[name] for name in fields))
        run = found[change["run"]]
        run.outcomes[change["outcome"]] += 1
        if change["wire_name"] not in run.wire_names:
            run.wire_names.append(change["wire_name"])
    return sorted(found.values(), key=lambda run: run.at)


def _batches(
    path: Path, since: datetime | None
) -> Iterator[tuple[dict[str, Any], dict[str, Any] | None]]:
    """Each intent with its outcome. A run that was cut off leaves one intent without."""
    open_intents: dict[tuple[str, int], dict[str, Any]] = {}
    for line in read_journal(path, since=since):
        key = (line["run"], line["batch"])
        if line["event"] == "intent":
            open_intents[key] = line
        elif key in open_intents:
            yield open_intents.pop(key), line
    yield from ((intent, None) for intent in open_intents.values())


def _selected(job: dict[str, Any], selection: Selection) -> bool:
    asked = ((selection.ids, "id"), (selection.queues, "queue"), (selection.causes, "cause"))
    return selection.admits(job["wire_name"], job["version"], State(job["state"])) and all(
        not values or job[key] in values for values, key in asked
    )
