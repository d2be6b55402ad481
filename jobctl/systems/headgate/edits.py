"""What Headgate's edit_payload, reschedule_job and delete_job allow, on either store."""

import hashlib
from collections.abc import Callable, Sequence
from datetime import datetime

from jobctl.errors import NotEditable
from jobctl.formats import lossless_json
from jobctl.model import PARKED, Call, Edit, Job, Record, Skip, SkipReason, State
from jobctl.systems.headgate.job_format import DEFERRED, ENCRYPTED, INTERNAL, integer, to_ms

_IS_AVAILABLE = "Headgate does not reschedule a job that is already available"
_OF_A_WORKFLOW = "a workflow may be waiting for it"
_CANCEL_THERE = "Cancel it in Headgate's console, which lets its workflow see that."


def read_call(payload: bytes) -> Call:
    """Decode a payload for an edit, or raise NotEditable."""
    if payload.startswith(ENCRYPTED):
        raise NotEditable("its payload is encrypted")
    return lossless_json.read_call(payload)


def require_editable(job: Job, edit: Edit, deadline_ms: object) -> None:
    """Raise NotEditable if Headgate would not allow this edit of the job."""
    if _is_internal(job):
        raise NotEditable("it is one of Headgate's own jobs")
    if edit.due and not edit.is_due_now and job.native_state not in DEFERRED:
        raise NotEditable(_IS_AVAILABLE)
    if edit.due and 0 < (integer(deadline_ms) or 0) <= to_ms(edit.due):
        raise NotEditable("it would be due after its deadline, and so never run")


def next_fingerprint(stored: str, kind: str, old: bytes, new: bytes) -> str:
    """Return a job's fingerprint after its payload has changed from `old` to `new`.

    One that the producer chose itself says nothing of the payload, and stays.
    """
    return _fingerprint(kind, new) if stored == _fingerprint(kind, old) else stored


def _fingerprint(kind: str, payload: bytes) -> str:
    """Return the fingerprint that Headgate derives from a kind and a payload."""
    parts = (len(part).to_bytes(4, "little") + part for part in (kind.encode(), payload))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def discard_skips(jobs: Sequence[Job]) -> dict[str, Skip]:
    """Return a skip for each waiting job that may be part of a workflow."""
    waiting = (job for job in jobs if job.state not in PARKED)
    ids = [job.id for job in waiting if job.state is State.BLOCKED or _is_internal(job)]
    return dict.fromkeys(ids, Skip(SkipReason.PROTECTED, _OF_A_WORKFLOW, _CANCEL_THERE))


def edit_skips(
    jobs: Sequence[Job], now: datetime, due_ms: Callable[[Record], object]
) -> dict[str, Skip]:
    """Return a skip for each available job whose record would make it due later.

    That is the undoing of --set-due now, once a worker has promoted the job.
    """
    promoted = (job for job in jobs if job.native_state == "available")
    ids = [job.id for job in promoted if (integer(due_ms(job.record or {})) or 0) > to_ms(now)]
    return dict.fromkeys(ids, Skip(SkipReason.UNSUPPORTED, _IS_AVAILABLE))


def _is_internal(job: Job) -> bool:
    return (job.wire_name or "").startswith(INTERNAL)
