"""The parts of the contract gates that need a store."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from jobctl.backends.store import Store
from jobctl.compat.capture import Collector
from jobctl.compat.changes import Impact
from jobctl.model import Selection
from jobctl.operations.drain import Drain, Question, drain_status
from jobctl.operations.progress import Progress, unwatched
from jobctl.operations.select import select_entries
from jobctl.registry.judge import Judge


def undrained(
    store: Store, judge: Judge, changes: Iterable[Impact], terms: Question
) -> list[tuple[Impact, Drain]]:
    """The dropped names and versions that are not known to be drained, on `terms`."""
    found = []
    for change in (each for each in changes if each.drops):
        versions = frozenset([change.version] if change.version else ())
        # A name from a manifest is not mistyped, however like another it is.
        question = replace(terms, name=change.wire_name, versions=versions, exact=True)
        if not (drain := drain_status(store, judge, question)).drained:
            found.append((change, drain))
    return found


def capture(
    store: Store, judge: Judge | None, folder: Path, *, raw: bool, progress: Progress = unwatched
) -> Collector:
    collector = Collector(judge, folder, raw=raw)
    internal = store.traits.internal_names
    for batch in select_entries(store, Selection()):
        collector.add([entry for entry in batch if not (entry[1] or "").startswith(internal)])
        progress(len(batch))
    return collector
