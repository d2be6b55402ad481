"""Checks jobs against the manifests that the live workers have published."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jobctl.backends.store import Store
from jobctl.compat import manifest
from jobctl.errors import JobctlError
from jobctl.formats.worker_records import is_building_manifest
from jobctl.model import OK, CheckResult, Job, Schedule, Verdict, Worker
from jobctl.registry.app_handlers import NO_HANDLER
from jobctl.registry.build_checker import build_checker
from jobctl.registry.checker import Checker

_BEST_FIRST = (
    *(Verdict.OK, Verdict.UNCHECKED, Verdict.LOSSY),
    *(Verdict.FUTURE_VERSION, Verdict.UNDECODABLE, Verdict.NO_HANDLER),
)
_NO_READER = CheckResult(Verdict.UNCHECKED, "no live guarded worker reads its queue")
_UNPUBLISHED = CheckResult(
    Verdict.UNCHECKED, "a worker that may read its queue publishes no manifest"
)
_NO_CONTRACT = CheckResult(
    Verdict.UNCHECKED, "the workers publish only payloads, and none of this name"
)
_INNER_NAME = CheckResult(Verdict.UNCHECKED, "the workers publish only its dispatcher")
_NO_QUEUE = CheckResult(Verdict.UNCHECKED, "its queue is not known, and the workers differ")


class WorkersChecker(Checker):
    """Gives a job the worst verdict of the workers that read its queue, and of the `code`."""

    def __init__(self, store: Store, code: Checker | None = None, *, may_ask: bool = False) -> None:
        """With `may_ask`, workers that would throw away a job are sent a message."""
        super().__init__(caveats=code.caveats if code else ())
        self._store, self._own_code = store, code
        self._has_asked = may_ask and store.traits.drops_unrouted
        self.fleet = store.ask_workers() if self._has_asked else store.fleet()
        releases = sorted({each.release for each in self.fleet.live if each.release})
        texts = store.guard_records.manifests(releases) if releases else {}
        self.manifests = {key: read for key, text in texts.items() if (read := _parsed(text))}
        self._checkers = {
            release: build_checker(recorded=[manifest.as_registry(each)])
            for release, each in self.manifests.items()
        }
        # A large fleet has few kinds of worker.
        kinds = {(each.queues, each.release, each.handlers): each for each in self.fleet.live}
        self._kinds, self._internal = list(kinds.values()), store.traits.internal_names
        self.starting = list(filter(is_building_manifest, self.fleet.live))
        self.readers = cache(self._readers)
        self.lacking = cache(self._lacking)
        self.dropping = cache(self._dropping)

    @property
    def is_known(self) -> bool:
        """Whether every live worker is seen, and has published a manifest."""
        return self.fleet.is_known and all(map(self.publishes, self._kinds))

    def publishes(self, worker: Worker) -> bool:
        """Return whether the worker's manifest is in the store, and can be read."""
        return worker.release in self._checkers

    def _readers(self, queue: str | None) -> list[Worker]:
        """Return one live worker of each kind that reads the queue, or may."""
        return [each for each in self._kinds if queue is None or each.reads(queue) is not False]

    def _lacking(self, queue: str | None, name: str | None, version: int | None) -> str | None:
        """Return why a live worker of the queue cannot take such a job, if that is known."""
        if not name or queue is None:
            return None
        for worker in self.readers(queue):
            has_listed_handlers = worker.handlers is not None and not name.startswith(
                self._internal
            )
            if has_listed_handlers and name not in (worker.handlers or ()):
                return f"{worker.id} has no handler of this name"
            if not version:
                continue
            check_result = self._release_results(worker.release, [Job.bare(name, version)])[0]
            if check_result.verdict not in (Verdict.OK, Verdict.UNCHECKED):
                return f"{worker.id} runs the release {worker.release}, where {check_result.detail}"
        return None

    def _dropping(self, queue: str | None, name: str | None) -> str | None:
        """Return why a worker of the queue may throw such a job away, if the workers were asked.

        With no live worker there is no reason: the job waits for the code that is deployed.
        """
        if not self._has_asked or not name or name.startswith(self._internal):
            return None
        for worker in self.readers(queue):
            if worker.handlers is not None and name not in worker.handlers:
                return f"{worker.id} has no handler of this name, and would throw the job away"
        if self.fleet.gap:
            return f"a worker may lack this name, and throw the job away. {self.fleet.gap.what}"
        for worker in self.readers(queue):
            if worker.handlers is not None or self.publishes(worker):
                continue
            # A guard parks a job that its worker lacks, as long as the store has room.
            if not worker.guarded or self._store.memory().shortage:
                return f"{worker.id} may lack this name, and throw the job away"
        return None

    @property
    def checkers(self) -> list[Checker]:
        """The code, if it is given, and each manifest that a live worker has published."""
        return list(filter(None, [self._own_code, *self._checkers.values()]))

    def check(self, jobs: Sequence[Job]) -> list[CheckResult]:
        check_results = self._own_code.check(jobs) if self._own_code else [OK] * len(jobs)
        places: dict[str | None, list[int]] = defaultdict(list)
        for at, job in enumerate(jobs):
            places[job.queue].append(at)
        for queue, own in places.items():
            releases = {each.release for each in self.readers(queue)}
            if releases and self.fleet.gap:
                releases.add(None)
            some = [jobs[at] for at in own]
            found = [self._release_results(release, some) for release in sorted(releases, key=str)]
            for at, *each in zip(own, *(found or [[_NO_READER] * len(own)]), strict=True):
                if queue is None and len({one.verdict for one in each}) > 1:
                    each = [_NO_QUEUE]
                check_results[at] = max(
                    *each, check_results[at], key=lambda r: _BEST_FIRST.index(r.verdict)
                )
        return check_results

    def _release_results(self, release: str | None, jobs: Sequence[Job]) -> list[CheckResult]:
        """Return the verdicts of one release's manifest."""
        if not (checker := self._checkers.get(release or "")):
            return [_UNPUBLISHED] * len(jobs)
        check_results = checker.check(jobs)
        for at, job in enumerate(jobs):
            # A worker publishes its own tasks, and seldom the names that a dispatcher calls.
            if job.via and checker.route(str(job.wire_name)) is NO_HANDLER:
                check_results[at] = OK if self._own_code else _INNER_NAME
        if checker.apps:
            return check_results
        return [
            _NO_CONTRACT if each.verdict is Verdict.NO_HANDLER else each for each in check_results
        ]

    def names_of(self, wire_name: str) -> Sequence[str]:
        names = (name for checker in self.checkers for name in checker.names_of(wire_name))
        return list(dict.fromkeys([wire_name, *names]))

    def schedules(self) -> Sequence[Schedule] | None:
        return self._own_code.schedules() if self._own_code else None

    def has_schedules_of(self, wire_name: str) -> bool:
        return bool(self._own_code and self._own_code.has_schedules_of(wire_name))


def _parsed(text: str) -> manifest.Manifest | None:
    try:
        return manifest.parse(text, Path())
    except JobctlError:
        return None
