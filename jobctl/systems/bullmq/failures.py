"""Works out why a BullMQ job failed, from its `failedReason`."""

from typing import Any

from jobctl.model import Verdict
from jobctl.systems.bullmq.job_format import read_number

UNROUTED = b"no-handler: "  # and the job's name
_UNROUTED_BY_BULL = b"Missing process handler for job type "  # and the job's name
_CRASHED = b"job stalled more than allowable limit"
_REFUSALS = {each.encode(): each for each in (Verdict.UNDECODABLE, Verdict.FUTURE_VERSION)}


def quarantine_reason(error: bytes, name: bytes) -> str | None:
    """Return the verdict that a processor's error states, if it states one.

    BullMQ routes by queue alone, so only the processor can refuse a name or a payload. Bull
    refuses a name by itself.
    """
    if error in (UNROUTED + name, _UNROUTED_BY_BULL + name):
        return Verdict.NO_HANDLER
    return _REFUSALS.get(error[:20].partition(b":")[0])


def unrouted_name(error: bytes) -> bytes | None:
    """Return the name in an error which says that a job has no handler."""
    return error.removeprefix(UNROUTED) if error.startswith(UNROUTED) else None


def dead_reason(error: bytes | None, attempts: int, options: dict[str, Any]) -> str:
    """Return whether a dead job crashed its workers, was given up early or used every attempt."""
    if error == _CRASHED:
        return "crashed"
    return "unrecoverable" if attempts < read_number(options.get("attempts")) else "exhausted"
