"""The format of the shared journal, and its limits. docs/formats.md describes it.

Whoever can write to the store can write to it, so every part is bounded and validated when read.
"""

import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import orjson

from jobctl.backends.shared_journal import LARGEST_PART, PART_OVERHEAD, Part
from jobctl.backends.store import Store
from jobctl.common.batches import batched
from jobctl.common.program import program
from jobctl.errors import JobctlError

FORMAT = 1
RUN_ID = re.compile("[0-9a-f]{8}")
MOST_RUNS = 10_000
SMALLEST_SIZE, LARGEST_SIZE = 100_000, 256_000_000
LARGEST_ARCHIVE = 256_000_000  # bytes, before compression
_ARCHIVE_CHUNK = LARGEST_PART // 2
_LARGEST_INFLATED = 4 * LARGEST_PART
_LARGEST_SUMMARY = 1 << 16  # inflated
RUNS_PER_READ = 200

Document: TypeAlias = dict[str, Any]


class Limits(NamedTuple):
    """How much the shared journal keeps. They are stored in it, so that everyone heeds the same."""

    keep: timedelta = timedelta(days=30)
    max_bytes: int = 32_000_000

    @property
    def per_run(self) -> int:
        """The most bytes that one run's archive may take, and also its list of jobs."""
        return self.max_bytes // 4


class SharedJournal:
    """One store's shared journal, which may not have been made."""

    def __init__(self, store: Store) -> None:
        self.storage = store.shared_journal
        self._store = store
        self.damaged = 0  # the parts that were passed over

    @cached_property
    def limits(self) -> Limits | None:
        """The stored limits, or None if there is no shared journal."""
        if (stored := self.storage.settings()) is None:
            return None
        settings = _parse(stored)
        if settings and type(settings.get("format")) is int and settings["format"] > FORMAT:
            raise JobctlError("A newer jobctl made the shared journal. Upgrade jobctl.")
        if not (settings := _checked(settings, "SharedSettings")):
            raise DamagedSettings(
                f"The shared journal's settings are damaged. Run `{program()} journal init`."
            )
        size = min(max(settings["max_bytes"], SMALLEST_SIZE), LARGEST_SIZE)
        return Limits(timedelta(seconds=settings["keep_seconds"]), size)

    def create(self, limits: Limits) -> None:
        """Make the shared journal, or give the one that exists these limits."""
        seconds = int(limits.keep.total_seconds())
        settings = {"format": FORMAT, "keep_seconds": seconds, "max_bytes": limits.max_bytes}
        self.storage.create(orjson.dumps(settings))
        self.limits = limits

    def run_ids(self, since: datetime | None = None) -> list[str]:
        """Return the ids of the runs, newest first. `since` leaves out most older ones."""
        # A run may last for hours, and the store's clock may differ from this one.
        oldest = (since - timedelta(days=1)).timestamp() if since else float("-inf")
        runs = sorted(self.storage.runs(), key=lambda run: run.at, reverse=True)
        return [run.id for run in runs if run.at >= oldest and RUN_ID.fullmatch(run.id)]

    def summaries(self, runs: Sequence[str]) -> Iterator[Document]:
        """Yield the summary of each of these runs that has one, in the same order."""
        for some in batched(runs, RUNS_PER_READ):
            found = dict(self._documents(some, Part.SUMMARY, _LARGEST_SUMMARY))
            for run in filter(found.__contains__, some):
                if summary := self._valid(found[run], "SharedSummary"):
                    yield summary | {"run": run}

    def summary(self, run: str) -> Document | None:
        return next(self.summaries([run]), None)

    def lines(self, runs: Sequence[str], *, intents: bool = True) -> Iterator[Document]:
        """Yield the journal lines of these runs. Their jobs have no errors."""
        for run, line in self._documents(runs, Part.LINES, _LARGEST_INFLATED):
            is_intent = line.get("event") == "intent"
            if is_intent and not intents:
                continue
            if valid := self._valid(line, "SharedIntentLine" if is_intent else "OutcomeLine"):
                yield valid | {"run": run, "event": "intent" if is_intent else "outcome"}

    def restored_ids(self, run: str, start: int) -> Iterator[list[str]]:
        """Yield each list of a run's restored jobs, from the number `start` on."""
        for _, data in self.storage.read([run], Part.RESTORED, start):
            if not (marks := _checked(_parse(_inflate(data, _LARGEST_INFLATED)), "MarkLine")):
                raise JobctlError("Its record of the restored jobs is damaged.")
            yield marks["ids"]

    def download_archive(self, run: str, parts: int, path: Path) -> None:
        """Write a run's archive, which has that many parts, to a new file."""
        found = 0
        with path.open("xb") as file:
            for _, data in self.storage.read([run], Part.ARCHIVE):
                chunk = _inflate(data, _ARCHIVE_CHUNK)
                if not chunk or file.tell() + len(chunk) > LARGEST_ARCHIVE:
                    break
                file.write(chunk)
                found += 1
        if found != parts:
            raise JobctlError(
                f"The shared journal's copy of the archive of {run} is damaged. Restore the run "
                f"where it was made, which `{program()} history` shows."
            )

    def prune(self, *, room: int = 0, spare: Collection[str] = ()) -> None:
        """Remove the oldest runs, but for `spare`, until the rest and `room` bytes fit."""
        assert self.limits
        oldest = (self._store.now() - self.limits.keep).timestamp()
        runs = sorted(self.storage.runs(), key=lambda run: (run.id in spare, run.at), reverse=True)
        size, removed = room, []
        for number, run in enumerate(runs):
            # One run that is too large by itself does not push out the older ones.
            is_oversized = run.size > self.limits.max_bytes
            size += 0 if is_oversized else run.size
            fits = run.at >= oldest and size <= self.limits.max_bytes and number < MOST_RUNS
            if (is_oversized or not fits) and run.id not in spare:
                removed.append(run.id)
        self.storage.remove(removed)

    def _documents(
        self, runs: Sequence[str], kind: Part, largest: int
    ) -> Iterator[tuple[str, Document]]:
        """Yield each part that is a JSON object, with its run."""
        for run, data in self.storage.read(runs, kind):
            if document := _parse(_inflate(data, largest)):
                yield run, document
            elif data:
                self.damaged += 1

    def _valid(self, document: Document, shape: str) -> Document | None:
        valid = _checked(document, shape)
        self.damaged += valid is None
        return valid


