"""Names that a tired person may have meant."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from jobctl.backends.counting import nameless
from jobctl.backends.store import Store
from jobctl.model import Job, Selection, State, Verdict
from jobctl.operations.select import matching, select_schedules
from jobctl.operations.verdicts import rule
from jobctl.registry.judge import Judge
from jobctl.values import counted

_VERSION_SUFFIX = re.compile(r"(?:[-_.:@/ ][vV]?|(?<=[a-z])V)(\d+)$")
_ALIKE = 0.8


def meant_instead(store: Store, judge: Judge | None, name: str) -> list[str]:
    """The look-alikes of a name that has left no trace in the store."""
    everything = Selection(states=frozenset(State))
    schedules = select_schedules(store, judge, everything, unread=[])
    traces = (store.counts(everything), schedules, store.traffic())
    known = {each.wire_name for trace in traces for each in trace}
    return [
        other
        for other in lookalikes(name, () if name in known else known)
        # A registered alias is meant to resemble its main name.
        if not (judge and name in judge.names_of(other))
    ]


def mistyped(store: Store, judge: Judge | None, selection: Selection) -> Iterator[str]:
    """Doubts about the names asked for. A gate must not pass because they matched nothing."""
    seen = store.counts(Selection(names=selection.names)) if selection.names else []
    for name in sorted(selection.names - {each.wire_name for each in seen}):
        routes = judge and rule(store, judge, [Job.bare(name, 1)])[0].verdict is Verdict.OK
        others = [] if routes else meant_instead(store, judge, name)
        # A pattern whose jobs have all finished is no slip.
        if others and not matching(name, others):
            yield f"The store has no trace of {name}. Did you mean {' or '.join(others)}?"


def overlooked(store: Store, judge: Judge | None, selection: Selection) -> list[str]:
    """Where the jobs may be, when the names that were asked for have none."""
    if not selection.names:
        return []
    number = nameless(store.counts(selection), selection.states)
    hint = f"The name of {counted(number)} cannot be read. `jobctl list` shows them."
    return [*mistyped(store, judge, selection), *[hint] * bool(number)]


def lookalikes(name: str, others: Iterable[str | None]) -> list[str]:
    return sorted({other for other in others if other and other != name and _alike(name, other)})


def _alike(first: str, second: str) -> bool:
    # A pattern, a module or a list of names is no wire name, and would match nothing.
    module = first.rstrip(".:")
    if (
        fnmatchcase(second, first.replace("%", "*"))
        or second.startswith((f"{module}.", f"{module}:"))
        or second in re.split(r"[,|\s]+", first)
    ):
        return _split(second)[0] != first
    (stem, version), (other_stem, other_version) = _split(first), _split(second)
    if version != other_version:
        return False
    whole, other_whole = _letters(stem), _letters(other_stem)
    if whole in _tails(other_stem) or other_whole in _tails(stem):
        return True
    # A shared module path makes any two functions look close, so only their own names count.
    own, other_own = (_letters(each.rpartition(".")[2]) for each in (stem, other_stem))
    return (
        sorted(own) == sorted(other_own)
        or SequenceMatcher(None, own[-200:], other_own[-200:]).ratio() >= _ALIKE
    )


def _split(name: str) -> tuple[str, str | None]:
    suffix = _VERSION_SUFFIX.search(name)
    return (name[: suffix.start()], suffix[1]) if suffix else (name, None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _tails(name: str) -> set[str]:
    """The name, and the name without each of its prefixes."""
    parts = re.split(r"[.:/]", name)[-20:]
    return {_letters("".join(parts[start:])) for start in range(len(parts))}
