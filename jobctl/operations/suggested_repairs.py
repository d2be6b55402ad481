"""Suggests a command that would repair some jobs. Each suggestion is a dry run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from jobctl.backends.store import Store
from jobctl.errors import JobctlError
from jobctl.formats import payload_paths
from jobctl.formats.payload import VERSION_KEY, call_payload
from jobctl.model import (
    IN_FLIGHT,
    PARKED,
    Action,
    Call,
    Edit,
    Job,
    Repair,
    Selection,
    SkipReason,
    State,
    Verdict,
)
from jobctl.operations.drain_model import Drain
from jobctl.operations.filters import select_jobs
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker

Words = tuple[str, ...]
_MOST_CANDIDATES = 20
_SAMPLED, _MOST_IDS = 200, 5
# The jobs in other states will have run soon enough.
_LINGERING = frozenset({State.SCHEDULED, State.RETRYING, *PARKED})


def for_stalled(
    store: Store, checker: Checker | None, *filters: str, by_id_or_age: bool = False
) -> Words | None:
    """Return the command that requeues stalled jobs, or None if the system has none.

    `by_id_or_age` says that the caller will add --id or --until.
    """
    if Repair.TAKE_BACK not in store.traits.repairs:
        return None
    requeue = ("requeue", *filters, "--stalled", "--dry-run")
    if checker or WorkersChecker(store).manifests:
        return requeue
    # Unchecked, a job may reach a worker that throws it away. And beside --id or --until, --force
    # also takes jobs whose worker may be alive.
    if store.traits.drops_unrouted or by_id_or_age:
        return (*requeue, "--registry", "SOURCE")
    return (*requeue, "--force")


def for_stalled_among(store: Store, checker: Checker | None, selection: Selection) -> Words | None:
    """Return that command for a selection's names. The caller adds its other filters."""
    by_id_or_age = bool(selection.ids or selection.until)
    return for_stalled(store, checker, *sorted(selection.names), by_id_or_age=by_id_or_age)


def for_verdict(store: Store, checker: Checker, job: Job, verdict: Verdict) -> Words | None:
    """Return the edit that would make this job `ok`, if exactly one rename would."""
    if job.host_state or not job.wire_name:
        return None
    candidates: list[tuple[Words, Job]] = []
    with suppress(JobctlError):  # listing a package's functions imports all of it
        # --set-name would change the dispatcher, and not the name that it calls.
        if verdict is Verdict.NO_HANDLER and Repair.NAME in store.traits.repairs and not job.via:
            candidates += _new_names(checker, job)
        if (
            verdict in (Verdict.LOSSY, Verdict.UNDECODABLE)
            and Repair.PAYLOAD in store.traits.repairs
        ):
            candidates += _new_keywords(checker, job)
    if not 0 < len(candidates) <= _MOST_CANDIDATES:
        return None
    check_results = checker.check([after for _, after in candidates])
    fitting = [
        w
        for (w, _), got in zip(candidates, check_results, strict=True)
        if got.verdict is Verdict.OK
    ]
    return ("edit", job.wire_name, *fitting[0], "--dry-run") if len(fitting) == 1 else None


def _new_names(checker: Checker, job: Job) -> Iterator[tuple[Words, Job]]:
    """Yield the flags and the resulting job for each handler of its name in another module."""
    handlers = [each.name for app in checker.apps for each in app.listing()]
    own = str(job.wire_name).rpartition(".")[2]
    for name in dict.fromkeys(handlers or [each.name for each in checker.contracts.values()]):
        if name.rpartition(".")[2] == own:
            yield ("--set-name", name), replace(job, wire_name=name)


def _new_keywords(checker: Checker, job: Job) -> Iterator[tuple[Words, Job]]:
    """Yield the flags and the resulting job for each new name of its one unknown argument."""
    handler, contract = checker.handler_and_contract(str(job.wire_name))
    signature, call = handler and handler.signature, payload_paths.as_call(job.body)
    if not call or (contract and job.version != contract.version):
        return
    taken = set(signature.keywords) if signature else set()
    if contract:
        taken = set(contract.model.fields)
    payload = call_payload(call)
    spare = [key for key in payload if key not in taken and key != VERSION_KEY]
    if len(spare) != 1 or not str(spare[0]).isidentifier():
        return
    version = ("--version", str(job.version)) if contract and len(contract.versions) > 1 else ()
    for field in sorted(taken - payload.keys() - {VERSION_KEY}):
        renamed = {field if key == spare[0] else key: value for key, value in payload.items()}
        body = Call(call.args, renamed) if payload is call.kwargs else Call([renamed], {})
        yield (*version, "--rename-arg", f"{spare[0]}={field}"), replace(job, body=body)