class DamagedSettings(JobctlError):
    """The shared journal's settings cannot be read. Storing them again repairs that."""


def encode(document: Mapping[str, object]) -> bytes | None:
    """Return a document as a part, or None if it is too large for one."""
    text = orjson.dumps({**document, "format": FORMAT})
    data = zlib.compress(text)
    return data if len(text) <= _LARGEST_INFLATED and len(data) <= LARGEST_PART else None


def encode_archive(path: Path, most_bytes: int) -> list[bytes] | None:
    """Return an archive as parts, or None if they would take more than `most_bytes`."""
    if path.stat().st_size > LARGEST_ARCHIVE:
        return None
    parts, size = [], 0
    with path.open("rb") as file:
        while chunk := file.read(_ARCHIVE_CHUNK):
            parts.append(zlib.compress(chunk))
            size += len(parts[-1]) + PART_OVERHEAD
            if size > most_bytes:
                return None
    return parts


def _inflate(data: bytes, largest: int) -> bytes:
    """Decompress a part. It is empty if it is damaged, or would be larger than that."""
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(data, largest + 1)
    except zlib.error:
        return b""
    return text if inflater.eof and len(text) <= largest else b""


def _parse(text: bytes) -> Document | None:
    try:
        document = orjson.loads(text)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


def _checked(document: Document | None, shape: str) -> Document | None:
    """Return the fields of a document that the named schema has, or None if it does not fit."""
    from jobctl.operations import journal_and_archive_schemas as schemas  # pydantic is slow to load

    if not document or document.get("format") != FORMAT:
        return None
    return schemas.known_fields(document, getattr(schemas, shape))
