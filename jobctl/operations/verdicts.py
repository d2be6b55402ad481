"""A registry's verdicts on a store's jobs."""

from collections.abc import Sequence

from jobctl.contracts.judge import Judge
from jobctl.records import OK, Entry, Ruling
from jobctl.stores.base import Store


def rule(store: Store, judge: Judge, entries: Sequence[Entry]) -> list[Ruling]:
    """The judge's rulings, except that the system's own jobs need no handler of the user's."""
    internal = store.traits.internal_names
    if not internal:
        return judge.rule(entries)
    asked = [not (entry[1] or "").startswith(internal) for entry in entries]
    rulings = iter(judge.rule([entry for entry, ask in zip(entries, asked, strict=True) if ask]))
    return [next(rulings) if ask else OK for ask in asked]
