"""The record of what jobctl changed. docs/formats.md describes its lines."""

import codecs
import getpass
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from jobctl.backends.address import place_of
from jobctl.backends.dispatch_conversion import stored_name
from jobctl.backends.receipts import Transaction
from jobctl.common.disk_collections import IdCounter
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError
from jobctl.model import Job
from jobctl.operations.jsonl_reader import LineReader
from jobctl.operations.jsonl_writer import DurableLines

FORMAT = 1
DONE = {
    "requeue": "requeued",
    "discard": "discarded",
    "restore": "restored",
    "edit": "edited",
    "pause": "paused",
    "resume": "resumed",
}
UNKNOWN = "unknown"  # the outcome of a batch that was cut off, or is still running
LONGEST_NOTE = 500
# Runs that share a journal write their lines a little out of order.
_DISORDER = timedelta(days=1)
_MAX_UNKNOWN_KINDS = 10
_AT = re.compile(rb'\{"format":1,"at":"([^"]+)"')
_KNOWN_INTENT = re.compile(
    rb'.{0,100}"event":"intent".{0,100}"action":"(?:%b)"' % "|".join(DONE).encode()
)
_redacted = lru_cache(maxsize=256)(redact)


Line: TypeAlias = dict[str, Any]


class Journal:
    """Writes one run's lines: an intent before each batch, and an outcome after it."""

    def __init__(
        self, path: Path, store: Mapping[str, str], action: str, note: str | None = None
    ) -> None:
        self.file = JournalFile(path)
        self.store = store
        self.action = action
        # What each intent says of the whole run. docs/formats.md has the keys.
        self.about: dict[str, object] = {"note": note} if note else {}
        # Gets each intent and outcome once it is in the file. Returns whether it has shared them.
        self.share: Callable[[Line], bool] = lambda line: False
        self._is_shared = False
        # Gives the shared journal's outcomes of the requeues since about then.
        self.shared_requeues: Callable[[datetime], Iterable[Line]] = lambda since: ()
        self.run = os.urandom(4).hex()
        self._lines: DurableLines | None = None
        self.has_begun = False  # the file has a line of this run
        self._batch = 0
        self._at = datetime.now(UTC)

    def write_intent(
        self, jobs: Sequence[Job], archive: Path | None, receipts: Mapping[str, str] = {}
    ) -> None:
        """Begin a batch. `receipts` has the id of each receipt that will record it, by name."""
        more: dict[str, object] = {"archive": str(archive)} if archive else {}
        if receipts:
            more["receipts"] = receipts
        self._begin_batch({**more, "jobs": [_job_line(job) for job in jobs]})

    def write_queue_intent(self, queue: str) -> None:
        """Begin a change to a queue. Its outcome names the queue in place of a job's id."""
        self._begin_batch({"queue": queue, "jobs": []})

    def _begin_batch(self, content: Mapping[str, object]) -> None:
        self._batch += 1
        self._at = datetime.now(UTC)
        self._is_shared = self.share(self._write("intent", {**self.about, **content}, sync=True))

    def before_commit(self, changed: Sequence[str], transaction: Transaction) -> None:
        """Record a SQL transaction of the current batch that is about to be committed."""
        self._write("commit", {"changed": changed, "transaction": transaction}, sync=True)

    def write_outcome(self, changed: Sequence[str], skipped: Mapping[str, str]) -> None:
        """Record the outcome of the current batch."""
        content: dict[str, object] = {"changed": changed, "skipped": dict(skipped)}
        if self._is_shared:
            content["shared"] = True
        # The next intent syncs this too. Lost in a power cut, it reads as "outcome unknown".
        self.share(self._write("outcome", content, sync=False))

    def close(self) -> None:
        if self._lines:
            self._lines.close()

    def is_about(self, store: Mapping[str, str]) -> bool:
        """Return whether a line's `store` is the store of this run."""
        return _identity(store) == _identity(self.store)

    def requeues_since(self, since: datetime) -> IdCounter:
        """Count how often each job of this store has been requeued since then, by anyone."""
        tally, local_runs = IdCounter(), set()
        for _, line in self.file.backwards(since, intents=False):
            if _is_requeue(line) and self.is_about(line["store"]):
                tally.add(line["changed"])
                local_runs.add(line["run"])
        for line in self.shared_requeues(since):
            if _is_requeue(line) and line["at"] >= since and line["run"] not in local_runs:
                tally.add(line["changed"])
        return tally

    def _write(self, event: str, content: Mapping[str, object], *, sync: bool) -> Line:
        self._lines = self._lines or DurableLines(self.file.path)
        line = {
            "format": FORMAT,
            "at": self._at,
            "event": event,
            "run": self.run,
            "batch": self._batch,
            "action": self.action,
            "who": _who(),
            "store": self.store,
            **content,
        }
        self._lines.append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE), sync=sync)
        self.has_begun = True
        return line


