"""Receipts on Redis: a hash for each archive, with a character for each job. See docs/formats.md.

They are written with HSET, which every system's ACL for changes allows.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from jobctl.backends.receipts import BeforeCommit, Mark, ReceiptEntry, Receipts
from jobctl.backends.redis.connection import Command, Denied
from jobctl.backends.redis.server import RedisServer, pairs, text
from jobctl.backends.redis.writes import expect, extra_checks
from jobctl.common.batches import BATCH
from jobctl.errors import JobctlError, StoreDown, StoreError
from jobctl.model import Job, ReceiptSlot, SkipReason

FORMAT = b"1"
KEY = b"jobctl:receipt:"
LIFETIME = timedelta(days=30)
_JOBS_PER_FIELD = 64
_MARKS = {mark.encode(): mark for mark in Mark}

# ARGV: the receipt, the hash of deadlines, the lifetime and the deadline in seconds, and then the
# fields of a new receipt. Returns the receipt's format and id.
_OPEN = """
local receipt, deadlines, lifetime, deadline = unpack(ARGV, 1, 4)
if redis.call('HEXISTS', receipt, 'format') == 0 then
  redis.call('HSET', receipt, unpack(ARGV, 5))
end
if redis.pcall('EXPIRE', receipt, lifetime) == 1 then
  redis.pcall('HDEL', deadlines, receipt)
else
  redis.pcall('HSET', deadlines, receipt, deadline)
end
return redis.call('HMGET', receipt, 'format', 'id')
"""


class RedisReceipts(Receipts):
    def __init__(self, server: RedisServer, prefix: bytes, queue_key: bytes) -> None:
        """Receipts go under the queue's `prefix`, and so in the Cluster slot of `queue_key`."""
        self._server, self._prefix, self._queue_key = server, prefix + KEY, queue_key
        # When each receipt is to go, for those of a user who is denied EXPIRE.
        self._deadlines = self._prefix + b"deadlines"
        self._opened: set[str] = set()

    def open(self, name: str, mark: Mark) -> str | None:
        key, now = self._prefix + name.encode(), int(self._server.now().timestamp())
        seconds = int(LIFETIME.total_seconds())
        made_by = "discard" if mark is Mark.DISCARDED else "restore"
        fields = ("format", FORMAT, "id", os.urandom(8).hex(), "made_by", made_by)
        with suppress(Denied):
            self._remove_overdue(now)
        try:
            stored_format, receipt_id = self._server.script(
                _OPEN, self._queue_key, (key, self._deadlines, seconds, now + seconds, *fields)
            )
        except StoreDown:
            raise
        except StoreError:  # Redis is full, or denies the key
            return None
        _require_known(stored_format)
        self._opened.add(name)
        return text(receipt_id or b"")

    def _remove_overdue(self, now: int) -> None:
        """Delete the receipts that are past their deadline, and that Redis will not expire."""
        for key, deadline in pairs(self._server.call("HGETALL", self._deadlines)).items():
            if not key.startswith(self._prefix) or not deadline.isdigit() or int(deadline) > now:
                continue
            # `format` goes first, since a receipt that lacks some of its marks would mislead.
            self._server.call("HDEL", key, "format")
            while fields := self._server.call("HRANDFIELD", key, BATCH):
                self._server.call("HDEL", key, *fields)
            self._server.call("HDEL", self._deadlines, key)

    @contextmanager
    def recording(
        self, jobs: Sequence[Job], mark: Mark, before_commit: BeforeCommit
    ) -> Iterator[None]:
        checks: dict[str, list[Command]] = {job.id: [] for job in jobs}
        for job in jobs:
            if mark is Mark.DISCARDED:
                checks[job.id].append(expect(1, "allow_when_full", self._prefix + b"unused"))
            if job.receipt and job.receipt.name in self._opened:
                key = self._prefix + job.receipt.name.encode()
                field, offset = _position(job.id, job.receipt)
                checks[job.id].append(
                    expect(1, "receipt", key, field, offset, mark, otherwise=SkipReason.RESTORED)
                )
        with extra_checks(checks):
            yield

    def read(self, jobs: Sequence[Job]) -> Mapping[str, ReceiptEntry]:
        positions: dict[str, dict[str, tuple[str, int]]] = defaultdict(dict)
        for job in jobs:
            if job.receipt:
                positions[job.receipt.name][job.id] = _position(job.id, job.receipt)
        entries: dict[str, ReceiptEntry] = {}
        for name, of_receipt in positions.items():
            with suppress(Denied):
                entries |= self._read_receipt(self._prefix + name.encode(), of_receipt)
        return entries

    def _read_receipt(
        self, key: bytes, positions: Mapping[str, tuple[str, int]]
    ) -> dict[str, ReceiptEntry]:
        fields = list({field for field, _ in positions.values()})
        reply = self._server.call("HMGET", key, "format", "id", "made_by", *fields)
        if not reply or reply[0] is None:
            return {}
        stored_format, receipt_id, made_by, *values = reply
        _require_known(stored_format)
        marks = {field: value or b"" for field, value in zip(fields, values, strict=True)}
        return {
            job_id: ReceiptEntry(
                text(receipt_id or b""),
                is_complete=made_by == b"discard",
                mark=_MARKS.get(marks[field][offset : offset + 1]),
            )
            for job_id, (field, offset) in positions.items()
        }


def _position(job_id: str, slot: ReceiptSlot) -> tuple[str, int]:
    """Return the field that holds a job's mark, and the mark's offset in it."""
    if slot.number is None:
        return f"job:{job_id}", 0
    block, offset = divmod(slot.number, _JOBS_PER_FIELD)
    return str(block), offset


def _require_known(stored_format: bytes) -> None:
    if stored_format != FORMAT:
        raise JobctlError("A newer jobctl wrote this archive's receipt. Upgrade jobctl.")
