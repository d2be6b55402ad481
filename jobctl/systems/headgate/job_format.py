"""Interprets the fields of a Headgate job, which Postgres and Redis store under the same names."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.store import Traits
from jobctl.formats.payload import load_json
from jobctl.formats.unicode import valid_unicode
from jobctl.model import PARKED, Body, Job, Repair, Schedule, State, Unreadable, Verdict

CRASHED = "quarantined"  # Headgate's word for a job that kills workers
NATIVE_STATES = {
    "pending": State.BLOCKED,
    "scheduled": State.SCHEDULED,
    "retryable": State.RETRYING,
    "available": State.READY,
    "running": State.RUNNING,
    "undecodable": State.QUARANTINED,
    "archived": State.DEAD,
    CRASHED: State.DEAD,
    "completed": State.FINISHED,
    "cancelled": State.FINISHED,
}
# These are ready once due, though the word changes only when a worker promotes them.
DEFERRED = ("scheduled", "retryable")
NATIVE_PARKED = [native for native, state in NATIVE_STATES.items() if state in PARKED]
NATIVE_FINISHED = [native for native, state in NATIVE_STATES.items() if state is State.FINISHED]

INTERNAL = "headgate:workflow"  # the start of its own kinds
ENCRYPTED = b"HGEC\x01"
_NONCE_AND_TAG = 12 + 16
_SAME_MOMENT_MS = 1000
LATEST_MS = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp() * 1000)

STANDING_GAPS = [
    Gap(
        Unseen.UNROUTED_JOBS,
        "Headgate puts off a job of an unknown kind for ever, and records nothing.",
        "Give --registry, so that such jobs are found.",
    ),
]
# Headgate counts each queue's successes by the minute, and on Redis keeps those counts this long.
MINUTE_MS = 60_000
COUNTED_MS = 25 * 60 * MINUTE_MS

_SHOWN = (
    *("fingerprint", "attempt", "crash_attempt", "max_attempts", "priority", "rate_class"),
    *("sticky_worker", "claimed_by", "periodic_schedule_id"),
)
# Applications make these from payload values, such as a customer's id.
_PRIVATE = ("partition_key", "headers", "checkpoint", "tags")


def traits(namespace: str, refuses_writes: str | None) -> Traits:
    return Traits(
        "headgate",
        namespace,
        runs_after_requeue="the attempts that it had left, and at least one run",
        reclaims=True,
        can_pause=True,
        how_to_unschedule="remove it through Headgate, in the application that defines it",
        repairs=frozenset({Repair.PAYLOAD, Repair.DUE, Repair.CANCEL}),
        internal_names=(INTERNAL,),
        refuses_writes=refuses_writes,
    )


def untraced_success_gaps(minute_ms: int | None) -> list[Gap]:
    """Return a gap if jobs have succeeded and left no trace.

    `minute_ms` is the latest minute in which more jobs succeeded than the store still has.
    """
    what = "Jobs have lately succeeded and left no trace, so they may have had this name."
    step = "Give jobs a retention_ms longer than the quiet period, or add --ignore unseen."
    if not minute_ms:
        return []
    until = from_ms(minute_ms + MINUTE_MS)
    return [Gap(Unseen.RECENT_ENQUEUES, what, step, until=until, is_enqueue=True)]


def state_of(native: str, is_due: bool) -> State:
    """Return the State for Headgate's own. An unknown one holds up a drain, and is never moved."""
    if is_due and native in DEFERRED:
        return State.READY
    return NATIVE_STATES.get(native, State.BLOCKED)


def may_be(native: str, states: frozenset[State]) -> bool:
    """Return whether a job with this native state could be in one of `states`."""
    return state_of(native, True) in states or state_of(native, False) in states


def from_ms(ms: int | None) -> datetime | None:
    return None if ms is None else datetime.fromtimestamp(min(max(ms, 0), LATEST_MS) / 1000, UTC)


def to_ms(at: datetime) -> int:
    return int(at.timestamp() * 1000)


def body_of(payload: bytes) -> Body:
    """Return a payload as a job's body, which is Unreadable if it is encrypted."""
    if not payload.startswith(ENCRYPTED):
        return payload
    end = 7 + int.from_bytes(payload[5:7])
    if end == 7 or end + _NONCE_AND_TAG > len(payload):
        return Unreadable(Verdict.UNDECODABLE, "encrypted payload is cut short", payload)
    key_id = payload[7:end].decode(errors="backslashreplace")
    return Unreadable(Verdict.UNCHECKED, f"payload is encrypted with the key '{key_id}'", payload)


def schedule(
    schedule_id: str, kind: str, queue: str, spec: str, next_ms: int, paused: bool, payload: bytes
) -> Schedule:
    """Return the Schedule of a stored one. Each of its jobs is stored as version 1."""
    if paused:
        return Schedule(schedule_id, kind, 1, queue, f"{spec} (paused)", None, body_of(payload))
    return Schedule(schedule_id, kind, 1, queue, spec, from_ms(next_ms), body_of(payload))


def add_parked_details(
    job: Job, outcome: object, at_ms: object, parked_ms: int, retention_ms: int, fingerprint: str
) -> None:
    """Set a parked job's reason, bundle and expiry.

    `job.error`, `outcome` and `at_ms` are those of the last entry in the job's history.
    """
    # A sweep or a full queue parks a job without an entry, so the last may be of an earlier run.
    if (integer(at_ms) or 0) < parked_ms - _SAME_MOMENT_MS:
        job.error = outcome = None
    if job.native_state == CRASHED:
        job.reason, job.bundle = "crashed", fingerprint or None
        return
    if parked_ms and retention_ms > 0:
        job.expires_at = from_ms(parked_ms + retention_ms)
    if job.state is State.QUARANTINED:
        job.reason = "undecodable"
    elif outcome == "retry":
        job.reason = "exhausted"
    else:
        job.reason = "expired" if job.error == "deadline exceeded" else "archived"


def history(errors: bytes | str | None) -> list[dict[str, Any]]:
    """Parse a job's `errors` field into its entries, leaving out what is damaged."""
    entries = load_json(errors) if errors else None
    return [each for each in entries if isinstance(each, dict)] if isinstance(entries, list) else []


def error_of(entry: Mapping[str, Any]) -> str | None:
    error = entry.get("error")
    return valid_unicode(error) if error else None


def details(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `show` prints of a job, from its fields as text or numbers."""

    def present(names: tuple[str, ...]) -> dict[str, Any]:
        return {n: fields[n] for n in names if fields.get(n) not in (None, "", "{}", "[]", [])}

    ended = from_ms(integer(fields.get("finalized_at_ms")))
    return {
        **present(_SHOWN),
        **({"finished_at": ended} if fields.get("state") in NATIVE_FINISHED else {}),
        "deadline": from_ms(integer(fields.get("deadline_ms")) or None),
        "history": [
            {
                "at": from_ms(integer(entry.get("at_ms"))),
                "event": entry.get("outcome"),
                "error": error_of(entry),
            }
            for entry in history(fields.get("errors"))
        ],
        "private": present(_PRIVATE),
    }


def integer(stored: Any) -> int | None:
    """Return a stored value as an int, or None if it is not one."""
    try:
        return int(stored)
    except (TypeError, ValueError, OverflowError):
        return None
