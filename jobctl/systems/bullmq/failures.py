"""Works out why a BullMQ job failed, from its `failedReason`."""

from typing import Any

from jobctl.model import Verdict
from jobctl.systems.bullmq.job_format import read_number

UNROUTED = b"no-handler: "  # and the job's name
_CRASHED = b"job stalled more than allowable limit"
_REFUSALS = {each.encode(): each for each in (Verdict.UNDECODABLE, Verdict.FUTURE_VERSION)}


def quarantine_reason(error: bytes, name: bytes) -> str | None:
    """Return the verdict that a processor's error states, if it states one.

    BullMQ routes by queue alone, so only the processor can refuse a name or a payload.
    """
    if error == UNROUTED + name:
        return Verdict.NO_HANDLER
    return _REFUSALS.get(error[:20].partition(b":")[0])


def dead_reason(error: bytes | None, attempts: int, options: dict[str, Any]) -> str:
    """Return whether a dead job crashed its workers, was given up early or used every attempt."""
    if error == _CRASHED:
        return "crashed"
    return "unrecoverable" if attempts < read_number(options.get("attempts")) else "exhausted"