def for_drain(store: Store, checker: Checker | None, drain: Drain) -> Words | None:
    """Return the command that would clear what holds up a drain, if there is one."""
    if any(each.stalled for each in drain.counts):
        return _for_stalled_in(store, checker, drain)
    if _has_removable_schedule(store, drain):
        return _discard_with_ties(store, drain)
    return _edit_for(store, checker, drain) or _discard_with_ties(store, drain)


def _sample(
    store: Store, drain: Drain, states: Iterable[State], *, stalled: bool = False
) -> list[Job]:
    """Return the first of a drain's jobs that are in these states."""
    question = drain.question
    selection = Selection(
        frozenset(drain.names if question.name else ()),
        question.versions,
        question.queues,
        frozenset(states),
        stalled=stalled,
        where=question.where,
    )
    return list(islice((j for j in select_jobs(store, selection) if not j.host_state), _SAMPLED))


def _stored_names(drain: Drain) -> list[str]:
    """Return the names that a drain has found, as the arguments of a repair."""
    found = {each.wire_name for each in drain.counts} | {each.wire_name for each in drain.schedules}
    return sorted(filter(None, found)) if drain.question.name else []


def _for_stalled_in(store: Store, checker: Checker | None, drain: Drain) -> Words | None:
    """Return the command that requeues a drain's stalled jobs, or clears those with no body."""
    if not (requeue := for_stalled(store, checker, *_stored_names(drain), *drain.question.flags)):
        return None
    jobs = _sample(store, drain, IN_FLIGHT, stalled=True)
    skips = store.preview(jobs, Edit(Action.QUEUE, takes_back=True)).skips if jobs else {}
    bodiless = [job_id for job_id, skip in skips.items() if skip.reason is SkipReason.MISSING]
    if bodiless and len(bodiless) == len(jobs):
        ids = (word for job_id in bodiless[:_MOST_IDS] for word in ("--id", job_id))
        return ("discard", "--stalled", *ids, "--dry-run")
    # A drain's step runs as it is printed. It is then `list`, which asks for the registry.
    return None if "--registry" in requeue else requeue


def _has_removable_schedule(store: Store, drain: Drain) -> bool:
    is_by_name = bool(drain.question.name) and not drain.question.where
    return is_by_name and store.traits.can_unschedule and any(s.as_job for s in drain.schedules)


def _discard_with_ties(store: Store, drain: Drain) -> Words | None:
    """Return the discard that takes a drain's schedules or flows too, if it has any."""
    states = {each.state for each in drain.counts} - {State.RUNNING, State.FINISHED}
    flags = ["--schedules"] if _has_removable_schedule(store, drain) else []
    if flags or states & {*_LINGERING, State.BLOCKED}:
        jobs = _sample(store, drain, states) if states else []
        if any(store.bundles(jobs, Action.DELETE)):
            flags.append("--cascade")
    if not flags:
        return None
    if states:
        flags += ["--state", ",".join(state for state in State if state in states)]
    return ("discard", *_stored_names(drain), *drain.question.flags, *flags, "--dry-run")


def _edit_for(store: Store, checker: Checker | None, drain: Drain) -> Words | None:
    """Return the edit that would move a drain's jobs to the present name or version."""
    name, versions, repairs = drain.question.name, drain.question.versions, store.traits.repairs
    flags = drain.question.flags
    if not (name and checker and any(each.state in _LINGERING for each in drain.counts)):
        return None
    handler, contract = checker.handler_and_contract(name)
    if (
        versions
        and contract
        and versions <= contract.upcasters.keys()
        and Repair.PAYLOAD in repairs
    ):
        return ("edit", *_stored_names(drain), *flags, "--upcast", "--dry-run")
    main = next((each.name for each in (contract, handler) if each), name)
    if main != name and not versions and Repair.NAME in repairs:
        return ("edit", name, *flags, "--set-name", main, "--dry-run")
    return None
