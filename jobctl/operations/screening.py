"""Whether the code, and the workers that are deployed, can take a job."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from jobctl.backends.store import Store
from jobctl.errors import UsageError
from jobctl.model import Job, Ruling, Verdict
from jobctl.operations.deployed import Deployed
from jobctl.operations.plan import Plan
from jobctl.operations.rollout import Kind, hindrance
from jobctl.operations.verdicts import NEEDS_A_REGISTRY
from jobctl.registry.judge import Judge


@dataclass(frozen=True)
class Conditions:
    code: Judge | None = None
    by_workers: bool = False  # they judge too, as they do by default where there is no `code`
    force: bool = False  # nobody judges
    allowed: Collection[Verdict] = ()
    needs_workers: bool = False  # a job is left unless live workers are seen to read its queue
    limit: int | None = None


class Screening:
    def __init__(
        self, store: Store, conditions: Conditions, plan: Plan, *, needs_verdicts: bool = True
    ) -> None:
        self._store, self._conditions, self._plan = store, conditions, plan
        self._needs_verdicts = needs_verdicts
        self.judge: Judge | None = None
        if conditions.force or not needs_verdicts:
            return
        self.judge = conditions.code
        if conditions.by_workers or (not self.judge and self.deployed.manifests):
            self.judge = self.deployed
        if not self.judge:
            raise UsageError(f"{NEEDS_A_REGISTRY} Or add --force to go on unchecked.")

    @cached_property
    def deployed(self) -> Deployed:
        return Deployed(self._store, self._conditions.code)

    @property
    def caveats(self) -> list[str]:
        if self.judge:
            return list(self.judge.caveats)
        return ["Payloads and handlers were not checked."] * self._needs_verdicts

    def passes(
        self,
        job: Job,
        ruling: Ruling | None,
        *,
        is_for_workers: bool = True,
        name: str | None = None,
    ) -> bool:
        """If not, the plan has its skip, under `name` where the job is to get another."""
        conditions, kind = self._conditions, Kind(job.queue, job.wire_name, job.version)
        refusal: tuple[str, str | None] | None = None
        if ruling and ruling.verdict not in (Verdict.OK, *conditions.allowed):
            refusal = ruling.verdict, ruling.detail
        # Where the code itself refuses a job, no deploy will help.
        is_open = not refusal or (self.judge is self.deployed and not conditions.code)
        if is_open and is_for_workers and (conditions.needs_workers or not conditions.force):
            found = hindrance(self.deployed, kind, needs_workers=conditions.needs_workers)
            refusal = found or refusal
        if refusal and refusal[0] is Verdict.UNCHECKED:
            self._plan.note("To take the unchecked jobs too, add --allow unchecked.")
        if refusal:
            self._plan.skip(job.id, name or job.wire_name, *refusal)
        return not refusal
