"""Suggests a command that would repair some jobs. Each suggestion is a dry run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from jobctl.backends.store import Store
from jobctl.errors import JobctlError
from jobctl.formats import payload_paths
from jobctl.formats.payload import VERSION_KEY, call_payload
from jobctl.model import PARKED, Call, Job, Repair, State, Verdict
from jobctl.operations.drain_model import Drain
from jobctl.registry.checker import Checker

Words = tuple[str, ...]
_MOST_CANDIDATES = 20


def for_stalled(store: Store, *filters: str) -> Words | None:
    """Return the command that requeues stalled jobs, or None if the system has none."""
    can = Repair.TAKE_BACK in store.traits.repairs
    return ("requeue", *filters, "--stalled", "--dry-run") if can else None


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
    """Return the command that would clear the jobs that hold up a drain, if there is one."""
    name, versions, repairs = drain.question.name, drain.question.versions, store.traits.repairs
    stored = sorted({str(each.wire_name) for each in drain.counts}) if name else []
    flags = drain.question.flags
    if any(each.stalled for each in drain.counts):
        return for_stalled(store, *stored, *flags)
    # The rest will have run soon enough.
    lingering = {State.SCHEDULED, State.RETRYING, *PARKED}
    if not (name and checker and any(each.state in lingering for each in drain.counts)):
        return None
    handler, contract = checker.handler_and_contract(name)
    if (
        versions
        and contract
        and versions <= contract.upcasters.keys()
        and Repair.PAYLOAD in repairs
    ):
        return ("edit", *stored, *flags, "--upcast", "--dry-run")
    main = next((each.name for each in (contract, handler) if each), name)
    if main != name and not versions and Repair.NAME in repairs:
        return ("edit", name, *flags, "--set-name", main, "--dry-run")
    return None
