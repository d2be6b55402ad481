"""`jobctl check`, whose output and exit codes are those of a Nagios plug-in."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from jobctl.cli import output
from jobctl.cli.options import Text, Texts, flag
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, StoreDown
from jobctl.model import Selection, Verdict
from jobctl.operations import check as checking
from jobctl.operations import suggested_repairs
from jobctl.operations.check import Health, Policy, Problem
from jobctl.operations.check_metrics import METRICS, Level, Measurements

_STATUS_PROBLEMS = 3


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
    give the verdicts.

    \b
    Example: jobctl check --quiet --warn dead=100 --crit oldest-ready=15m
    """
    policy = checking.read_policy(
        session.settings.tables["check"], {"warn": warn or (), "crit": crit or ()}
    )
    with _deadline(printer):
        store, checker = session.store, session.checker_or_workers()
        health = checking.check(store, checker, filters, policy)
    return _report(printer, health, policy, filters)


def _on_failure(error: JobctlError, printer: Printer) -> int:
    """Report an error as a check's result: CRITICAL if the store is down, else UNKNOWN."""
    level = Level.CRITICAL if isinstance(error, StoreDown) else Level.UNKNOWN
    problem = Problem(level, " ".join(redact(str(error)).split()))
    return _report(printer, Health([problem]), Policy({}, {}), Selection())


check.on_failure = _on_failure  # type: ignore[attr-defined]


def _report(printer: Printer, health: Health, policy: Policy, filters: Selection) -> int:
    """Write the Prometheus file, print the result, and return the exit code."""
    if path := printer.flags.get("prometheus"):
        _write_metrics(Path(path), health)
    if health.level is Level.OK and printer.flags.get("quiet"):
        return health.level
    # The exit code is the answer, even where nothing can be printed.
    with suppress(OSError):
        if printer.wants_json:
            _print_json(printer, health)
        else:
            _print_status(printer, health, policy, filters)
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

    # The margin is for start-up and for the report.
    timer = threading.Timer(timeout - min(1.0, timeout / 4), give_up)
    timer.start()
    try:
        yield
    finally:
        one_report.acquire()
        timer.cancel()
        os.close(stdout)


def _write_metrics(path: Path, health: Health) -> None:
    from jobctl.operations.prometheus import write_textfile

    try:
        # The label must not depend on reaching the store, or a failure would start a new series.
        write_textfile(path, health, path.stem)
    except OSError as error:
        health.problems.append(Problem(Level.UNKNOWN, f"Cannot write {path}: {error.strerror}."))


def _print_json(printer: Printer, health: Health) -> None:
    verdicts = health.measures.verdicts if health.measures else None
    printer.json(
        {
            "status": health.level.name,
            "problems": [{**vars(each), "level": each.level.name} for each in health.problems],
            "metrics": _totals(health),
            "checked": None if verdicts is None else verdicts.total(),
        }
    )


def _totals(health: Health) -> dict[str, int | None]:
    return {metric: health.measures.total(metric) for metric in METRICS} if health.measures else {}


def all_clear(health: Health) -> str:
    """Return the summary of an OK result, which claims only what was checked."""
    measures, totals = health.measures, _totals(health)
    assert measures
    claims = [checking.described("in-flight", totals["in-flight"] or 0)]
    if totals["running"] is None:
        claims.append("running ones not seen")
    if totals["quarantined"] == 0:
        claims.append("none quarantined")
    claims += _payload_claims(measures, totals)
    if gap := measures.workers_gap:
        claims.append(f"workers not seen. {gap.step}" if gap.step else "workers not seen")
    return ", ".join(claims)


def _payload_claims(measures: Measurements, totals: dict[str, int | None]) -> list[str]:
    """Return how many jobs were checked, and whether all of them decode."""
    if measures.verdicts is None:
        return ["payloads not checked"]
    checked = measures.verdicts.total() - measures.verdicts[Verdict.UNCHECKED]
    unchecked = max(measures.verdicts[Verdict.UNCHECKED], totals["unchecked"] or 0)
    if not (checked or unchecked):
        return ["no payloads to check"]
    claims = [f"{checked:,} checked"]
    if unchecked:
        claims.append(f"{unchecked:,} not checked")
    if measures.failing_parked:
        claims.append(f"{pluralize(measures.failing_parked, 'parked job')} will not decode")
    if not (unchecked or measures.failing_parked or totals["will-fail"] or totals["lossy"]):
        claims.append("all decode")
    return claims


def _performance_data(totals: dict[str, int | None], policy: Policy) -> str:
    """Return each metric's value and limits, as the end of a Nagios status line."""
    performance = []
    for metric, value in totals.items():
        limits = (policy.overall.get((metric, level)) for level in (Level.WARNING, Level.CRITICAL))
        bounds = ";".join("" if limit is None else f"{limit:.0f}" for limit in limits)
        unit = "s" if METRICS[metric].is_age else ""
        shown = "U" if value is None else f"{value}{unit}"
        performance.append(f"{metric}={shown};{bounds};0")
    return f" | {' '.join(performance)}" if performance else ""


def _print_status(printer: Printer, health: Health, policy: Policy, filters: Selection) -> None:
    """Print the status line with its performance data, each problem, and the next step."""
    totals, problems = _totals(health), health.problems
    summary = "; ".join(each.text for each in problems[:_STATUS_PROBLEMS])
    if health.measures and not problems:
        summary = all_clear(health)
    print(f"JOBCTL {health.level.name} - {_one_line(summary)}{_performance_data(totals, policy)}")
    if not health.measures:
        return
    for each in problems:
        print(f"{each.level.name}: {_one_line(each.text)}")
    if not printer.session.checker:
        print("No registry is set, so payloads were not checked.")
    elif totals["unchecked"]:
        print(f"{checking.described('unchecked', totals['unchecked'])}.")
    worst = next((each.metric for each in problems if each.metric), None)
    _print_next(printer, worst, health.measures, filters)


def _print_next(
    printer: Printer, worst: str | None, measures: Measurements, filters: Selection
) -> None:
    """Print the command to run about the worst metric, if any is past its limit."""
    repair = suggested_repairs.for_stalled(printer.session.store, *sorted(filters.names))
    if worst == "stalled" and repair:
        printer.repair(repair, filters)
    elif worst == "will-fail" and not printer.session.checker:
        printer.next_step("list", "--state", "retrying")
    elif worst == "stuck":
        stuck = [each for each in measures.counts if each.stuck]
        names = sorted({each.wire_name for each in stuck if each.wire_name})
        states = ",".join(sorted({each.state for each in stuck}))
        printer.next_step("list", *names[:_STATUS_PROBLEMS], "--state", states)
    elif worst:
        printer.next_step(*METRICS[worst].next_step)


def _one_line(text: str) -> str:
    # To Nagios, a bar starts the performance data.
    return output.plain(text).replace("|", "\\x7c")
