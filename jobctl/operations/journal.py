"""The record of what jobctl changed. docs/formats.md describes its lines."""

import getpass
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from jobctl.backends.address import place_of
from jobctl.errors import JobctlError
from jobctl.model import Job
from jobctl.operations.lines import DurableLines
from jobctl.operations.shapes import JOB, STORE, has_shape
from jobctl.redaction import redact
from jobctl.spill import IdTally

FORMAT = 1
DONE = {"requeue": "requeued", "discard": "discarded", "restore": "restored"}
_EVENTS = {"intent": {"jobs": [JOB]}, "outcome": {"changed": [str], "skipped": dict}}
_EVERY_LINE = {
    "at": datetime,
    "event": frozenset(_EVENTS),
    "action": frozenset(DONE),
    "run": str,
    "batch": int,
    "who": str,
    "store": STORE,
}
_HEAD = re.compile(rb'\{"format":1,"at":"([^"]+)","event":"(\w+)"')
_redacted = lru_cache(maxsize=256)(redact)


class Journal:
    """One run's lines: an intent before each batch, and its outcome after."""

    def __init__(self, path: Path, store: Mapping[str, str], action: str) -> None:
        self.path = path
        self.store = store
        self.action = action
        self.run = os.urandom(4).hex()
        self._lines: DurableLines | None = None
        self._batch = 0
        self._at = datetime.now(UTC)

    def intend(self, jobs: Sequence[Job], **more: object) -> None:
        self._batch += 1
        self._at = datetime.now(UTC)
        self._write("intent", {**more, "jobs": [_job_line(job) for job in jobs]}, sync=True)

    def conclude(self, changed: Sequence[str], skipped: Mapping[str, str]) -> None:
        # The next intent syncs this too. Lost in a power cut, it reads as "outcome unknown".
        self._write("outcome", {"changed": changed, "skipped": dict(skipped)}, sync=False)

    def close(self) -> None:
        if self._lines:
            self._lines.close()

    def is_about(self, store: Mapping[str, str]) -> bool:
        """Whether a line's `store` is this run's."""
        return _identity(store) == _identity(self.store)

    def requeues_since(self, since: datetime) -> IdTally:
        """How often each job of this store has been requeued."""
        tally = IdTally()
        for line in read_journal(self.path, since=since, event="outcome"):
            if line["action"] == "requeue" and self.is_about(line["store"]):
                tally.add(line["changed"])
        return tally

    def _write(self, event: str, content: Mapping[str, object], *, sync: bool) -> None:
        self._lines = self._lines or DurableLines(self.path)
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


def read_journal(
    path: Path, *, since: datetime | None = None, event: str | None = None
) -> Iterator[dict[str, Any]]:
    """The journal's lines, without any that is damaged, as when a crash cut it short."""
    try:
        with path.open("rb") as file:
            for text in file:
                # Lines are long, so the unwanted ones are passed over unparsed.
                with suppress(ValueError, TypeError):
                    head = _HEAD.match(text)
                    if head and event and head[2].decode() != event:
                        continue
                    if head and since and datetime.fromisoformat(head[1].decode()) < since:
                        continue
                    line = _checked(orjson.loads(text.removeprefix(b"\xef\xbb\xbf")), path)
                    if event in (None, line["event"]) and line["at"] >= (since or line["at"]):
                        yield line
    except FileNotFoundError:
        return
    except OSError as error:
        raise JobctlError(f"Cannot read the journal {path}: {error.strerror}.") from None


def _checked(line: Any, path: Path) -> dict[str, Any]:
    if not isinstance(line, dict) or line.get("format") != FORMAT:
        raise JobctlError(
            f"{path} is not a journal of format {FORMAT}. Upgrade jobctl, or check --journal."
        )
    if not (has_shape(line, _EVERY_LINE) and has_shape(line, _EVENTS[line["event"]])):
        raise ValueError("a damaged line")
    return {**line, "at": datetime.fromisoformat(line["at"])}


def _identity(store: Mapping[str, str]) -> tuple[str, ...]:
    return store["system"], store["namespace"], place_of(store["url"])


def _job_line(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        "wire_name": job.wire_name,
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
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's uid often has no name
        user = f"uid-{os.getuid()}"
    return f"{user}@{socket.gethostname()}"