class JournalFile:
    """Reads a journal, and passes over damaged lines, such as one that a crash cut short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unknown_kinds: set[str] = set()

    @property
    def warning(self) -> str | None:
        """A warning if any line read so far is of an unknown kind, as from a later release."""
        if not self._unknown_kinds:
            return None
        kinds = ", ".join(sorted(self._unknown_kinds))
        return (
            f"{self.path} has lines of a kind that this jobctl does not know ({kinds}). Upgrade it."
        )

    def forwards(self, start: int = 0, since: datetime | None = None) -> Iterator[Line]:
        """Yield each line from the offset `start` on, oldest first."""
        with self._opened() as reader:
            for text in reader.forwards(start):
                if not _is_before(text, since) and (line := self._parse(reader, text)):
                    yield line

    def backwards(
        self, since: datetime | None, *, intents: bool = True, containing: str = ""
    ) -> Iterator[tuple[int, Line]]:
        """Yield each line with its offset, newest first.

        To save parsing, `intents=False` skips those long lines, and `containing` any without it.
        """
        with self._opened() as reader:
            for start, text in reader.backwards():
                if _is_before(text, since):
                    if since and _is_before(text, since - _DISORDER):
                        return
                    continue
                is_wanted = intents or not _KNOWN_INTENT.match(text)
                if (
                    is_wanted
                    and containing.encode() in text
                    and (line := self._parse(reader, text))
                ):
                    yield start, line

    @contextmanager
    def _opened(self) -> Iterator[LineReader]:
        try:
            with self.path.open("rb") if os.path.lexists(self.path) else BytesIO() as file:
                yield LineReader(file, self.path)
        except OSError as error:
            raise JobctlError(f"Cannot read the journal {self.path}: {error.strerror}.") from None

    def _parse(self, reader: LineReader, text: bytes) -> Line | None:
        """Return a validated line, or None if it is damaged or of an unknown kind."""
        try:
            line = reader.parse(text)
        except ValueError:
            return None
        if not isinstance(line, dict) or line.get("format") != FORMAT:
            raise JobctlError(
                f"{self.path} is not a journal of format {FORMAT}. "
                "Upgrade jobctl, or check --journal."
            )
        from jobctl.operations import journal_and_archive_schemas  # pydantic is slow to load

        event, action = str(line.get("event")), str(line.get("action"))
        shape = {
            "intent": journal_and_archive_schemas.IntentLine,
            "commit": journal_and_archive_schemas.CommitLine,
            "outcome": journal_and_archive_schemas.OutcomeLine,
        }.get(event)
        if (not shape or action not in DONE) and len(self._unknown_kinds) < _MAX_UNKNOWN_KINDS:
            self._unknown_kinds.add(f"{action} {event}"[:50])
        return journal_and_archive_schemas.checked(line, shape) if shape else None


def outcome_of(subject: str, outcome: Line) -> str:
    """Return what a batch did to a job or a queue: a word such as `requeued`, or why it did not."""
    return str(outcome["skipped"].get(subject, DONE.get(outcome["action"], "changed")))


def _is_requeue(line: Line) -> bool:
    return (line["event"], line["action"]) == ("outcome", "requeue")


def _is_before(text: bytes, since: datetime | None) -> bool:
    """Return whether a line is older than `since`, without parsing all of it."""
    with suppress(ValueError, TypeError):
        if since and (head := _AT.match(text.removeprefix(codecs.BOM_UTF8))):
            return datetime.fromisoformat(head[1].decode()) < since
    return False


def _identity(store: Mapping[str, str]) -> tuple[str, ...]:
    """Return what identifies a store, whatever login its URL has."""
    return store["system"], store["namespace"], place_of(store["url"])


def _job_line(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        # The stored name identifies the job whatever the settings of a later run are.
        "wire_name": stored_name(job),
        **({"inner_name": job.wire_name} if job.via else {}),
        "version": job.version,
        "queue": job.queue,
        "state": job.state,
        "attempts": job.attempts,
        "failed_at": job.failed_at,
        "reason": job.reason,
        "cause": job.cause,
        "masked_error": job.masked_error,
        "error": job.error and _redacted(job.error),
    }


@lru_cache(maxsize=1)
def _who() -> str:
    """Return `user@host` for whoever runs jobctl."""
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's uid often has no name
        user = f"uid-{os.getuid()}"
    return f"{user}@{socket.gethostname()}"
