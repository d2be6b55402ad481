"""Finds the tasks that workers dropped as unregistered, in a Redis result backend."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

from jobctl.backends.counting import latest
from jobctl.common.formatting import pluralize
from jobctl.errors import JobctlError
from jobctl.formats.payload import load_json
from jobctl.formats.pickles import load_pickle
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Dropped, Opaque, Unreadable
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.job_format import read_time
from jobctl.systems.celery.keys import Namespace

_MOST_RESULTS = 200_000  # some 100 round trips
_HEAD = 120  # bytes. A result can be huge, and the type of its error is near its start.
_SHOWN_NAMES = 10
_NO_BACKEND = "To count dropped tasks, set result_backend under [celery] to its Redis URL."


@dataclass
class DroppedTasks:
    """The dropped tasks that the result backend shows. Its text is a sentence for the user."""

    # When each task of a name was dropped. Only a result in JSON gives the name.
    drops: dict[str | None, list[datetime | None]] = field(
        default_factory=lambda: defaultdict(list)
    )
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
        numbers = Counter({name or "unreadable": len(at) for name, at in self.drops.items()})
        names = ", ".join(f"{name} ({n:,})" for name, n in numbers.most_common(_SHOWN_NAMES))
        seen = (
            f"Results show {pluralize(numbers.total(), 'task')} dropped as unregistered: {names}."
        )
        return f"{seen} {self.shortfall or ''}".strip()

    def add(self, stored: bytes) -> None:
        """Record a stored result if it says that its task was not registered."""
        meta = load_pickle(stored)[0] if stored.startswith(b"\x80") else load_json(stored)
        if isinstance(meta, Unreadable) and b"FAILURE" in stored[:_HEAD]:
            self.drops[None].append(None)
        # With a traceback, the task did run, and itself looked up an unknown name.
        if mapping(meta).get("status") != "FAILURE" or meta.get("traceback"):
            return
        match meta.get("result"):
            case {"exc_type": "NotRegistered", "exc_message": [name]}:
                self.drops[valid_unicode(name)].append(read_time(meta.get("date_done")))
            case Opaque("celery.exceptions.NotRegistered"):
                self.drops[None].append(read_time(meta.get("date_done")))


def read_dropped_tasks(space: Namespace) -> DroppedTasks:
    """Scan the result backend for dropped tasks. A failure to read it is a `shortfall`."""
    results = DroppedTasks(shortfall=None if space.settings.result_backend else _NO_BACKEND)
    try:
        server, suspects = space.server_for("result_backend"), []
        # The backend has a prefix of its own.
        names = (key for key in server.keyspace.starting(b"") if b"celery-task-meta-" in key)
        for keys, heads in server.stream("GETRANGE", islice(names, _MOST_RESULTS), 0, _HEAD - 1):
            results.shortfall = None
            pairs = zip(keys, heads, strict=True)
            suspects += [key for key, head in pairs if b"NotRegistered" in (head or b"")]
        if next(names, None):
            results.shortfall = "There are too many results to read them all."
        for _, replies in server.stream("GET", suspects):
            for stored in filter(None, replies):
                results.add(stored)
    except JobctlError as error:
        results.shortfall = f"The result backend could not be read: {error}"
    return results
