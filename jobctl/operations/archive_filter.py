"""Applies the filters to the jobs of an archive."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.common.name_patterns import is_pattern, matching
from jobctl.errors import NotEditable
from jobctl.model import Call, Job, Record, Selection, Skip, SkipReason, Unreadable, Verdict
from jobctl.operations.archive import ORIGINAL
from jobctl.operations.filters import passes_filters
from jobctl.operations.plan import Plan
from jobctl.operations.where_filter import passes_where

_FILTERED = (
    *("id", "wire_name", "version", "queue", "state", "native_state"),
    *("cause", "error", "enqueued_at", "failed_at", "stalled", "record"),
)
_UNREADABLE = Skip(
    SkipReason.UNSUPPORTED, "--where cannot read its payload", "Choose it with --id."
)
_NOT_FOUND = Skip(
    SkipReason.NOT_FOUND,
    "no job of the archive that the filters take has this id",
    "See the archive's jobs with this command and --dry-run, without --id.",
)


def archived_payload(store: Store, record: Record) -> Call | Unreadable:
    """Return the arguments in an archived record."""
    try:
        return store.payload_of(record)
    except NotEditable as refusal:
        return Unreadable(Verdict.UNCHECKED, str(refusal))
    except (ValueError, TypeError, KeyError, AttributeError):
        return Unreadable(Verdict.UNDECODABLE, "its record in the archive is damaged")


class ArchiveFilter:
    """Selects jobs as they were saved. An edited job also matches its new name and queue."""

    def __init__(self, store: Store, selection: Selection, plan: Plan) -> None:
        self._store, self._selection, self._plan = store, selection, plan
        self.dispatchers = dispatchers_of(store)
        self._without_payload = replace(selection, where=())

    def select(self, lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield the selected jobs' lines, and then tell the plan which filters matched nothing."""
        if self._selection == Selection():
            yield from lines
            return
        missing_ids, has_found = set(self._selection.ids), False
        for line in lines:
            fields: dict[str, Any] = {key: line.get(key) for key in _FILTERED}
            job = Job(**fields)
            edited = line["left"] if line["kind"] == ORIGINAL else {}
            if self._has_fields(job, line.get("inner_name"), edited) and self._has_payload(job):
                missing_ids.discard(job.id)
                has_found = True
                yield line
        for job_id in sorted(missing_ids):
            self._plan.skip(job_id, None, _NOT_FOUND)
        if not has_found:
            self._plan.note("The filters take no job of this archive.")
            self._plan.has_suspect_filter = True

    def _has_fields(self, job: Job, inner_name: str | None, edited: dict[str, Any]) -> bool:
        """Return whether a job passes every filter but --where."""
        wanted = self._selection
        names = (job.wire_name, inner_name, edited.get("wire_name"))
        queues = {job.queue, edited.get("queue")}
        return (
            job.state in wanted.states
            and (not wanted.names or self._has_name(*names))
            and (not wanted.queues or not wanted.queues.isdisjoint(queues))
            and (not wanted.versions or job.version in wanted.versions)
            and (not wanted.causes or job.cause in wanted.causes)
            and passes_filters(job, self._without_payload)
        )

    def _has_name(self, *names: str | None) -> bool:
        known = [name for name in names if name]
        return any(
            each in known or (is_pattern(each) and matching(each, known))
            for each in self._selection.names
        )

    def _has_payload(self, job: Job) -> bool:
        """Return whether a job passes --where. One that cannot be read is skipped in the plan."""
        if not self._selection.where:
            return True
        payload = archived_payload(self._store, job.record or {})
        inner = self.dispatchers.inner(replace(job, body=payload))
        passes = passes_where(inner.body, self._selection.where)
        if passes is None:
            self._plan.skip(job.id, job.wire_name, _UNREADABLE)
        return bool(passes)
