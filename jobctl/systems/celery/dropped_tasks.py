"""Finds the tasks that failed to route or decode, in a Redis result backend."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

from jobctl.backends.counting import latest
from jobctl.common.formatting import pluralize
from jobctl.errors import JobctlError
from jobctl.model import Dropped
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.redis_results import MOST_RESULTS, RedisResults
from jobctl.systems.celery.result_format import (
    DROP_ERRORS,
    TaskFunctions,
    dropped_names,
    read_result,
)

_DROP_ERROR = re.compile("|".join(DROP_ERRORS).encode())
_HEAD = 120  # bytes. A result can be huge, and the type of its error is near its start.
_SHOWN_NAMES = 10
_NO_BACKEND = "To count dropped tasks, set result_backend under [celery] to its Redis URL."
_OTHER_BACKEND = "Dropped tasks are not counted, since jobctl cannot read the app's result backend."


@dataclass
class DroppedTasks:
    """The dropped tasks that the result backend shows. Its text is a sentence for the user."""

    # When each task of a name was dropped. A result does not always give the name.
    drops: dict[str | None, list[datetime | None]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The same tasks, by why they failed.
    unregistered: Counter[str | None] = field(default_factory=Counter)
    undecodable: Counter[str | None] = field(default_factory=Counter)
    # Why there may be more.
    shortfall: str | None = None

    def dropped(self, since: datetime) -> list[Dropped]:
        """Count by name the tasks that were dropped since then, or at an unknown time."""
        return [
            Dropped(name, len(recent), latest(*recent))
            for name, times in self.drops.items()
            if (recent := [at for at in times if (at or since) >= since])
        ]

    def __str__(self) -> str:
        if not self.drops:
            return self.shortfall or "Results show no task dropped as unregistered."
        sentences = [
            _describe(self.unregistered, "dropped as unregistered"),
            _describe(self.undecodable, "whose arguments did not fit"),
            self.shortfall,
        ]
        return " ".join(filter(None, sentences))

    def add(self, stored: bytes, functions: TaskFunctions) -> None:
        """Record a stored result if it says that its task failed to route or decode."""
        if result := read_result("", stored):
            numbers = self.unregistered if result.is_unregistered else self.undecodable
            for name in dropped_names(result, functions):
                self.drops[name].append(result.done_at)
                numbers[name] += 1
        elif b"FAILURE" in stored[:_HEAD] and b"NotRegistered" in stored[:_HEAD]:
            # It has another serializer, or is too large to parse.
            self.drops[None].append(None)
            self.unregistered[None] += 1


def _describe(numbers: Counter[str | None], what: str) -> str | None:
    """Return a sentence with the commonest names among these tasks, if there are any."""
    if not numbers:
        return None
    commonest = numbers.most_common(_SHOWN_NAMES)
    names = ", ".join(f"{name or 'unreadable'} ({number:,})" for name, number in commonest)
    return f"Results show {pluralize(numbers.total(), 'task')} {what}: {names}."


def read_dropped_tasks(space: Namespace) -> DroppedTasks:
    """Scan the result backend for dropped tasks. A failure to read it is a `shortfall`."""
    results = DroppedTasks()
    if not space.settings.result_backend:
        results.shortfall = _OTHER_BACKEND if space.app_config.has_other_backend else _NO_BACKEND
    try:
        server, suspects, has_unreadable = space.server_for("result_backend"), [], False
        names = RedisResults(space).keys()
        for keys, heads in server.stream("GETRANGE", islice(names, MOST_RESULTS), 0, _HEAD - 1):
            results.shortfall = None
            pairs = zip(keys, heads, strict=True)
            suspects += [key for key, head in pairs if head and _DROP_ERROR.search(head)]
            has_unreadable |= any(head and b"status" not in head for head in heads)
        if next(names, None):
            results.shortfall = "There are too many results to read them all."
        elif has_unreadable:
            results.shortfall = "Some results are compressed or encrypted, and cannot be read."
        for _, replies in server.stream("GET", suspects):
            for stored in filter(None, replies):
                results.add(stored, space.app_config.task_functions)
    except JobctlError as error:
        results.shortfall = f"The result backend could not be read: {error}"
    return results
