"""Answers `check`: reads the limits, and reports each metric that exceeds one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from jobctl.backends.gaps import Answer, Unseen
from jobctl.backends.store import Store
from jobctl.common.formatting import format_duration, pluralize
from jobctl.common.option_values import choice, duration, known_keys
from jobctl.errors import UsageError
from jobctl.model import Selection
from jobctl.operations.check_metrics import (
    METRICS,
    NEED_A_REGISTRY,
    RECENT,
    Level,
    Measurements,
    measure,
    overall,
)
from jobctl.operations.filters import gaps_in, with_patterns
from jobctl.operations.typo_suggestions import mistyped
from jobctl.registry.checker import Checker

# Not the order of the exit codes: what is known to be broken outranks what is not known.
WORST_FIRST = (Level.CRITICAL, Level.UNKNOWN, Level.WARNING, Level.OK)
_KEYS = {"warn": Level.WARNING, "crit": Level.CRITICAL}

# The value above which a metric alerts, or None for never.
Limits: TypeAlias = dict[tuple[str, Level], float | None]

_DEFAULTS: Limits = {
    (name, metric.default[0]): metric.default[1]
    for name, metric in METRICS.items()
    if metric.default
}


@dataclass(frozen=True)
class Policy:
    """The limits in force, for the whole store and for single wire names."""

    overall: Limits
    by_name: Mapping[str, Limits]
    asked_for: frozenset[str] = frozenset()  # the metrics that the user has set a limit on


@dataclass(frozen=True)
class Problem:
    """One line of a check's report: a metric over its limit, or something unknown."""

    level: Level
    text: str
    metric: str | None = None
    wire_names: tuple[str | None, ...] = ()
    value: float | None = None
    limit: float | None = None


@dataclass
class Health:
    """The result of a check."""

    problems: list[Problem]
    measures: Measurements | None = None  # None where the store was not read to the end

    @property
    def level(self) -> Level:
        levels = {problem.level for problem in self.problems}
        return next((level for level in WORST_FIRST if level in levels), Level.OK)


def worst_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: WORST_FIRST.index(problem.level))


def read_policy(table: object, flags: Mapping[str, Iterable[str]]) -> Policy:
    """Combine the defaults, the `[check]` settings and the --warn and --crit flags. Later wins."""
    settings = known_keys(table, (*_KEYS, "names"), "[check]")
    given: dict[str, dict[str, str]] = defaultdict(dict)
    for key, texts in flags.items():
        for text in texts:
            metric, equals, limit = text.partition("=")
            if not equals:
                raise UsageError(f"--{key} takes METRIC=LIMIT, such as dead=100, not '{text}'.")
            given[key][metric] = limit
    overall = _limits(settings, "[check] ") | _limits(given, "--")
    # Whoever asks for a warning about a metric does not want the default CRITICAL before it.
    defaults = {key: at for key, at in _DEFAULTS.items() if (key[0], Level.WARNING) not in overall}
    names = settings.get("names", {})
    by_name = {}
    for name, own in known_keys(names, names, "[check.names]").items():
        where = f'[check.names."{name}"]'
        by_name[name] = _limits(known_keys(own, _KEYS, where), f"{where} ")
    asked_for = frozenset(
        metric
        for limits in (overall, *by_name.values())
        for (metric, _), limit in limits.items()
        if limit is not None
    )
    return Policy(defaults | overall, by_name, asked_for)


def _limits(table: Mapping[str, object], where: str) -> Limits:
    """Parse the `warn` and `crit` tables in `table`. `where` names it in errors."""
    limits: Limits = {}
    for key, level in _KEYS.items():
        written = table.get(key, {})
        if not isinstance(written, Mapping):
            raise UsageError(f"{where}{key} must be a table, such as {{ dead = 100 }}.")
        for name, limit in written.items():
            metric = choice(name, METRICS, where + key)
            limits[metric, level] = _limit(metric, str(limit).strip(), f"{where}{key} {metric}")
    return limits


