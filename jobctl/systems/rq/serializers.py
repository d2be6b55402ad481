"""Whether a job is written as its workers read. One queue can hold both of RQ's encodings."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from jobctl.backends.liveness import Fleet
from jobctl.model import CheckResult, Job, Verdict

_MIXED = CheckResult(
    Verdict.UNCHECKED,
    "its queue holds both pickle and json, and a worker reads only one: set [rq] serializer",
)


class Serializers:
    """The user's setting outranks what guards publish, which outranks the application's own."""

    def __init__(
        self, setting: str | None, fleet: Callable[[], Fleet], of_app: Mapping[str, str | None]
    ) -> None:
        self._setting, self._fleet, self._of_app = setting, cache(fleet), of_app
        self._read_by = cache(self._ask)
        self._seen: defaultdict[str | None, set[str]] = defaultdict(set)  # by queue

    def _ask(self, queue: str) -> set[str | None]:
        """None stands for a serializer of the application's own."""
        if self._setting:
            return {self._setting}
        readers = (each for each in self._fleet().live if each.guarded and each.reads(queue))
        published = {each.native.get("serializer") for each in readers}
        return published or ({self._of_app[queue]} if queue in self._of_app else set())

    def objections(self, jobs: Sequence[Job]) -> dict[str, CheckResult]:
        kinds = {(job.queue, job.native.encoding) for job in jobs if job.native}
        for queue, encoding in kinds:
            self._seen[queue].update(filter(None, [encoding]))
        found = {
            kind: check_result
            for kind in kinds
            if kind[1] and (check_result := self._ruling(*kind))
        }
        own = (job for job in jobs if job.native) if found else ()
        return {j.id: found[kind] for j in own if (kind := (j.queue, j.native.encoding)) in found}

    def _ruling(self, queue: str | None, encoding: str) -> CheckResult | None:
        read = self._read_by(queue or "")
        if other := min(filter(None, read - {encoding}), default=None):
            return CheckResult(
                Verdict.UNDECODABLE, f"it is {encoding}, and its worker reads {other}"
            )
        return _MIXED if not read and len(self._seen[queue]) > 1 else None
