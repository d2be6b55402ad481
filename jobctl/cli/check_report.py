"""Prints the result of `check`: for a monitoring plug-in, for a person, or as JSON."""

from collections.abc import Sequence
from typing import Any

from jobctl.cli import output
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.model import Selection, Verdict
from jobctl.operations import check as checking
from jobctl.operations import suggested_repairs
from jobctl.operations.check import Health, Policy
from jobctl.operations.check_metrics import METRICS, NEED_A_REGISTRY, Level, Measurements
from jobctl.operations.typo_suggestions import other_state_hints, parked_in_other_states

STYLES = {
    Level.OK: "green",
    Level.WARNING: "yellow",
    Level.CRITICAL: "red",
    Level.UNKNOWN: "yellow",
}
_STATUS_PROBLEMS = 3
_LEVEL_WIDTH = 10


def document(health: Health) -> dict[str, Any]:
    """Return a result's JSON document."""
    verdicts = health.measures.verdicts if health.measures else None
    return {
        "status": health.level.name,
        "problems": [{**vars(each), "level": each.level.name} for each in health.problems],
        "metrics": _totals(health),
        "checked": None if verdicts is None else verdicts.total(),
    }


def print_for_plugin(printer: Printer, health: Health, policy: Policy, filters: Selection) -> None:
    """Print the status line with its performance data, and then the details."""
    print(status_line(health.level, summary(health), performance_data(health, policy)))
    print_details(printer, health, filters)


def status_line(level: Level, text: str, performance: Sequence[str]) -> str:
    line = f"JOBCTL {level.name} - {one_line(text)}"
    return f"{line} | {' '.join(performance)}" if performance else line


def summary(health: Health) -> str:
    """Return the first few problems, or what an OK result has checked."""
    if health.measures and not health.problems:
        return all_clear(health)
    return "; ".join(each.text for each in health.problems[:_STATUS_PROBLEMS])


def performance_data(health: Health, policy: Policy, prefix: str = "") -> list[str]:
    """Return each metric's value and limits, as a Nagios status line ends with them."""
    performance = []
    for metric, value in _totals(health).items():
        limits = (policy.overall.get((metric, level)) for level in (Level.WARNING, Level.CRITICAL))
        bounds = ";".join("" if limit is None else f"{limit:.0f}" for limit in limits)
        unit = "s" if METRICS[metric].is_age else ""
        shown = "U" if value is None else f"{value}{unit}"
        performance.append(f"{prefix}{metric}={shown};{bounds};0")
    return performance


def print_details(printer: Printer, health: Health, filters: Selection) -> None:
    """Print the lines under a status line: each problem, and the next step for the worst."""
    if not health.measures:
        return
    for each in health.problems:
        print(f"{each.level.name}: {one_line(each.text)}")
    if unchecked := _unchecked_payloads(printer, health.measures):
        print(unchecked)
    if worst := next((each.metric for each in health.problems if each.metric), None):
        _print_next(printer, worst, health.measures, filters)


def print_for_person(printer: Printer, health: Health, filters: Selection) -> None:
    """Print the status, each problem with its next step, and what was not measured."""
    measures, problems = health.measures, health.problems
    if not measures:
        print_failure(health)
        return
    caveats = _not_measured(printer, measures)
    if not measures.counts:
        caveats += other_state_hints(parked_in_other_states(printer.session.store, filters))
    printer.heading()
    output.say()
    headline = pluralize(len(problems), "problem") if problems else all_clear(health)
    output.say(f"{health.level.name}: {headline.rstrip('.')}.", f"bold {STYLES[health.level]}")
    if problems:
        output.say()
    for each in problems:
        line = f"{each.level.name:{_LEVEL_WIDTH}}{each.text}"
        output.say(line, STYLES[each.level], indent=_LEVEL_WIDTH)
        if each.metric:
            _print_next(printer, each.metric, measures, filters, indent=_LEVEL_WIDTH)
    if caveats:
        output.say()
    for caveat in caveats:
        output.say(caveat, "dim")


def print_failure(health: Health) -> None:
    """Print for a person why the store was not read."""
    for each in health.problems:
        output.say(f"{each.level.name}: {each.text}", STYLES[each.level])


def _not_measured(printer: Printer, measures: Measurements) -> list[str]:
    """Return sentences on the payloads that were not checked and the metrics with no value."""
    unknown = [metric for metric in METRICS if measures.total(metric) is None]
    if not printer.session.checker:
        unknown = [metric for metric in unknown if metric not in NEED_A_REGISTRY]
    sentences = [_unchecked_payloads(printer, measures)]
    if unknown:
        sentences.append(f"Not measured: {', '.join(unknown)}.")
    return list(filter(None, sentences))


def _unchecked_payloads(printer: Printer, measures: Measurements) -> str | None:
    """Return a sentence on the payloads that were not checked, if there are any."""
    if not printer.session.checker:
        return "No registry is set, so payloads were not checked."
    unchecked = measures.total("unchecked")
    return f"{checking.described('unchecked', unchecked)}." if unchecked else None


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


def _print_next(
    printer: Printer, metric: str, measures: Measurements, filters: Selection, indent: int = 0
) -> None:
    """Print the command to run about a metric that is past its limit."""
    session = printer.session
    if metric == "stalled" and (
        repair := suggested_repairs.for_stalled_among(session.store, session.checker, filters)
    ):
        printer.repair(repair, filters, indent)
        return
    words = METRICS[metric].next_step
    if metric == "will-fail" and not session.checker:
        words = ("list", "--state", "retrying")
    elif metric == "stuck":
        stuck = [each for each in measures.counts if each.stuck]
        names = sorted({each.wire_name for each in stuck if each.wire_name})
        states = ",".join(sorted({each.state for each in stuck}))
        words = ("list", *names[:_STATUS_PROBLEMS], "--state", states)
    printer.next_step(*words, indent=indent)


def one_line(text: str) -> str:
    # To Nagios, a bar starts the performance data.
    return output.plain(text).replace("|", "\\x7c")
