"""Checks that a job has the encoding that its workers read. One queue can hold both of RQ's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from jobctl.backends.liveness import Fleet
from jobctl.model import CheckResult, Job, Verdict
from jobctl.systems.rq.keys import location_of
from jobctl.systems.rq.workers import WorkerDetails

_MIXED = CheckResult(
    Verdict.UNCHECKED,
    "its queue holds both pickle and json, and a worker reads only one: set [rq] serializer",
)


class Serializers:
    """Finds which serializer each queue's workers use, and compares jobs with that.

    The user's setting outranks what guards publish, which outranks the application's own.
    """

    def __init__(
        self, setting: str | None, fleet: Callable[[], Fleet], of_app: Mapping[str, str | None]
    ) -> None:
        self._setting, self._fleet, self._of_app = setting, cache(fleet), of_app
        self._read_by = cache(self._encodings_read)
        self._seen: defaultdict[str | None, set[str]] = defaultdict(set)  # by queue

    def _encodings_read(self, queue: str) -> set[str | None]:
        """Return the encodings that a queue's workers read. None is a custom serializer."""
        if self._setting:
            return {self._setting}
        readers = (each for each in self._fleet().live if each.guarded and each.reads(queue))
        if published := {WorkerDetails.of(each).serializer for each in readers}:
            return published
        return {self._of_app[queue]} if queue in self._of_app else set()

    def objections(self, jobs: Sequence[Job]) -> dict[str, CheckResult]:
        """Return, by id, a result for each job whose workers may not read its encoding."""
        kinds = {(job.queue, location_of(job).encoding) for job in jobs if job.native}
        for queue, encoding in kinds:
            if encoding:
                self._seen[queue].add(encoding)
        results: dict[tuple[str | None, str | None], CheckResult] = {}
        for queue, encoding in kinds:
            if encoding and (result := self._check(queue, encoding)):
                results[queue, encoding] = result
        if not results:
            return {}
        kind_of = {job.id: (job.queue, location_of(job).encoding) for job in jobs if job.native}
        return {job_id: results[kind] for job_id, kind in kind_of.items() if kind in results}

    def _check(self, queue: str | None, encoding: str) -> CheckResult | None:
        """Return why a job with this encoding may fail in this queue, if it may."""
        read = self._read_by(queue or "")
        if other := min(filter(None, read - {encoding}), default=None):
            return CheckResult(
                Verdict.UNDECODABLE, f"it is {encoding}, and its worker reads {other}"
            )
        return _MIXED if not read and len(self._seen[queue]) > 1 else None