def _limit(metric: str, text: str, name: str) -> float | None:
    """Parse one limit: a count, a duration in seconds, or None for `off`."""
    if text.lower() == "off":
        return None
    if METRICS[metric].is_age:
        return duration(text, name).total_seconds()
    if not text.isdecimal():
        raise UsageError(f"{name}: '{text}' is not a count. Give a whole number, or off.")
    return int(text)


def check(store: Store, checker: Checker | None, filters: Selection, policy: Policy) -> Health:
    """Measure the store and return its problems, worst first."""
    selection = with_patterns(store, checker, filters, dropped_within=RECENT)
    doubts = _doubts(store, Answer.CHECK if checker else Answer.CHECK_WITHOUT_REGISTRY, policy)
    measures = measure(store, checker, selection)
    doubts += measures.unreadable.doubts
    health = Health([], measures)
    for metric, values in measures.values.items():
        own = {
            name: limits
            for name, limits in policy.by_name.items()
            if any(each == metric for each, _ in limits)
        }
        rest = Counter({name: value for name, value in values.items() if name not in own})
        health.problems += _exceeded_limit(metric, rest, policy.overall, measures)
        for name, limits in own.items():
            health.problems += _exceeded_limit(
                metric, Counter({name: values[name]}), limits, measures
            )
    if measures.shortage:
        health.problems.append(Problem(Level.CRITICAL, measures.shortage))
    doubts += mistyped(store, checker, selection, measures.matched)
    unsettled = (policy.asked_for & measures.partial) - {each.metric for each in health.problems}
    doubts += (
        f"{metric} has a limit, and {_why_unmeasured(metric, measures)}."
        for metric in sorted(unsettled)
    )
    health.problems += (Problem(Level.UNKNOWN, doubt) for doubt in doubts)
    health.problems = worst_first(health.problems)
    return health


def _doubts(store: Store, answer: Answer, policy: Policy) -> list[str]:
    """Return a sentence for each gap that makes the check UNKNOWN."""
    is_dropped_watched = "dropped" in policy.asked_for or any(
        policy.overall.get(("dropped", level)) is not None for level in _KEYS.values()
    )
    doubts = []
    for gap in gaps_in(store, answer):
        if gap.unseen is not Unseen.STORED_RESULTS:
            doubts.append(str(gap))
        elif gap.step and is_dropped_watched:
            doubts.append(f"{gap} To check without them, add --crit dropped=off.")
    return doubts


def _why_unmeasured(metric: str, measures: Measurements) -> str:
    """Return why a metric could not be measured."""
    if metric not in NEED_A_REGISTRY:
        return "this store does not show it"
    return "needs --registry" if measures.verdicts is None else "some jobs could not be judged"


def described(metric: str, value: int) -> str:
    """Return a metric's value in words, such as "2 jobs stalled"."""
    is_age = METRICS[metric].is_age
    amount = format_duration(timedelta(seconds=value)) if is_age else pluralize(value)
    return METRICS[metric].text.format(amount)


def _exceeded_limit(
    metric: str, values: Counter[str | None], limits: Limits, measures: Measurements
) -> list[Problem]:
    """Return a problem for the worst limit that a metric exceeds, or an empty list."""
    value = overall(metric, values)
    for level in (Level.CRITICAL, Level.WARNING):
        limit = limits.get((metric, level))
        if limit is not None and value > limit:
            floor = limit if METRICS[metric].is_age else 0
            names = tuple(name for name, each in values.most_common() if each > floor)
            where = (
                measures.unserved if metric == "unserved" else [n or "unreadable" for n in names]
            )
            text = described(metric, value)
            if METRICS[metric].is_by_name:
                more = ", …" if len(where) > 3 else ""
                text += f" ({', '.join(where[:3])}{more})"
            return [Problem(level, text, metric, names, value, limit)]
    return []
