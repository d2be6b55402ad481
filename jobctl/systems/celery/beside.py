"""What Celery keeps beside its broker, perhaps on another server: results, and RedBeat."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from jobctl.backends.address import parse_address
from jobctl.backends.redis import RedisServer as Server
from jobctl.backends.redis import text
from jobctl.backends.redis.legacy import RedisServer, landmark
from jobctl.errors import JobctlError, UsageError
from jobctl.formats.payload import load_json
from jobctl.formats.text import valid_unicode
from jobctl.model import Schedule
from jobctl.systems.celery.canvas import Step, mapping
from jobctl.systems.celery.messages import read_time

_SCHEDULES = landmark(rb":schedule$")
_TIMEOUT = 5.0
_SEARCH_SECONDS = 2.0
_MOST_NAMES = 1000


@contextmanager
def _server_at(url: str | None, setting: str, broker: RedisServer) -> Iterator[RedisServer]:
    if url is None:
        yield broker
        return
    address = parse_address(url)
    if address.engine != "redis":
        raise UsageError(f"[celery] {setting} must be a Redis URL. Leave it out for another store.")
    with closing(Server(address, min(_TIMEOUT, broker.timeout))) as server:
        yield RedisServer(server)


@dataclass
class Dropped:
    """The tasks that workers threw away as unregistered, as far as results show."""

    by_name: Counter[str] = field(default_factory=Counter)
    last_at: dict[str, datetime] = field(default_factory=dict)
    saw_results: bool = False
    # Why there may be more.
    shortfall: str | None = None


def find_dropped(broker: RedisServer, url: str | None) -> Dropped:
    dropped, deadline = Dropped(), time.monotonic() + _SEARCH_SECONDS
    try:
        with _server_at(url, "result_backend", broker) as server:
            # A result can be huge, and the type of its error is near its start.
            pages = server.scan(b"*celery-task-meta-*")
            for keys, heads in server.stream("GETRANGE", pages, 0, 119):
                dropped.saw_results = True
                hits = [
                    k for k, h in zip(keys, heads, strict=True) if b"NotRegistered" in (h or b"")
                ]
                for stored in server.each("GET", hits):
                    _add_result(dropped, stored or b"")
                if time.monotonic() > deadline:
                    dropped.shortfall = "There are too many results to read them all."
                    break
    except JobctlError as error:
        dropped.shortfall = f"The result backend could not be read: {error}"
    return dropped


def _add_result(dropped: Dropped, stored: bytes) -> None:
    meta = mapping(load_json(stored))
    match meta:
        case {"status": "FAILURE", "result": {"exc_type": "NotRegistered", "exc_message": [name]}}:
            name = valid_unicode(name)
            if name not in dropped.by_name and len(dropped.by_name) >= _MOST_NAMES:
                name = "others"
            dropped.by_name[name] += 1
            if at := read_time(meta.get("date_done")):
                dropped.last_at[name] = max(at, dropped.last_at.get(name, at))


def read_redbeat(broker: RedisServer, url: str | None) -> list[Schedule]:
    """RedBeat's definitions, disabled ones too. Its keys ignore the broker's prefix."""
    schedules = []
    with _server_at(url, "redbeat_redis_url", broker) as server:
        for index in {b"redbeat::schedule", *server.search(_SCHEDULES)}:
            prefix = index.removesuffix(b":schedule")
            for page in server.items("ZSCAN", index):
                keys = [key for key in page if key.startswith(prefix)]
                if page and not keys:
                    break  # another system's sorted set
                for key, stored in zip(keys, server.each("HGET", keys, "definition"), strict=True):
                    definition = load_json(stored or b"")
                    if isinstance(definition, dict) and definition.get("task"):
                        name = text(key.removeprefix(prefix))
                        schedules.append(_schedule(name, Step(definition, "nothing"), page[key]))
    return sorted(schedules, key=lambda each: each.id)


def _schedule(name: str, step: Step, score: bytes) -> Schedule:
    timing = dict(mapping(step.signature.get("schedule")))
    spec = " ".join([str(timing.pop("__type__", "")), *(f"{k}={v}" for k, v in timing.items())])
    queue, due = step.options.get("queue"), float(score)
    return Schedule(
        # An unnamed entry's key is its call, values and all.
        id=valid_unicode(step.name) if name.startswith(f"{step.name}(") else name,
        wire_name=valid_unicode(step.name),
        version=step.version,
        queue=valid_unicode(queue) if queue else None,
        spec=valid_unicode(spec if step.signature.get("enabled", True) else f"{spec} (disabled)"),
        next_at=datetime.fromtimestamp(due, UTC) if 0 < due < 2**35 else None,
        body=step.own_call,
    )
