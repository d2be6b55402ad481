"""A registry's verdicts on a store's jobs."""

from collections.abc import Sequence

from jobctl.backends.store import Store
from jobctl.model import OK, Entry, Ruling
from jobctl.registry.judge import Judge


def rule(store: Store, judge: Judge, entries: Sequence[Entry]) -> list[Ruling]:
    """The judge's rulings, except that the system's own jobs need no handler of the user's."""
    internal = store.traits.internal_names
    if not internal:
        return judge.rule(entries)
    asked = [not (entry[1] or "").startswith(internal) for entry in entries]
    rulings = iter(judge.rule([entry for entry, ask in zip(entries, asked, strict=True) if ask]))
    return [next(rulings) if ask else OK for ask in asked]
