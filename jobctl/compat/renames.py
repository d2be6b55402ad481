"""Recognises which new wire name a removed one has become."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from jobctl.registry.checker import Checker

# These words say nothing about what a task does.
_FILLER = frozenset({"task", "tasks", "job", "jobs"})


class Likeness(NamedTuple):
    """How much a new name resembles a removed one. Earlier fields count for more."""

    is_same_function: bool
    has_same_own_name: bool
    has_same_signature: bool
    shared_own_words: int
    shared_words: int


def find_renames(
    gone: Collection[str],
    came: Collection[str],
    fits: Callable[[str, str], bool],
    defined_as: Mapping[str, str],
) -> dict[str, str]:
    """Map each removed name to a new one, where each is clearly the other's best match.

    `fits` says whether the new handler takes what the old one did. `defined_as` has the import
    path of each new name's function, where that is known.
    """
    scores = {
        (old, new): score
        for old in gone
        for new in came
        if (score := _likeness(old, new, fits, defined_as.get(new, new)))
    }
    renames = {}
    for old in gone:
        best = _sole_best({new: score for (name, new), score in scores.items() if name == old})
        rivals = [score for (_, new), score in scores.items() if new == best]
        # Two names may be merged into one, but a likeness in words alone must be the best.
        if best and (
            scores[old, best].has_same_own_name or _is_sole_best(scores[old, best], rivals)
        ):
            renames[old] = best
    return renames


def function_paths(checker: Checker, names: Iterable[str]) -> dict[str, str]:
    """Return the import path of each name's function, where the registry knows it."""
    handlers = ((name, checker.handler_and_contract(name)[0]) for name in names)
    return {name: each.defined_as for name, each in handlers if each and each.defined_as}


def _likeness(
    old: str, new: str, fits: Callable[[str, str], bool], function: str
) -> Likeness | None:
    """Return how alike two names are, or None if nothing suggests a rename."""
    has_same_own_name = _own_name(old) in (_own_name(new), _own_name(function))
    old_words, new_words = _words(_own_name(old)), _words(_own_name(new))
    shared = len(old_words & new_words)
    # `send_mail` and `send_sms` share a word, and are two tasks.
    is_reworded = shared and (old_words <= new_words or new_words <= old_words)
    if not (has_same_own_name or is_reworded):
        return None
    has_same_signature = fits(old, new)
    if not (has_same_own_name or has_same_signature):
        return None
    in_path = len(_words(old) & _words(new))
    return Likeness(old == function, has_same_own_name, has_same_signature, shared, in_path)


def _sole_best(scores: Mapping[str, Likeness]) -> str | None:
    best = (name for name, score in scores.items() if _is_sole_best(score, scores.values()))
    return next(best, None)


def _is_sole_best(score: Likeness, scores: Iterable[Likeness]) -> bool:
    return sum(other >= score for other in scores) == 1


def _own_name(name: str) -> str:
    return name.rpartition(".")[2]


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)} - _FILLER
