"""The recurring jobs of `rq cron` and of the rq-scheduler package."""

from collections.abc import Iterator
from typing import Any

from jobctl.backends.redis import text
from jobctl.backends.redis.legacy import RedisServer
from jobctl.formats.payload import VERSION_HEADER, load_json, version_of
from jobctl.formats.text import valid_unicode
from jobctl.model import Body, Call, Schedule, Unreadable, Verdict
from jobctl.systems.rq.keys import Keys, from_seconds, read_time
from jobctl.systems.rq.payloads import deserialize, read_call

_NOT_PUBLISHED = Unreadable(Verdict.UNCHECKED, "rq cron publishes only arguments that are JSON")


def read_schedules(server: RedisServer, keys: Keys) -> list[Schedule]:
    return [*_of_rq_cron(server, keys), *_of_rq_scheduler(server, keys)]


def _of_rq_scheduler(server: RedisServer, keys: Keys) -> Iterator[Schedule]:
    """It enqueues one job again and again, which between its runs looks finished."""
    for page in server.items("ZSCAN", keys.of(b"scheduler", b"scheduled_jobs")):
        metas = server.each("HGET", [keys.job + job_id for job_id in page], "meta")
        for (job_id, due), meta in zip(page.items(), metas, strict=True):
            options = deserialize(meta)[0] if meta else None
            if isinstance(options, dict) and (spec := _spec(options, "cron_string")):
                data, origin = server.call("HMGET", keys.job + job_id, "data", "origin")
                name, version, body = read_call(data, meta)
                if name:
                    queue, next_at = text(origin or b"default"), from_seconds(due)
                    yield Schedule(text(job_id), name, version, queue, spec, next_at, body)


def _spec(options: dict[str, Any], cron_field: str) -> str | None:
    cron, interval = options.get(cron_field), options.get("interval")
    return valid_unicode(cron or f"every {interval}s") if cron or interval else None


def _of_rq_cron(server: RedisServer, keys: Keys) -> list[Schedule]:
    """Its definitions live in code, and a running scheduler publishes a copy."""
    published: list[Schedule] = []
    for page in server.items("ZSCAN", keys.of(b"cron_schedulers")):
        hashes = [keys.of(b"cron_scheduler", name) for name in page]
        for stored in server.each("HGET", hashes, "cron_jobs"):
            definitions = load_json(stored or b"[]")
            for definition in definitions if isinstance(definitions, list) else ():
                if isinstance(definition, dict) and definition.get("func_name"):
                    published.append(_published(definition))
    # Several schedulers may run the same configuration.
    schedules = list({(s.id, s.queue, s.spec, repr(s.body)): s for s in published}.values())
    known = {each.id for each in schedules}
    for page in server.items("ZSCAN", keys.of(b"cron_jobs")):
        schedules += [_inferred(server, keys, name) for name in page if text(name) not in known]
    return schedules


def _nested(definition: dict[str, Any], field: str, default: Any) -> Any:
    value = definition.get(field)
    return load_json(value) if isinstance(value, str) else value or default


def _published(definition: dict[str, Any]) -> Schedule:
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


def _inferred(server: RedisServer, keys: Keys, name: bytes) -> Schedule:
    """A definition that has fired, and that no running scheduler lists.

    Its name is the function's path unless it was given another, which its last job tells.
    """
    wire_name = None
    for job_id in server.call("ZRANGE", keys.of(b"cron_job", name, b"jobs"), -1, -1) or ():
        wire_name = read_call(server.call("HGET", keys.job + job_id, "data"), None)[0]
    return Schedule(text(name), wire_name or text(name), None, inferred=True)
