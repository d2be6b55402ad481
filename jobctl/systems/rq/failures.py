"""Why RQ parked a job, and whether its handler was entered, from its stored traceback."""

import base64
import binascii
from functools import lru_cache

from jobctl.backends.redis import pairs, text
from jobctl.formats.payload import inflate
from jobctl.formats.tracebacks import Frame, ParsedException, error_origin, read_traceback
from jobctl.model import UNRECORDED, ErrorOrigin, Failure, State, Verdict

RESULT_TYPES = {
    b"1": "succeeded",
    b"2": "failed",
    b"3": "stopped",
    b"4": "asked for a retry",
    b"5": "asked for a retry, and had none left",
}
_WITHOUT_TRACEBACK = {
    "Work-horse terminated unexpectedly": "crashed",
    "Moved to FailedJobRegistry, due to AbandonedJobError": "crashed",
    "Job stopped by user": "stopped",
    "Job was stuck in intermediate queue": "stuck",
    "Expired in DeferredJobRegistry": "expired",
}
NO_TRACEBACK = frozenset(_WITHOUT_TRACEBACK.values())
REPORTED_ENDS = ("Work-horse terminated", "Job stopped by user")  # by the job's own worker
_SUCCESS_FRAMES = ("success_callback", "execute_success_callback")
_UNREADABLE = "rq.exceptions.DeserializationError"
# Stored tracebacks hold this path and the names of two methods there. Other releases of jobctl
# write and read them too, so none of the three may change.
_GUARD_FILE = "jobctl/systems/rq/guard/delivery.py"
_NEWER = "jobctl.registry.failures.FutureVersion"
_CACHED_BYTES = 8192


def stored_traceback(exc_string: bytes | None) -> str:
    """Decode the traceback in an entry of a job's results. Return "" if it is damaged."""
    try:
        return unzipped(base64.b64decode(exc_string or b""))
    except binascii.Error:
        return ""


def unzipped(data: bytes | None) -> str:
    """Decompress stored text. Return "" if it is damaged."""
    content = inflate(data or b"")
    return text(content) if isinstance(content, bytes) else ""


def of_last_run(result: list[bytes] | None, exc_info: bytes | None, *, cut_short: bool) -> Failure:
    """Return why a job's last run failed, from its newest result and from its hash.

    Either may be of an earlier run: RQ before 2.2 notes an abandoned job in the hash alone. A run
    that was `cut_short` raised nothing, so no traceback can be its own.
    """
    newest = _from_result(result) if result else UNRECORDED
    if result and not cut_short:
        return newest
    noted = from_traceback(unzipped(exc_info))
    if not cut_short or noted.reason in NO_TRACEBACK:
        return noted
    return newest if newest.reason in NO_TRACEBACK else UNRECORDED


def origin_of_last_run(result: list[bytes] | None, exc_info: bytes | None) -> ErrorOrigin | None:
    """Return where a job's last run raised, from its newest result or else from its hash."""
    if not result:
        return error_origin(unzipped(exc_info))
    exc_string = pairs(result).get(b"exc_string")
    is_small = len(exc_string or b"") < _CACHED_BYTES
    return error_origin((_cached_traceback if is_small else stored_traceback)(exc_string))


_cached_traceback = lru_cache(256)(stored_traceback)


def _from_result(fields: list[bytes]) -> Failure:
    """Return the failure that one entry of a job's results records."""
    entry = pairs(fields)
    kind, exc_string = entry.get(b"type"), entry.get(b"exc_string")
    if kind == b"5":
        return Failure(State.DEAD, "exhausted", f"The handler {RESULT_TYPES[kind]}.")
    if exc_string and len(exc_string) < _CACHED_BYTES:
        return _cached(exc_string)
    return from_traceback(stored_traceback(exc_string))


@lru_cache(256)  # jobs that one deploy stranded mostly share their traceback
def _cached(exc_string: bytes) -> Failure:
    return from_traceback(stored_traceback(exc_string))


def from_traceback(stored: str) -> Failure:
    """Classify a traceback: quarantined if the handler was never entered, or else dead."""
    if not stored.strip():
        return UNRECORDED
    chain = read_traceback(stored)
    message = chain[-1].message
    for start, reason in _WITHOUT_TRACEBACK.items():
        if stored.startswith(start):
            return Failure(State.DEAD, reason, message)
    if any(_is_rq(frame, *_SUCCESS_FRAMES) for raised in chain for frame in raised.frames):
        return Failure(State.DEAD, "success-callback", f"The handler succeeded, then: {message}")
    # A failure callback that raises adds its own error to the chain, after the job's.
    runs = [at for at, raised in enumerate(chain) if _below_execute(raised) is not None]
    runs = runs or [len(chain) - 1]
    verdicts = [_kept_from_handler(chain[at]) for at in runs]
    if not all(verdicts):
        return Failure(State.DEAD, "exhausted", chain[runs[-1]].message)
    at = runs[0]
    message = chain[at].message
    if at and message == _UNREADABLE:
        message += f": {chain[at - 1].message}"
    return Failure(State.QUARANTINED, str(verdicts[0]), message)


def _is_rq(frame: Frame, *functions: str) -> bool:
    """Return whether the frame is in RQ's own code, in one of these functions."""
    return frame.function in functions and "/rq/" in f"/{frame.path}"


def _below_execute(raised: ParsedException) -> tuple[Frame, ...] | None:
    """Return the frames below the worker's own call of the job, or None if it made none.

    That is the first such call, since a handler may run other jobs in turn.
    """
    for at, frame in enumerate(raised.frames):
        if _is_rq(frame, "_execute"):
            return raised.frames[at + 1 :]
    return None


def _kept_from_handler(raised: ParsedException) -> Verdict | None:
    """Return why the job never reached its handler, or None if it may have."""
    # A guard that has no room for a job that it refuses leaves it to fail.
    in_guard = {frame.function for frame in raised.frames if frame.path.endswith(_GUARD_FILE)}
    if "_refuse_unroutable" in in_guard:
        return Verdict.NO_HANDLER
    if "_refuse" in in_guard:
        return Verdict.FUTURE_VERSION if raised.message.startswith(_NEWER) else Verdict.UNDECODABLE
    below = _below_execute(raised)
    is_unreadable = raised.message.startswith(_UNREADABLE)
    if below is None:
        in_rq = raised.frames and all(_is_rq(frame, frame.function) for frame in raised.frames)
        return Verdict.UNDECODABLE if in_rq and is_unreadable else None
    if not below:
        return Verdict.UNDECODABLE if raised.is_binding_error else None
    # `Job.func` unpacks the data and imports the handler, and calls nothing.
    if _is_rq(below[0], "func"):
        return Verdict.UNDECODABLE if is_unreadable else Verdict.NO_HANDLER
    return None
