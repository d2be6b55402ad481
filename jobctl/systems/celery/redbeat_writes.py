"""Dumps, removes and restores RedBeat's schedules, as `RedBeatSchedulerEntry` does.

A record is {"index": its sorted set, "key": its hash's key, "score": its next run, "hash": a dump}.
"""

from collections.abc import Sequence
from typing import cast

from jobctl.backends.redis import RedisServer, Write, expect, text
from jobctl.backends.redis.key_dumps import dump_keys, from_plain, key_commands, to_plain
from jobctl.model import Action, Job, Record, Skip, SkipReason
from jobctl.systems.celery.redbeat import INDEX, Entry


def dump(server: RedisServer, schedules: Sequence[Job]) -> dict[str, Record]:
    """Return the record of each schedule that is still stored, by its id."""
    entries = {each.id: cast(Entry, each.native) for each in schedules}
    found = dump_keys(server, [entry.key for entry in entries.values()])
    return {
        job_id: {
            "index": to_plain(entry.index_key),
            "key": to_plain(entry.key),
            "score": text(entry.score),
            "hash": found[entry.key],
        }
        for job_id, entry in entries.items()
        if entry.key in found
    }


def plan(schedule: Job, action: Action) -> Write | Skip:
    """Return the write that discards or restores a schedule."""
    if action is Action.RESTORE:
        return _restore(schedule.record or {})
    return _remove(cast(Entry, schedule.native))


def _remove(entry: Entry) -> Write:
    # A schedule that has fired since it was read would fire again once restored.
    checks = [
        expect(entry.definition, "HGET", entry.key, "definition"),
        expect(entry.score, "ZSCORE", entry.index_key, entry.key),
    ]
    return Write(checks, [("ZREM", entry.index_key, entry.key), ("DEL", entry.key)])


def _restore(record: Record) -> Write | Skip:
    index, key = from_plain(record["index"]), from_plain(record["key"])
    if not (index.endswith(INDEX) and key.startswith(index.removesuffix(INDEX))):
        return Skip(SkipReason.CORRUPT)
    absent = expect(0, "HEXISTS", key, "definition", otherwise=SkipReason.PRESENT)
    add = ("ZADD", index, float(record["score"]), key)
    return Write([absent], [*key_commands(key, record["hash"]), add])
