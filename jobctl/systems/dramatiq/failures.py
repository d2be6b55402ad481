"""Works out why a dead letter failed, where no guard has recorded that."""

import re
from functools import lru_cache

from jobctl.formats.guard_records import storable
from jobctl.formats.tracebacks import read_traceback
from jobctl.model import UNRECORDED, Failure, State, Verdict
from jobctl.systems.dramatiq.job_format import Fields, retries

_CACHED_CHARACTERS = 8192
_OWN_FRAME = re.compile(r"(^|/)dramatiq/(worker|actor|generic|asyncio)\.py$").search


def last_failure(fields: Fields) -> Failure:
    """Return the failure that the message's stored traceback shows, if it has one.

    Dramatiq parks the bytes that were last enqueued, so the traceback is of the last run but one.
    """
    stored = fields["options"].get("traceback")
    if type(stored) is str and retries(fields):
        read = _cached_failure if len(stored) < _CACHED_CHARACTERS else _failure
        return read(stored)
    return UNRECORDED


def _failure(stored: str) -> Failure:
    """Return `quarantined` for arguments that did not fit the actor, and otherwise `dead`."""
    raised = read_traceback(storable(stored))[-1]
    # A handler may call another actor, so every frame must be Dramatiq's own.
    in_dramatiq = all(_OWN_FRAME(frame.path) for frame in raised.frames)
    at_the_call = raised.frames and raised.frames[-1].function == "__call__"
    if raised.is_binding_error and in_dramatiq and at_the_call:
        return Failure(State.QUARANTINED, str(Verdict.UNDECODABLE), raised.message)
    return Failure(State.DEAD, "exhausted", raised.message)


_cached_failure = lru_cache(256)(_failure)
