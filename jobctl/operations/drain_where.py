"""Narrows what a drain has counted to the payloads that `--where` selects."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from jobctl.backends.counting import latest, tally
from jobctl.backends.store import Store
from jobctl.formats import payload_paths
from jobctl.formats.payload_paths import Path
from jobctl.model import Body, Count, Job, Schedule, Selection, SkipReason, State
from jobctl.operations.filters import select_jobs
from jobctl.operations.where_filter import may_have_path, passes_where


class WhereFilter:
    """Applies a selection's `where`, and remembers the payloads that it could not judge."""

    def __init__(
        self, store: Store, selection: Selection, admits_queue: Callable[[str | None], bool]
    ) -> None:
        self._store, self._where, self._admits_queue = store, selection.where, admits_queue
        self._selection = replace(selection, where=())
        self.unreadable = 0  # unfinished jobs and schedules
        self._has_payloads = False
        self._paths_found: set[Path] = set()
        self._blocked = 0  # how many blocked jobs were read, matching or not

    @property
    def absent_paths(self) -> list[Path]:
        """The paths that no payload has, if there are payloads and all were read."""
        paths = (path for path, _ in self._where if path not in self._paths_found)
        return list(paths) if self._has_payloads and not self.unreadable else []

    def schedules(self, schedules: Iterable[Schedule]) -> list[Schedule]:
        """Return the schedules that match."""
        return [each for each in schedules if self._admits(each.body)]

    def counts(self, counted: Sequence[Count], since: datetime) -> list[Count]:
        """Recount with only the jobs that match. What has no stored payload is taken to match.

        Jobs that finished before `since` cannot change the answer, and are not read.
        """
        counts = tally(self._unfinished())
        # A callback that only the code defines is counted as blocked, and is no stored job.
        blocked = [each for each in counted if each.state is State.BLOCKED and each.count]
        unstored = sum(each.count for each in blocked) - self._blocked
        if unstored > 0 and State.BLOCKED in self._selection.states:
            counts.append(replace(blocked[-1], count=unstored))
        finished = [each for each in counted if each.state is State.FINISHED]
        if any(each.last_enqueued_at and each.last_enqueued_at > since for each in finished):
            counts += self._finished(finished, since)
        else:
            counts += finished
        # A job in an ignored state was enqueued all the same.
        read = {*self._selection.states, State.FINISHED}
        return counts + [each for each in counted if each.state not in read]

    def _jobs(self, selection: Selection) -> Iterator[Job]:
        # A selection's own `queues` would leave out the jobs whose queue is unknown.
        return (job for job in select_jobs(self._store, selection) if self._admits_queue(job.queue))

    def _unfinished(self) -> Iterator[Job]:
        """Yield the unfinished jobs that match."""
        for job in self._jobs(self._selection):
            self._blocked += job.state is State.BLOCKED
            if job.obstacle is not SkipReason.MISSING and self._admits(job.body):
                yield job

    def _finished(self, counted: Sequence[Count], since: datetime) -> list[Count]:
        """Return a count for each finished job that may match, and for those that are gone."""
        selection = replace(self._selection, states=frozenset({State.FINISHED}), since=since)
        newest: dict[str | None, datetime | None] = {}

        def matching() -> Iterator[Job]:
            for job in self._jobs(selection):
                newest[job.wire_name] = latest(newest.get(job.wire_name), job.enqueued_at)
                if self._matches(job.body) is not False:
                    yield job

        def was_read(count: Count) -> bool:
            at, read_to = count.last_enqueued_at, newest.get(count.wire_name)
            return bool(count.count and at and read_to and at <= read_to)

        counts = tally(matching())
        return counts + [each for each in counted if not was_read(each)]

    def _admits(self, body: Body) -> bool:
        """Return whether a body matches, and count it if that cannot be told."""
        matches = self._matches(body)
        self.unreadable += matches is None
        return bool(matches)

    def _matches(self, body: Body) -> bool | None:
        """Return whether a body matches, or None if it cannot be read."""
        if body is None:
            return True
        self._has_payloads = True
        if (call := payload_paths.as_call(body)) is None:
            return passes_where(body, self._where)
        self._paths_found.update(path for path, _ in self._where if may_have_path(call, path))
        return passes_where(call, self._where)
