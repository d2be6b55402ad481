"""`jobctl check`, whose output and exit codes are those of a Nagios plug-in."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from jobctl.cli import check_report
from jobctl.cli.check_report import all_clear as all_clear
from jobctl.cli.options import Text, Texts, flag
from jobctl.cli.printer import Printer
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, StoreDown
from jobctl.model import Selection
from jobctl.operations import check as checking
from jobctl.operations.check import Health, Policy, Problem
from jobctl.operations.check_metrics import Level


def check(
    session: Session,
    printer: Printer,
    filters: Selection,
    warn: Annotated[Texts, flag("--warn", "METRIC=LIMIT", "WARNING above this.")] = None,
    crit: Annotated[Texts, flag("--crit", "METRIC=LIMIT", "CRITICAL above this.")] = None,
    quiet: Annotated[bool, flag("--quiet -q", None, "Print nothing when all is well.")] = False,
    prometheus: Annotated[
        Text, flag("--prometheus", "FILE", "Write metrics for the textfile collector.")
    ] = None,
) -> int:
    """Exits 0 OK, 1 WARNING, 2 CRITICAL or 3 UNKNOWN, and ends within --timeout. A metric is a
    state, in-flight, stalled, stuck, oldest-ready, oldest-running, unserved, overdue, will-repeat,
    recently-failed, recently-crashed, recently-dead, expiring, dropped, stranded, evictable,
    will-fail, lossy or unchecked. A limit of `off` silences one. With no registry, guarded workers
    give the verdicts. A terminal gets a report for a person, and a pipe a plug-in's status line.

    \b
    Example: jobctl check --quiet --warn dead=100 --crit oldest-ready=15m
    """
    policy = policy_of(session.settings.tables["check"], {"warn": warn, "crit": crit})
    with _deadline(printer):
        health = measure(session, filters, policy)
    return _report(printer, health, policy, filters)


def policy_of(table: Mapping[str, Any], flags: Mapping[str, Any]) -> Policy:
    """Return the limits of a `[check]` table, with those of --warn and --crit."""
    return checking.read_policy(table, {key: flags[key] or () for key in ("warn", "crit")})


def measure(session: Session, filters: Selection, policy: Policy) -> Health:
    return checking.check(session.store, session.checker_or_workers(), filters, policy)


def failed(error: JobctlError) -> Health:
    """Return an error as a check's result: CRITICAL if the store is down, else UNKNOWN."""
    level = Level.CRITICAL if isinstance(error, StoreDown) else Level.UNKNOWN
    return Health([Problem(level, " ".join(redact(str(error)).split()))])


def time_allowed(timeout: float) -> float:
    """Return how long a check may read. The rest of --timeout is for start-up and the report."""
    return timeout - min(1.0, timeout / 4)


def _on_failure(error: JobctlError, printer: Printer) -> int:
    return _report(printer, failed(error), Policy({}, {}), Selection())


check.on_failure = _on_failure  # type: ignore[attr-defined]


def _report(printer: Printer, health: Health, policy: Policy, filters: Selection) -> int:
    """Write the Prometheus file, print the result, and return the exit code."""
    health.problems += write_metrics(printer, health)
    if health.level is Level.OK and printer.flags.get("quiet"):
        return health.level
    # The exit code is the answer, even where nothing can be printed.
    with suppress(OSError):
        if printer.wants_json:
            printer.json(check_report.document(health))
        elif sys.stdout.isatty():
            check_report.print_for_person(printer, health, filters)
        else:
            check_report.print_for_plugin(printer, health, policy, filters)
        sys.stdout.flush()
    return health.level


@contextmanager
def _deadline(printer: Printer) -> Iterator[None]:
    """Report and end the process in time, whatever the main thread is stuck in."""
    timeout, stdout = printer.session.settings.timeout, os.dup(1)
    one_report = threading.Lock()

    def give_up() -> None:
        if one_report.acquire(blocking=False):
            try:
                text = f"No answer within --timeout ({timeout:g}s): the store is down or slow."
                # A registry that hangs while it loads has standard output pointed elsewhere.
                sys.stdout = os.fdopen(stdout, "w")
                _on_failure(StoreDown(text), printer)
            finally:
                os._exit(Level.CRITICAL)

    timer = threading.Timer(time_allowed(timeout), give_up)
    timer.start()
    try:
        yield
    finally:
        one_report.acquire()
        timer.cancel()
        os.close(stdout)


def write_metrics(printer: Printer, healths: Health | Mapping[str, Health]) -> list[Problem]:
    """Write the file of --prometheus, if that is given. Return a problem if it cannot be."""
    if not printer.flags.get("prometheus"):
        return []
    from jobctl.operations.prometheus import write_textfile

    path = Path(printer.flags["prometheus"])
    try:
        # The label must not depend on reaching the store, or a failure would start a new series.
        write_textfile(path, healths, path.stem)
    except OSError as error:
        return [Problem(Level.UNKNOWN, f"Cannot write {path}: {error.strerror}.")]
    return []
