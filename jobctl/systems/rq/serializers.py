"""Checks that a job has the encoding that its workers read. One queue can hold both of RQ's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cache

from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import RedisServer
from jobctl.model import PARKED, Call, CheckResult, Job, Selection, Verdict
from jobctl.systems.rq.keys import Keys, location_of
from jobctl.systems.rq.reader import Scan
from jobctl.systems.rq.workers import WorkerDetails

_MIXED = CheckResult(
    Verdict.UNCHECKED,
    "its queue holds both pickle and json, and a worker reads only one: set [rq] serializer",
)
_REFUSED = (
    "a worker could not deserialize a {} job of its queue: set [rq] serializer to the workers'"
)
# How the error starts: RQ's own, and the guard's.
_NOT_DESERIALIZED = ("rq.exceptions.DeserializationError", "the message cannot be decoded")
_JSON_ERRORS = ("UnicodeDecodeError", "JSONDecodeError")
_LATELY = timedelta(days=1)
_LATEST_FAILURES = 1000  # that are read, over all queues


def latest_failures(server: RedisServer, keys: Keys) -> Iterator[Job]:
    """Yield the last few jobs that failed in each queue, if that was within a day."""
    scan = Scan(server, keys, Selection(states=PARKED), details=True)
    registries = [keys.failed + queue for queue in scan.indexes.queues]
    each = min(20, max(1, _LATEST_FAILURES // max(1, len(registries))))
    pages = server.each("ZREVRANGE", registries, 0, each - 1)
    if job_keys := [keys.job + job_id for page in pages for job_id in page or ()]:
        since = server.now() - _LATELY
        yield from (job for job in scan.read(job_keys) if job.failed_at and job.failed_at > since)


def _has_wrong_encoding(job: Job) -> bool:
    """Return whether a worker failed to deserialize a job in which jobctl finds no other cause."""
    if not (job.error and job.error.startswith(_NOT_DESERIALIZED) and job.native):
        return False
    if any(kind in job.error for kind in _JSON_ERRORS):
        return True
    # A pickled object, or the class of a method, can fail to load with the right serializer.
    return type(job.body) is Call and not job.body.has_opaque


class Serializers:
    """Finds which serializer each queue's workers use, and compares jobs with that.

    The user's setting outranks what guards publish, which outranks a worker's failure to
    deserialize a job, which outranks the application's own setting.
    """

    def __init__(
        self,
        setting: str | None,
        fleet: Callable[[], Fleet],
        of_app: Mapping[str, str | None],
        failures: Callable[[], Iterable[Job]],
    ) -> None:
        self._refused = cache(
            lambda: {_kind(job) for job in failures() if _has_wrong_encoding(job)}
        )
        self._setting, self._fleet, self._of_app = setting, cache(fleet), of_app
        self._read_by = cache(self._encodings_read)
        self._seen: defaultdict[str | None, set[str]] = defaultdict(set)  # by queue

    def _encodings_read(self, queue: str) -> set[str | None]:
        """Return the encodings that a queue's workers are known to read. None is a custom one."""
        if self._setting:
            return {self._setting}
        readers = (each for each in self._fleet().live if each.guarded and each.reads(queue))
        return {WorkerDetails.of(each).serializer for each in readers}

    def objections(self, jobs: Sequence[Job]) -> dict[str, CheckResult]:
        """Return, by id, a result for each job whose workers may not read its encoding."""
        kinds = {_kind(job) for job in jobs if job.native}
        for queue, encoding in kinds:
            if encoding:
                self._seen[queue].add(encoding)
        results: dict[tuple[str | None, str | None], CheckResult] = {}
        for queue, encoding in kinds:
            if encoding and (result := self._check(queue, encoding)):
                results[queue, encoding] = result
        # Its own failure counts against a job however long ago that was.
        found = {
            job.id: _refusal(encoding)
            for job in jobs
            if job.error and _has_wrong_encoding(job) and (encoding := location_of(job).encoding)
            if encoding not in self._read_by(job.queue or "")
        }
        if results:
            kind_of = {job.id: _kind(job) for job in jobs if job.native}
            found |= {job_id: results[kind] for job_id, kind in kind_of.items() if kind in results}
        return found

    def _check(self, queue: str | None, encoding: str) -> CheckResult | None:
        """Return why a job with this encoding may fail in this queue, if it may."""
        read = known = self._read_by(queue or "")
        if not known and queue and queue in self._of_app:
            read = {self._of_app[queue]}
        if other := min(filter(None, read - {encoding}), default=None):
            return CheckResult(
                Verdict.UNDECODABLE, f"it is {encoding}, and its worker reads {other}"
            )
        if not read and len(self._seen[queue]) > 1:
            return _MIXED
        if encoding not in known and (queue, encoding) in self._refused():
            return _refusal(encoding)
        return None


def _kind(job: Job) -> tuple[str | None, str | None]:
    return job.queue, location_of(job).encoding


def _refusal(encoding: str) -> CheckResult:
    return CheckResult(Verdict.UNCHECKED, _REFUSED.format(encoding))
