"""Is all well? The limits that turn measures into problems."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import TypeAlias

from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.common.option_values import choice, duration, format_duration, known_keys, pluralize
from jobctl.errors import UsageError
from jobctl.model import Selection
from jobctl.operations.check_metrics import (
    METRICS,
    NEED_A_REGISTRY,
    OLDEST_READY,
    RECENT,
    Metrics,
    measure,
    overall,
)
from jobctl.operations.filters import gaps_in, with_patterns
from jobctl.operations.typo_suggestions import mistyped
from jobctl.registry.checker import Checker


class Level(IntEnum):
    """Nagios's words and exit codes."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


_WORST_FIRST = (Level.CRITICAL, Level.UNKNOWN, Level.WARNING)
_KEYS = {"warn": Level.WARNING, "crit": Level.CRITICAL}

# The value above which a metric alerts, or None for never.
Limits: TypeAlias = dict[tuple[str, Level], float | None]

_DEFAULTS: Limits = {
    ("quarantined", Level.CRITICAL): 0,
    ("will-fail", Level.CRITICAL): 0,
    ("dropped", Level.CRITICAL): 0,
    ("lossy", Level.WARNING): 0,
    ("stalled", Level.WARNING): 0,
    (OLDEST_READY, Level.WARNING): 3600,
    ("unserved", Level.WARNING): 0,
    ("overdue", Level.WARNING): 0,
    ("will-repeat", Level.WARNING): 0,
    ("recently-failed", Level.WARNING): 0,
    ("recently-crashed", Level.WARNING): 0,
    ("evictable", Level.WARNING): 0,
    ("expiring", Level.WARNING): 0,
}


@dataclass(frozen=True)
class Policy:
    overall: Limits
    by_name: Mapping[str, Limits]
    asked_for: frozenset[str] = frozenset()  # the metrics that the user has set a limit on


@dataclass(frozen=True)
class Problem:
    level: Level
    text: str
    metric: str | None = None
    wire_names: tuple[str | None, ...] = ()
    value: float | None = None
    limit: float | None = None


@dataclass
class Health:
    problems: list[Problem]
    measures: Metrics | None = None  # None where the store was not read to the end

    @property
    def level(self) -> Level:
        levels = {problem.level for problem in self.problems}
        return next((level for level in _WORST_FIRST if level in levels), Level.OK)


def read_policy(table: object, flags: Mapping[str, Iterable[str]]) -> Policy:
    """The `[check]` settings under the --warn and --crit flags."""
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
    if text.lower() == "off":
        return None
    if metric == OLDEST_READY:
        return duration(text, name).total_seconds()
    if not text.isdecimal():
        raise UsageError(f"{name}: '{text}' is not a count. Give a whole number, or off.")
    return int(text)


def check(store: Store, checker: Checker | None, filters: Selection, policy: Policy) -> Health:
    selection = with_patterns(store, checker, filters, dropped_within=RECENT)
    answer = Answer.CHECK if checker else Answer.CHECK_WITHOUT_REGISTRY
    doubts = list(map(str, gaps_in(store, answer)))
    measures = measure(store, checker, selection)
    health = Health([], measures)
    for metric, values in measures.values.items():
        own = {
            name: limits
            for name, limits in policy.by_name.items()
            if any(each == metric for each, _ in limits)
        }
        rest = Counter({name: value for name, value in values.items() if name not in own})
        health.problems += _breach(metric, rest, policy.overall, measures)
        for name, limits in own.items():
            health.problems += _breach(metric, Counter({name: values[name]}), limits, measures)
    if measures.shortage:
        health.problems.append(Problem(Level.CRITICAL, measures.shortage))
    doubts += mistyped(store, checker, selection, measures.met)
    unsettled = (policy.asked_for & measures.partial) - {each.metric for each in health.problems}
    doubts += (f"{metric} has a limit, and {_lack(metric)}." for metric in sorted(unsettled))
    health.problems += (Problem(Level.UNKNOWN, doubt) for doubt in doubts)
    health.problems.sort(key=lambda problem: _WORST_FIRST.index(problem.level))
    return health


def _lack(metric: str) -> str:
    return "needs --registry" if metric in NEED_A_REGISTRY else "this store does not show it"


def described(metric: str, value: int) -> str:
    amount = (
        format_duration(timedelta(seconds=value)) if metric == OLDEST_READY else pluralize(value)
    )
    return METRICS[metric].format(amount)


def _breach(
    metric: str, values: Counter[str | None], limits: Limits, measures: Metrics
) -> list[Problem]:
    value = overall(metric, values)
    for level in (Level.CRITICAL, Level.WARNING):
        limit = limits.get((metric, level))
        if limit is not None and value > limit:
            floor = limit if metric == OLDEST_READY else 0
            names = tuple(name for name, each in values.most_common() if each > floor)
            where = (
                measures.unserved if metric == "unserved" else [n or "unreadable" for n in names]
            )
            shown = f" ({', '.join(where[:3])}{', …' * (len(where) > 3)})"
            text = described(metric, value) + shown * (metric != "evictable")
            return [Problem(level, text, metric, names, value, limit)]
    return []
