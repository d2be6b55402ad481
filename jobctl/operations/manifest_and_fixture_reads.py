"""The steps of `manifest write` and `fixtures capture` that read the store."""

from collections.abc import Iterable
from pathlib import Path

from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.recent import NEWEST_WITHIN
from jobctl.backends.store import Store
from jobctl.common.name_patterns import is_pattern
from jobctl.compat.fixture_capture import FixtureCollector
from jobctl.compat.manifest_diff import ManifestChange
from jobctl.model import Selection
from jobctl.operations.drain import drain_status
from jobctl.operations.drain_model import Drain, Question, Terms
from jobctl.operations.filters import select_payloads, select_schedules
from jobctl.operations.progress import Progress, unwatched
from jobctl.registry.checker import Checker


def names_in_store(store: Store, checker: Checker) -> set[str]:
    """Return each wire name that a job, a schedule, recent traffic or a guard's count shows."""
    recent = store.recent(store.now() - NEWEST_WITHIN)
    traces = (
        store.counts(Selection()),
        select_schedules(store, checker, Selection(), unread=[]),
        store.guard_records.traffic(),
        recent.sightings,
        recent.jobs,
        recent.older,
    )
    names = {each.wire_name for trace in traces for each in trace}
    names.update(name for name in dispatchers_of(store).names if not is_pattern(name))
    return {name for name in names if name and not name.startswith(store.traits.internal_names)}


def undrained(
    store: Store, checker: Checker, changes: Iterable[ManifestChange], terms: Terms
) -> list[tuple[ManifestChange, Drain]]:
    """Return the dropped names and versions that are not known to be drained, on `terms`."""
    drops = [each for each in changes if each.drops]
    questions = [
        Question(each.wire_name, frozenset([each.version] if each.version else ()), is_known=True)
        for each in drops
    ]
    drains = drain_status(store, checker, questions, terms)
    return [pair for pair in zip(drops, drains, strict=True) if not pair[1].drained]


def capture(
    store: Store,
    checker: Checker | None,
    folder: Path,
    *,
    raw: bool,
    progress: Progress = unwatched,
) -> FixtureCollector:
    """Write fixtures for the store's payloads. The result says what was written and left out."""
    collector = FixtureCollector(checker, folder, raw=raw)
    internal = store.traits.internal_names
    for batch in select_payloads(store, Selection()):
        collector.add([job for job in batch if not (job.wire_name or "").startswith(internal)])
        progress(len(batch))
    return collector
