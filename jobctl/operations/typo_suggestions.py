"""Suggests what a filter that matched nothing may have meant."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from itertools import zip_longest

from jobctl.backends.counting import count_nameless
from jobctl.backends.store import Store
from jobctl.common.formatting import pluralize
from jobctl.common.name_patterns import is_pattern, matching
from jobctl.common.program import program
from jobctl.model import PARKED, Count, Job, Selection, State, Verdict
from jobctl.operations.filters import select_counts, select_jobs, select_schedules
from jobctl.operations.verdicts import check_jobs
from jobctl.registry.checker import Checker

_VERSION_SUFFIX = re.compile(r"(?:[-_.:@/ ][vV]?|(?<=[a-z])V)(\d+)$")
_ALIKE = 0.8
_EVERYTHING = Selection(states=frozenset(State))
_MEANINGS = {
    State.QUARANTINED: "failed before the handler was called",
    State.DEAD: "failed, with no attempt left",
    State.FAILED: "failed, with no recorded cause",
}


def known_names(store: Store, checker: Checker | None, counts: list[Count]) -> set[str | None]:
    """Return every wire name in the counts, the schedules and the guards' traffic."""
    schedules = select_schedules(store, checker, _EVERYTHING, unread=[])
    return {
        each.wire_name
        for trace in (counts, schedules, store.guard_records.traffic())
        for each in trace
    }


def meant_instead(checker: Checker | None, name: str, traced: set[str | None]) -> list[str]:
    """Return the `traced` names that resemble `name`, unless it is one of them."""
    return [
        other
        for other in lookalikes(name, () if name in traced else traced)
        # A registered alias is meant to resemble its main name.
        if not (checker and name in checker.names_of(other))
    ]


def mistyped(
    store: Store,
    checker: Checker | None,
    selection: Selection,
    matched: Collection[tuple[str | None, str | None]] = (),
) -> Iterator[str]:
    """Yield a warning for each name or queue that matched nothing and resembles another.

    Otherwise a typo would pass a deploy gate. `matched` has the wire name and queue of the jobs
    that did match.
    """
    names = [
        name
        for name in sorted(selection.names - {name for name, _ in matched})
        if not (
            checker and check_jobs(store, checker, [Job.bare(name, 1)])[0].verdict is Verdict.OK
        )
    ]
    queues = selection.queues - {queue for _, queue in matched}
    counts = store.counts(_EVERYTHING) if names or queues else []
    traced = known_names(store, checker, counts) if names else set()
    for name in names:
        # A pattern whose jobs have all finished is no typo.
        if (others := meant_instead(checker, name, traced)) and not matching(name, others):
            yield f"The store has no trace of {name}. Did you mean {' or '.join(others)}?"
    yield from mistyped_queues(store, queues, counts)


def mistyped_queues(store: Store, queues: frozenset[str], counts: list[Count]) -> Iterator[str]:
    """Yield a warning for each of `queues` that has no job or worker, and resembles another."""
    known = {each.queue for each in counts if each.queue}
    for queue in sorted(queues - known):
        others = sorted(other for other in known if _is_typo_for(queue, other))
        if others and not any(queue in (each.queues or ()) for each in store.fleet().workers):
            yield f"The queue {queue} has left no trace. Did you mean {' or '.join(others)}?"


def empty_result_hints(store: Store, checker: Checker | None, selection: Selection) -> list[str]:
    """Return hints on where the jobs may be, when the selected names and queues have none."""
    number = count_nameless(store.counts(selection), selection.states) if selection.names else 0
    hints = list(mistyped(store, checker, selection))
    if number:
        hints.append(
            f"The name of {pluralize(number)} cannot be read. `{program()} list` shows them."
        )
    return hints


def parked_in_other_states(store: Store, selection: Selection) -> Counter[State]:
    """Count the parked jobs that only --state keeps out of a selection of parked jobs.

    What a queue system calls failed is `dead` or `quarantined` here, if its cause is recorded.
    """
    found: Counter[State] = Counter()
    if selection.states < PARKED:
        for each in select_counts(store, replace(selection, states=PARKED - selection.states)):
            found[each.state] += each.count
    return +found


def other_state_hints(found: Counter[State]) -> list[str]:
    """Return a hint for each state that `parked_in_other_states` has found."""
    return [
        f"--state {state} has {pluralize(count)}: {_MEANINGS[state]}."
        for state, count in found.most_common()
    ]


def unmatched_error(store: Store, selection: Selection) -> list[str]:
    """Return a warning if --error is what leaves out the failed jobs of an empty selection.

    It does not repeat the text, which may be private.
    """
    if not selection.error:
        return []
    has_unexplained = False
    for job in select_jobs(store, replace(selection, error=None)):
        if job.error:
            return [
                "The text of --error is in none of these jobs' errors. Lists mask an error's "
                f"values, so copy the text from `{program()} show ID`."
            ]
        has_unexplained |= job.state in PARKED
    if has_unexplained:
        return ["The store has no error for these jobs, so --error cannot match. Leave it out."]
    return []


def state_and_error_hints(store: Store, selection: Selection) -> list[str]:
    """Return hints for an empty selection: another --state has jobs, or --error matches none."""
    found = parked_in_other_states(store, selection)
    return other_state_hints(found) or unmatched_error(store, selection)


def _is_typo_for(typed: str, queue: str) -> bool:
    """Return whether `typed` is probably a typo for `queue`.

    This is stricter than for names: an empty queue leaves no trace, and queues are often named
    alike.
    """
    if _letters(typed) == _letters(queue) or queue in re.split(r"[,|\s]+", typed):
        return True
    if is_pattern(typed):
        return bool(matching(typed, [queue]))
    words = (re.findall(r"[^\W\d_]+|\d+", each.casefold()[:200]) for each in (typed, queue))
    return all(
        one == other or _is_misspelt(one, other) for one, other in zip_longest(*words, fillvalue="")
    )


def _is_misspelt(word: str, other: str) -> bool:
    if not (word.isalpha() and min(len(word), len(other)) > 2 and word[0] == other[0]):
        return False
    return sorted(word) == sorted(other) or SequenceMatcher(None, word, other).ratio() >= _ALIKE


def lookalikes(name: str, others: Iterable[str | None]) -> list[str]:
    """Return those of `others` that `name` could be a typo for."""
    return sorted({other for other in others if other and other != name and _alike(name, other)})


def _alike(first: str, second: str) -> bool:
    """Return whether someone who typed `first` may have meant `second`."""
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
    """Split a name into its stem and its version suffix, such as the 2 of `send-v2`."""
    suffix = _VERSION_SUFFIX.search(name)
    return (name[: suffix.start()], suffix[1]) if suffix else (name, None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _tails(name: str) -> set[str]:
    """Return the letters of the name, and of the name without each of its prefixes."""
    parts = re.split(r"[.:/]", name)[-20:]
    return {_letters("".join(parts[start:])) for start in range(len(parts))}
