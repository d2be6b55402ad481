"""Gets a registry's verdicts on a store's jobs."""

from collections.abc import Collection, Sequence

from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.common.name_rules import NameRules
from jobctl.formats.payload_paths import spelled
from jobctl.model import OK, CheckResult, Job, Verdict
from jobctl.registry.app_handlers import NO_HANDLER
from jobctl.registry.checker import Checker

NEEDS_A_REGISTRY = (
    "This needs your code's registry: --registry app.jobs:registry (a jobctl.Registry or a "
    "queue's app), a module of handlers, a folder of JSON Schema files, a manifest, "
    "or exec:COMMAND."
)
ALLOWED_IN_A_CHANGE = (Verdict.LOSSY, Verdict.UNCHECKED)
# `lossy` and `unchecked` say nothing of a dispatcher, which only passes its arguments on.
_FAILING = (Verdict.NO_HANDLER, Verdict.UNDECODABLE, Verdict.FUTURE_VERSION)


def check_jobs(
    store: Store,
    checker: Checker,
    jobs: Sequence[Job],
    allowable: Collection[Verdict] = tuple(Verdict),
) -> list[CheckResult]:
    """Return each job's verdict: the checker's, or the store's if the checker finds no fault.

    A dispatcher's job may be in either form. An `allowable` verdict that the settings allow for
    the job's name becomes `ok`, with a note.
    """
    dispatchers = dispatchers_of(store)
    if dispatchers:
        jobs = [dispatchers.inner(job) for job in jobs]
    check_results = _checker_results(store, checker, jobs)
    if dispatchers:
        _check_dispatchers(store, checker, jobs, check_results)
    if objections := store.objections(jobs):
        for at, job in enumerate(jobs):
            if job.id in objections and check_results[at].verdict in (
                Verdict.OK,
                Verdict.UNCHECKED,
            ):
                check_results[at] = objections[job.id]
    if dispatchers.rules.names_with("allow"):
        pairs = zip(jobs, check_results, strict=True)
        return [_unless_allowed(dispatchers.rules, *pair, allowable) for pair in pairs]
    return check_results


def _checker_results(store: Store, checker: Checker, jobs: Sequence[Job]) -> list[CheckResult]:
    """Return the checker's verdicts. The queue system's own jobs are `ok` without a handler."""
    internal = store.traits.internal_names
    if not internal:
        return checker.check(jobs)
    asked = [not (job.wire_name or "").startswith(internal) for job in jobs]
    check_results = iter(checker.check([job for job, ask in zip(jobs, asked, strict=True) if ask]))
    return [next(check_results) if ask else OK for ask in asked]


def _check_dispatchers(
    store: Store, checker: Checker, jobs: Sequence[Job], check_results: list[CheckResult]
) -> None:
    """Replace the result on each dispatcher's job that would not reach its inner handler."""
    dispatchers = dispatchers_of(store)
    places = [at for at, job in enumerate(jobs) if job.via]
    stored = [dispatchers.stored(jobs[at]) for at in places]
    for at, outer in zip(places, _checker_results(store, checker, stored), strict=True):
        check_results[at] = _combined(checker, str(jobs[at].via), outer, check_results[at])
    for at, job in enumerate(jobs):
        path = None if job.via or _is_bare(job) else dispatchers.path_of(job.wire_name)
        if path and check_results[at].verdict not in _FAILING:
            detail = f"its payload shows no name at {spelled(path)}, where `dispatch` looks"
            check_results[at] = CheckResult(Verdict.UNCHECKED, detail)


def _combined(checker: Checker, via: str, outer: CheckResult, inner: CheckResult) -> CheckResult:
    """Return one result, from those on a job's stored form and on its inner form."""
    if outer.verdict in _FAILING:
        return CheckResult(outer.verdict, f"its dispatcher {via}: {outer.detail}")
    if inner.verdict is Verdict.OK and isinstance(route := checker.route(via), CheckResult):
        return CheckResult(Verdict.UNCHECKED, f"its dispatcher {via}: {route.detail}")
    if inner == NO_HANDLER:
        return inner._replace(detail=f"{via} calls it, and no --registry has this name")
    return inner


def _unless_allowed(
    rules: NameRules, job: Job, check_result: CheckResult, allowable: Collection[Verdict]
) -> CheckResult:
    """Return `ok` with a note if the job's inner or stored name allows this verdict."""
    verdict = check_result.verdict
    # As with --allow, a name that the code lacks still has to be drained.
    if verdict not in allowable or (verdict is not Verdict.UNCHECKED and _is_bare(job)):
        return check_result
    if verdict in rules.rules_for(job.wire_name).allow | rules.rules_for(job.via).allow:
        return CheckResult(
            Verdict.OK, note=f"{verdict}, which [names] allows: {check_result.detail}"
        )
    return check_result


def _is_bare(job: Job) -> bool:
    """Return whether this is only a question about a name, and no job of the store."""
    return job.body is None and job.id == job.wire_name and not job.native_state
