"""Reads and writes files of whole jobs: exports and archives. See docs/formats.md."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.errors import UsageError
from jobctl.model import Job, Record, Selection
from jobctl.operations.filters import OnUnreadable, select_jobs
from jobctl.operations.json_documents import job_document, payload_document
from jobctl.operations.jsonl_reader import LineReader
from jobctl.operations.progress import Progress, unwatched

FORMAT = 1
FORMAT_WITH_BUNDLES = 2  # its jobs depend on each other, and are restored in their order
EXPORT = "export"
SAVED = "saved"  # a job that discard was about to delete
DELETED = "deleted"  # ids that it then did delete
ORIGINAL = "original"  # a job that edit was about to change
EDITED = "edited"  # ids that it then did change
KEPT = "kept"  # ids that either left as they were
RESTORED = "restored"


def export(
    store: Store,
    selection: Selection,
    progress: Progress = unwatched,
    on_unreadable: OnUnreadable | None = None,
) -> Iterator[tuple[int, bytes]]:
    """Yield the selected jobs as batches of JSON lines, each with its number of jobs."""
    # A name inside another job is saved with that job.
    whole = (job for job in select_jobs(store, selection, on_unreadable) if job.host_state is None)
    for jobs in job_batches(whole):
        yield _exported(store, jobs)
        progress(len(jobs))


def _exported(store: Store, jobs: Sequence[Job]) -> tuple[int, bytes]:
    """Encode one batch. As a function of its own, it frees the records before the next read."""
    records = store.dump(jobs)
    lines = [
        job_line(EXPORT, store.source, job, records[job.id], payload=payload_document(job.body))
        for job in jobs
        if job.id in records
    ]
    return len(lines), b"".join(lines)


def job_line(
    kind: str, source: Mapping[str, str], job: Job, record: Record, **more: object
) -> bytes:
    """Return the JSON line that saves one job whole."""
    fields = job_document(job) | {"error": job.error, "masked_error": job.masked_error}
    return _line(kind, {"store": source, **fields, **more, "record": record})


def mark_line(kind: str, ids: Sequence[str]) -> bytes:
    """Return the JSON line that marks saved jobs as deleted, edited, kept or restored."""
    return _line(kind, {"ids": ids})


def _line(kind: str, content: Mapping[str, object]) -> bytes:
    line = {"format": FORMAT, "kind": kind, "at": datetime.now(UTC), **content}
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def read_archive(path: Path) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line's number and content. The content of a damaged line is None."""
    try:
        with path.open("rb") as file:
            reader = LineReader(file, path)
            for number, text in enumerate(reader.forwards(), 1):
                try:
                    line = reader.parse(text)
                except ValueError:
                    if not text.removeprefix(codecs.BOM_UTF8).isspace():
                        yield number, None
                else:
                    yield number, _checked(line, len(text), path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def _checked(line: Any, size: int, path: Path) -> dict[str, Any] | None:
    """Validate a line, and return None if it is damaged. Raise if the file is no archive."""
    from jobctl.operations import journal_and_archive_schemas  # pydantic is slow to load

    kind = line.get("kind") if isinstance(line, dict) else None
    if kind == EXPORT:
        raise UsageError(
            f"{path} is an export. Its jobs stayed in the store and may have run since, so it "
            "cannot be restored. Give an archive that discard or edit wrote."
        )
    kinds = (SAVED, DELETED, ORIGINAL, EDITED, KEPT, RESTORED)
    if kind not in kinds or line.get("format") not in (FORMAT, FORMAT_WITH_BUNDLES):
        raise UsageError(
            f"{path} is not an archive of format {FORMAT} or {FORMAT_WITH_BUNDLES}. "
            "Give one that discard or edit wrote, or upgrade jobctl."
        )
    shape = {
        SAVED: journal_and_archive_schemas.SavedLine,
        ORIGINAL: journal_and_archive_schemas.OriginalLine,
    }.get(kind, journal_and_archive_schemas.MarkLine)
    return journal_and_archive_schemas.checked({**line, "size": size}, shape)
