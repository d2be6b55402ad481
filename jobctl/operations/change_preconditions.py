"""Checks that the code and the deployed workers can take a job before it is changed."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from jobctl.backends.dispatch_conversion import stored_name
from jobctl.backends.store import Store
from jobctl.errors import UsageError
from jobctl.model import CheckResult, Job, Skip, SkipReason, Verdict
from jobctl.operations.plan import Plan
from jobctl.operations.verdicts import NEEDS_A_REGISTRY
from jobctl.operations.wait_for_workers import (
    JobKind,
    OldWorkerWatch,
    missing_worker,
    worker_skip,
)
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker

_NOT_ASKED = (
    "A worker without the guard throws away a task that it lacks. A dry run does not ask the "
    "workers. The real run will ask them, and skip a job as old-worker if one may lack its name."
)


@dataclass(frozen=True)
class Conditions:
    """The user's options on which jobs a change may take."""

    code: Checker | None = None
    by_workers: bool = False  # the workers' manifests count too, as they do without `code`
    force: bool = False  # no verdict is asked for
    allowed: Collection[str] = ()  # verdicts, and SkipReason.OLD_WORKER
    needs_workers: bool = False  # a job is left unless live workers are seen to read its queue
    limit: int | None = None
    may_ask: bool = False  # workers may be sent a message, which a dry run does not do by itself


class Preconditions:
    """Applies the `Conditions` to each job of a plan, and records the skips."""

    def __init__(
        self, store: Store, conditions: Conditions, plan: Plan, *, needs_verdicts: bool = True
    ) -> None:
        self._store, self._conditions, self._plan = store, conditions, plan
        self._needs_verdicts = needs_verdicts
        self._at_risk: set[JobKind] = set()  # passed, and lost if an old worker were to get them
        self._began = time.monotonic()
        self.checker: Checker | None = None
        if conditions.force or not needs_verdicts:
            return
        self.checker = conditions.code
        if conditions.by_workers or (not self.checker and self.deployed.manifests):
            self.checker = self.deployed
        if not self.checker and self.deployed.starting:
            raise UsageError(
                "The guarded workers have just started, and have not published their manifests "
                "yet. Try again in a moment, or give your code with --registry."
            )
        if not self.checker:
            raise UsageError(f"{NEEDS_A_REGISTRY} Or add --force to go on unchecked.")

    @cached_property
    def deployed(self) -> WorkersChecker:
        """The live workers, as the store shows them."""
        return WorkersChecker(self._store, self._conditions.code)

    @cached_property
    def asked(self) -> WorkersChecker:
        """The workers, with their own answers where the change needs those and may ask."""
        if self._conditions.may_ask and self._store.traits.drops_unrouted:
            return WorkersChecker(self._store, may_ask=True)
        return self.deployed

    @property
    def caveats(self) -> list[str]:
        """What the plan should say was not checked."""
        if self.checker:
            return list(self.checker.caveats)
        return ["Payloads and handlers were not checked."] if self._needs_verdicts else []

    def watch(self) -> OldWorkerWatch:
        """Return the check to make before each batch of the jobs that have passed."""
        return OldWorkerWatch(self._store, self._at_risk, self._began)

    def passes(
        self,
        job: Job,
        check_result: CheckResult | None,
        *,
        is_for_workers: bool = True,
        is_delivered: bool = True,
        name: str | None = None,
    ) -> bool:
        """Return whether the job may be changed, and otherwise add its skip to the plan.

        `is_for_workers`: the workers of its queue must be able to run it as it is.
        `is_delivered`: the change hands it to workers that would not have got it otherwise.
        `name`: its stored name, where it is to get another.
        """
        conditions, kind = self._conditions, JobKind(job.queue, stored_name(job), job.version)
        skip: Skip | None = None
        if check_result and check_result.verdict not in (Verdict.OK, *conditions.allowed):
            skip = Skip(SkipReason(check_result.verdict), check_result.detail)
        # Where the code itself refuses a job, no deploy will help.
        depends_on_workers = not skip or (self.checker is self.deployed and not conditions.code)
        if depends_on_workers and (conditions.needs_workers or not conditions.force):
            skip = self._worker_skip(kind, is_for_workers, is_delivered) or skip
        if not skip:
            return True
        self._plan.skip(job.id, name or job.wire_name, skip)
        return False

    def _worker_skip(self, kind: JobKind, is_for_workers: bool, is_delivered: bool) -> Skip | None:
        """Return why the live workers should not get such a job yet."""
        needs_workers = self._conditions.needs_workers
        if SkipReason.OLD_WORKER in self._conditions.allowed:
            return missing_worker(self.asked, kind.queue) if needs_workers else None
        found, may_be_dropped = None, is_delivered and self._store.traits.drops_unrouted
        if is_for_workers:
            workers = self.asked if is_delivered else self.deployed
            found = worker_skip(workers, kind, needs_workers=needs_workers)
        elif may_be_dropped and (reason := self.asked.dropping(kind.queue, kind.wire_name)):
            found = Skip(SkipReason.OLD_WORKER, reason)
        if not found and may_be_dropped and kind not in self._at_risk:
            self._at_risk.add(kind)
            self._note_if_not_asked()
        return found

    def _note_if_not_asked(self) -> None:
        """Warn in a dry run that the real run will ask the workers, and may skip more."""
        if not self._conditions.may_ask:
            fleet = self.deployed.fleet
            if fleet.gap or not all(worker.guarded for worker in fleet.live):
                self._plan.note(_NOT_ASKED)
