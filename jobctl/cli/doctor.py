"""The command `jobctl doctor`, which checks the settings, the registry and the store."""

import os
from collections.abc import Iterator

from jobctl.backends.gaps import Unseen
from jobctl.backends.shared_messages import untested_findings
from jobctl.backends.store import Finding, Store
from jobctl.cli import output
from jobctl.cli.journal import describe_limits
from jobctl.cli.printer import Printer
from jobctl.common.formatting import format_size, pluralize
from jobctl.common.program import program
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, RegistryError, StoreDown, UsageError
from jobctl.operations.shared_journal import SharedJournal
from jobctl.operations.unserved_queues import pause_findings

_STYLES = {"ok": "", "note": "yellow", "problem": "red"}
_COVERED_BY_A_REGISTRY = (Unseen.UNROUTED_JOBS, Unseen.FAILURE_CAUSES)


def doctor(session: Session, printer: Printer) -> int:
    """Looks at the connection, the queue system, privileges, the registry, the journal and blind
    spots. It changes nothing. Exits 1 on a problem, and 3 if the store cannot be read.

    \b
    Example: jobctl doctor --url postgresql://db.internal/shop
    """
    file = session.settings.file
    findings = [
        Finding("settings", "ok", f"From {file}." if file else "No settings file is in use."),
        *_examine_registry(session),
        _examine_journal(session),
    ]
    try:
        findings.extend(_examine_store(session))
        code = int(any(each.level == "problem" for each in findings))
    except UsageError:
        raise
    except JobctlError as error:
        findings.append(Finding("store", "problem", " ".join(str(error).split())))
        code = error.exit_code
    findings = [each._replace(text=redact(each.text)) for each in findings]
    if printer.wants_json:
        printer.json({"findings": [each._asdict() for each in findings]})
        return code
    indent = 9 + max(len(each.topic) for each in findings) + 2
    for each in findings:
        label = f"{each.level:9}{each.topic}"
        output.say(f"{label:{indent}}{each.text}", _STYLES[each.level], indent=indent)
        if each.fix:
            output.say(f"{'':{indent}}Fix: {each.fix}", indent=indent)
    printer.next_step("doctor" if code else "status")
    return code


def _examine_registry(session: Session) -> Iterator[Finding]:
    """Load the registry, and say whether that worked and what it does not cover."""
    try:
        checker = session.code
    except RegistryError as error:
        session.code = None  # the store can still be examined
        yield Finding("registry", "problem", " ".join(str(error).split()))
        return
    if checker:
        loaded = ", ".join(session.settings.registry) or "the Django project's tasks"
        yield Finding("registry", "ok", f"Loaded {loaded}.")
        yield from (Finding("registry", "note", caveat) for caveat in checker.caveats)
    elif not session.checks_by_workers:
        fix = "Give --registry, or set registry in jobctl.toml."
        yield Finding(
            "registry",
            "note",
            "None: decode cannot run, and requeue needs guarded workers or --force.",
            fix,
        )


def _examine_journal(session: Session) -> Finding:
    """Say whether the journal can be written, or created if it does not exist yet."""
    path = session.settings.journal
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    is_right_kind = not path.is_dir() if nearest == path else nearest.is_dir()
    if is_right_kind and os.access(nearest, os.W_OK):
        return Finding("journal", "ok", str(path))
    text = f"{path} cannot be written, so nothing can be requeued."
    return Finding("journal", "problem", text, "Give --journal a file on a lasting disk.")


def _examine_store(session: Session) -> Iterator[Finding]:
    """Open the store, and yield what it reports of itself, its gaps and its workers."""
    store, source = session.store, session.store.source
    yield Finding("connection", "ok", source["url"])
    yield Finding("system", "ok", f"{source['system']}, in the namespace '{source['namespace']}'.")
    yield from store.examine()
    yield from pause_findings(store)
    yield from _examine_shared_journal(store)
    has_registry = session.code is not None or session.checks_by_workers
    for gap in store.evidence().gaps:
        if has_registry and gap.unseen in _COVERED_BY_A_REGISTRY:
            yield Finding("blind spot", "ok", f"{gap.what} The registry's verdicts stand in.")
        else:
            yield Finding("blind spot", "note", gap.what, gap.step or "")
    fleet = store.fleet()
    yield from untested_findings(fleet.workers)
    if fleet.gap:
        yield Finding("workers", "note", fleet.gap.what, fleet.gap.step or "")


def _examine_shared_journal(store: Store) -> Iterator[Finding]:
    """Say whether there is a shared journal, how full it is, and what this user lacks for it."""
    shared, topic = SharedJournal(store), "team"
    storage = shared.storage
    grants = "" if store.traits.refuses_writes else storage.missing_grants()
    try:
        limits = shared.limits
        runs = storage.runs() if limits else []
    except StoreDown:
        raise
    except JobctlError as error:
        yield Finding(topic, "note", f"The shared journal cannot be read. {error}", grants)
        return
    if not limits:
        needs = f" That needs: {grants}" if grants else ""
        text = f"No shared journal. `{program()} journal init` makes {storage.place}.{needs}"
        yield Finding(topic, "ok", text)
        return
    held = f"{pluralize(len(runs), 'run')} in {format_size(sum(run.size for run in runs))}"
    text = f"The shared journal, {storage.place}, has {held}. {describe_limits(limits)}"
    yield Finding(topic, "ok", text)
    if grants:
        text = "This user lacks some of what it takes to add to the shared journal and trim it."
        yield Finding(topic, "note", text, grants)
