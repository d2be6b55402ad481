"""Parses one stored Dramatiq message into a job, and finds the jobs that are named inside it."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from jobctl.backends.redis import text
from jobctl.formats.guard_records import storable
from jobctl.formats.payload import VERSION_HEADER, load_json, version_of
from jobctl.formats.pickles import load_pickle
from jobctl.model import PARKED, Call, Job, SkipReason, State, Unreadable, Verdict
from jobctl.systems.dramatiq.broker_config import CALLBACKS

PICKLE = b"\x80"
_NESTED_MARK = "#"
NESTING_OPTIONS = frozenset({"pipe_target", "group_completion_callbacks", *CALLBACKS})

_RUN_ON_FAILURE = ("on_failure", "on_retry_exhausted")
_FOREIGN = "the message is neither JSON nor a pickle"
_GONE = Unreadable(Verdict.UNDECODABLE, "the dead letter has no message")
_NOT_A_MESSAGE = Unreadable(Verdict.UNDECODABLE, "the message lacks Dramatiq's fields")
_REQUIRED = {"queue_name", "actor_name", "args", "kwargs", "options"}
_FIELDS = {*_REQUIRED, "message_id", "message_timestamp"}

Fields = dict[str, Any]


class JobLocation(NamedTuple):
    """Where a message is stored, as kept in `Job.native`."""

    queue: bytes
    part: bytes  # READY, DELAYED or DEAD
    redis_id: bytes
    names_delay_queue: bool = False  # as its own queue, so a worker acknowledges it there
    score: bytes = b""  # of a dead letter. It differs each time that the job is parked
    is_in_group: bool = False

    @property
    def address(self) -> tuple[bytes, bytes, bytes]:
        """The queue, the part and the Redis id, which together identify the message."""
        return self.queue, self.part, self.redis_id


def location_of(job: Job) -> JobLocation:
    """Return the location of a job that was read with its details."""
    return cast(JobLocation, job.native)


def parse_message(raw: bytes | None) -> tuple[Fields | Unreadable, bool]:
    """Return a message's fields or why it has none, and whether any value in it is opaque."""
    if raw is None:
        return _GONE, False
    value, has_opaque = load_pickle(raw) if raw[:1] == PICKLE else (load_json(raw), False)
    if is_message(value):
        return value, has_opaque
    if not isinstance(value, Unreadable):
        return _NOT_A_MESSAGE, False
    if raw[:1] not in b"{[\x80" and value.verdict is Verdict.UNDECODABLE:
        return Unreadable(Verdict.UNCHECKED, _FOREIGN, raw), False
    return value, False


def make_job(
    fields: Fields,
    redis_id: bytes,
    queue: str,
    state: State,
    native_state: str,
    size: int,
    has_opaque: bool,
) -> Job:
    """Return the job for a message that `parse_message` could read."""
    name, job_id = fields["actor_name"], fields.get("message_id")
    if not (job_id and type(job_id) is str):
        job_id = text(redis_id)
    if not (name.isascii() and job_id.isascii()):
        name, job_id = storable(name), storable(job_id)
    call = Call(fields["args"], fields["kwargs"], None, has_opaque)
    version = version_of(call, header=fields["options"].get(VERSION_HEADER))
    return Job(job_id, name, version, queue, state, native_state, call, size)


def make_unreadable_job(
    problem: Unreadable, redis_id: bytes, queue: str, state: State, native_state: str, size: int
) -> Job:
    """Return the job for a message that is missing, or that `parse_message` could not read."""
    obstacle = SkipReason.MISSING if problem is _GONE else None
    job_id = text(redis_id)
    return Job(job_id, None, None, queue, state, native_state, problem, size, obstacle=obstacle)


def is_message(value: Any) -> bool:
    """Return whether a parsed value has the fields and types that a worker requires."""
    return (
        type(value) is dict
        and _FIELDS.issuperset(value)
        and (len(value) == len(_FIELDS) or _REQUIRED.issubset(value))
        and type(value["actor_name"]) is str
        and type(value["args"]) in (list, tuple)
        and type(value["kwargs"]) is type(value["options"]) is dict
    )


def retries(fields: Fields) -> int:
    """Return how often the message has been retried, or 0 if the count is damaged."""
    found = fields["options"].get("retries")
    return found if type(found) is int and 0 < found < 2**31 else 0


def is_in_group(fields: Fields) -> bool:
    """Return whether a group's callbacks wait for the message, or for a later pipeline step."""
    while is_message(fields):
        if fields["options"].get("group_completion_uuid"):
            return True
        fields = fields["options"].get("pipe_target")
    return False


def nested_jobs(host: Job, fields: Fields) -> Iterator[Job]:
    """Yield the pipeline steps and callbacks in a message, at any depth, in a fixed order."""
    for number, job in enumerate(_unnumbered_nested_jobs(host, fields), 1):
        job.id, job.native = f"{host.id}{_NESTED_MARK}{number}", host.native
        job.enqueued_at, job.host_state = host.enqueued_at, host.state
        if host.state in PARKED and job.native_state not in _RUN_ON_FAILURE:
            job.stuck = f"It follows job {host.id}, which is {host.state}."
        yield job


def relatives(job: Job, fields: Fields) -> dict[str, list[dict[str, Any]]]:
    """Return a step's `parents`, or a message's `children`. `fields` are the stored message's."""
    if job.host_state:
        host_id, name = job.id.rpartition(_NESTED_MARK)[0], storable(fields["actor_name"])
        return {"parents": [{"id": host_id, "wire_name": name, "state": job.host_state}]}
    children = [
        {"id": each.id, "wire_name": each.wire_name, "state": each.state}
        for each in nested_jobs(job, fields)
    ]
    return {"children": children} if children else {}


def _unnumbered_nested_jobs(host: Job, fields: Fields) -> Iterator[Job]:
    has_opaque = isinstance(host.body, Call) and host.body.has_opaque
    pending = [fields]
    while pending:
        options = pending.pop(0)["options"]
        for kind, inner in _inner_messages(options):
            if is_message(inner):
                yield _inner_job(kind, inner, has_opaque)
                pending.append(inner)
            elif inner is not None:
                yield Job("", None, None, host.queue, State.BLOCKED, kind, _NOT_A_MESSAGE)
        for kind in CALLBACKS:
            if (callback := options.get(kind)) and type(callback) is str:
                yield Job("", storable(callback), 1, host.queue, State.BLOCKED, kind)


def _inner_messages(options: Fields) -> list[tuple[str, Any]]:
    """Return the next pipeline step and the group's callbacks, each after its kind."""
    found = [("pipe_target", options.get("pipe_target"))]
    if type(group := options.get("group_completion_callbacks")) is list:
        found += [("group_callback", each) for each in group]
    return found


def _inner_job(kind: str, inner: Fields, has_opaque: bool) -> Job:
    """Return the blocked job for a pipeline step or a group's callback."""
    gets_result = kind == "pipe_target" and not inner["options"].get("pipe_ignore")
    call = Call(inner["args"], inner["kwargs"], -1 if gets_result else None, has_opaque)
    version = version_of(call, header=inner["options"].get(VERSION_HEADER))
    name, queue = storable(inner["actor_name"]), storable(str(inner["queue_name"]))
    return Job("", name, version, queue, State.BLOCKED, kind, call)
