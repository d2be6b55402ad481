"""The recurring jobs of `rq cron` and of the rq-scheduler package."""

from collections.abc import Iterator
from typing import Any

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.redis import RedisServer, paging, text
from jobctl.formats.payload import VERSION_HEADER, load_json, version_of
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Body, Call, Schedule, Unreadable, Verdict
from jobctl.systems.rq.job_format import deserialize, read_call
from jobctl.systems.rq.keys import Keys, from_seconds, read_time

_CRON_SILENCE = 600  # seconds. A scheduler wakes at least once a minute
_NOT_PUBLISHED = Unreadable(Verdict.UNCHECKED, "rq cron publishes only arguments that are JSON")
_UNPUBLISHED = Gap(
    Unseen.STORED_SCHEDULES,
    "An `rq cron` is running that does not publish its definitions in a form that jobctl reads.",
    "Look in its configuration, then add --ignore schedules.",
)
_UNREADABLE = Gap(
    Unseen.STORED_SCHEDULES,
    "The rq-scheduler package holds a job that may recur, and that jobctl cannot read.",
    "Look at it with Scheduler.get_jobs, then add --ignore schedules.",
)


def read_schedules(server: RedisServer, keys: Keys) -> list[Schedule]:
    return [*_of_rq_cron(server, keys), *filter(None, _of_rq_scheduler(server, keys))]


def schedule_gaps(server: RedisServer, keys: Keys) -> list[Gap]:
    """Return a gap for each scheduler that has definitions which cannot be read."""
    lists = [keys.of(b"cron_schedulers"), keys.of(b"scheduler", b"scheduled_jobs")]
    has_cron, has_package = server.each("ZCARD", lists)
    gaps = []
    if has_cron and _has_unpublished_cron(server, keys):
        gaps.append(_UNPUBLISHED)
    if has_package and None in _of_rq_scheduler(server, keys):
        gaps.append(_UNREADABLE)
    return gaps


def _has_unpublished_cron(server: RedisServer, keys: Keys) -> bool:
    """Return whether an `rq cron` runs that does not list its definitions, as in RQ 2.6."""
    beats = _scores(server, keys.of(b"cron_schedulers"))
    since = server.now().timestamp() - _CRON_SILENCE if beats else 0
    running = [keys.of(b"cron_scheduler", name) for name, at in beats.items() if float(at) > since]
    published = server.each("HGET", running, "cron_jobs")
    return not all(stored and isinstance(load_json(stored), list) for stored in published)


def _scores(server: RedisServer, key: bytes) -> dict[bytes, bytes]:
    """Return a whole sorted set, as each member's score."""
    rounds = paging.sorted_sets(server, [key])
    return {member: score for pages in rounds for member, score in pages[key].items()}


def _of_rq_scheduler(server: RedisServer, keys: Keys) -> Iterator[Schedule | None]:
    """Yield the recurring jobs of rq-scheduler, and None for each that cannot be read.

    It enqueues one job again and again, which between its runs looks finished.
    """
    for pages in paging.sorted_sets(server, [keys.of(b"scheduler", b"scheduled_jobs")]):
        due = {keys.job + each: at for page in pages.values() for each, at in page.items()}
        for job_keys, rows in server.stream("HMGET", due, "data", "meta", "origin"):
            for key, row in zip(job_keys, rows, strict=True):
                data, meta, origin = row or (None, None, None)
                options = deserialize(meta)[0] if meta else None
                if isinstance(options, Unreadable):
                    yield None
                elif isinstance(options, dict) and (spec := _spec(options, "cron_string")):
                    name, version, body, *_ = read_call(data, meta)
                    job_id, queue = text(key.removeprefix(keys.job)), text(origin or b"default")
                    next_at = from_seconds(due[key])
                    yield (
                        Schedule(job_id, name, version, queue, spec, next_at, body)
                        if name
                        else None
                    )


def _spec(options: dict[str, Any], cron_field: str) -> str | None:
    """Return a schedule's cron string or interval as text, or None if it does not recur."""
    cron, interval = options.get(cron_field), options.get("interval")
    return valid_unicode(cron or f"every {interval}s") if cron or interval else None


def _of_rq_cron(server: RedisServer, keys: Keys) -> list[Schedule]:
    """Return the schedules of `rq cron`, from the copy that a running scheduler publishes."""
    published: list[Schedule] = []
    schedulers = _scores(server, keys.of(b"cron_schedulers"))
    hashes = [keys.of(b"cron_scheduler", name) for name in schedulers]
    started = 0.0
    for stored, created_at in filter(None, server.each("HMGET", hashes, "cron_jobs", "created_at")):
        definitions = load_json(stored or b"[]")
        if stored and (moment := read_time(created_at)):
            started = max(started, moment.timestamp())
        if isinstance(definitions, list):
            valid = (d for d in definitions if isinstance(d, dict) and d.get("func_name"))
            published += map(_published, valid)
    # Several schedulers may run the same configuration.
    schedules = list({(s.id, s.queue, s.spec, repr(s.body)): s for s in published}.values())
    known = {each.id for each in schedules}
    # A scheduler that has started since a definition last fired, and lacks it, has dropped it.
    last_fired = _scores(server, keys.of(b"cron_jobs")).items()
    fired = [name for name, at in last_fired if text(name) not in known and float(at) >= started]
    return [*schedules, *_inferred(server, keys, fired)]


def _nested(definition: dict[str, Any], field: str, default: Any) -> Any:
    """Return a field of a definition, decoded if it is itself JSON text."""
    value = definition.get(field)
    return load_json(value) if isinstance(value, str) else value or default


def _published(definition: dict[str, Any]) -> Schedule:
    """Return the Schedule for one definition that a scheduler has published."""
    args, kwargs = _nested(definition, "args", []), _nested(definition, "kwargs", {})
    meta = _nested(definition, "meta", {})
    is_whole = isinstance(args, list) and isinstance(kwargs, dict)
    body: Body = Call(args, kwargs) if is_whole else _NOT_PUBLISHED
    return Schedule(
        id=valid_unicode(definition.get("name") or definition["func_name"]),
        wire_name=valid_unicode(definition["func_name"]),
        version=version_of(body, header=meta.get(VERSION_HEADER)) if type(meta) is dict else None,
        queue=valid_unicode(definition.get("queue_name") or "default"),
        spec=_spec(definition, "cron"),
        next_at=read_time(valid_unicode(definition.get("next_enqueue_time")).encode()),
        body=body,
    )


def _inferred(server: RedisServer, keys: Keys, names: list[bytes]) -> Iterator[Schedule]:
    """Yield a Schedule for each definition that has fired, and that no scheduler lists.

    A name is the function's path unless it was given another. Its last job has the true path.
    """
    lasts = server.each("ZRANGE", [keys.of(b"cron_job", name, b"jobs") for name in names], -1, -1)
    batches = server.stream("HGET", [keys.job + (ids[0] if ids else b"") for ids in lasts], "data")
    for name, data in zip(names, (each for _, some in batches for each in some), strict=True):
        yield Schedule(text(name), read_call(data, None)[0] or text(name), None, inferred=True)
