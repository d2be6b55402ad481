"""Changes to what the guard has parked. Celery has no retry command to model them on.

A requeue pushes the message as `Channel._put` of Kombu 5.7 does, which also wakes a worker.
"""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence

from jobctl.backends.redis import Word
from jobctl.backends.redis.legacy import SCRIPT_BATCH, Rewrite, restore_records
from jobctl.backends.redis.records import from_plain, to_plain
from jobctl.formats.payload import load_json
from jobctl.model import Job, Record, Skip
from jobctl.systems.celery.layout import Layout
from jobctl.systems.celery.messages import is_envelope
from jobctl.systems.celery.parked import ENQUEUED_AT, REQUEUED_AS, read_parked
from jobctl.systems.celery.reading import IN_CHORD, fingerprint

REQUEUE_COMMANDS = ("HDEL", "LPUSH", "HSET", "EXPIRE")
_FOLLOWED_FOR = 86400  # seconds after the latest requeue
_BYTES_PER_CALL = 1 << 20

# KEYS[1]: the parked jobs. ARGV: the followed jobs' key and its life, then for each job its id,
# its record's fingerprint, its list and its message. Both scripts return for each job a Skip, or
# '' if done.
_REQUEUE = """
local followed, results = ARGV[1], {}
permit('HDEL', KEYS[1], 'id')
permit('HSET', followed, 'id', 'ready')
permit('EXPIRE', followed, ARGV[2])
for at = 3, #ARGV, 4 do permit('LPUSH', ARGV[at + 2], 'message') end
for at = 3, #ARGV, 4 do
  local id, list = ARGV[at], ARGV[at + 2]
  local record = redis.call('HGET', KEYS[1], id)
  local result = ''
  if not record or redis.sha1hex(record) ~= ARGV[at + 1] then
    result = 'changed'
  elseif not (holds(list, 'list') and holds(followed, 'hash')) then
    result = 'corrupt'
  else
    redis.call('LPUSH', list, ARGV[at + 3])
    redis.call('HDEL', KEYS[1], id)
    redis.call('HSET', followed, id, 'ready')
  end
  results[#results + 1] = result
end
redis.call('EXPIRE', followed, ARGV[2])
return results
"""

# KEYS[1]: the parked jobs. ARGV: each job's id and fingerprint.
_DISCARD = """
local results = {}
for at = 1, #ARGV, 2 do
  local record = redis.call('HGET', KEYS[1], ARGV[at])
  local same = record and redis.sha1hex(record) == ARGV[at + 1]
  if same then redis.call('HDEL', KEYS[1], ARGV[at]) end
  results[#results + 1] = same and '' or 'changed'
end
return results
"""


def parked_records(layout: Layout, jobs: Sequence[Job]) -> Iterator[tuple[Job, bytes]]:
    """Those jobs that are still parked as they were seen, each with its record."""
    stored = layout.server.pipeline([("HGET", layout.parked, job.id) for job in jobs])
    for job, record in zip(jobs, stored, strict=True):
        if record and fingerprint(record) == job.token.removesuffix(IN_CHORD):
            yield job, record


def requeue(layout: Layout, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
    skips = {job.id: Skip.CHANGED for job in jobs}
    rows: dict[str, list[Word]] = {}
    largest = 1
    for job, record in parked_records(layout, jobs):
        parking, raw = read_parked(record)
        envelope = load_json(raw)
        if job.obstacle or not (parking and is_envelope(envelope)):
            skips[job.id] = job.obstacle or Skip.CORRUPT
            continue
        # A new tag, so that a late acknowledgement of the old delivery cannot remove this one.
        marks = {"delivery_tag": str(uuid.uuid4()), ENQUEUED_AT: time.time(), REQUEUED_AS: job.id}
        envelope["properties"] |= marks
        if reset_attempts:
            # Protocol 1 counts retries in the body, but a worker lets this header overrule it.
            headers = envelope.get("headers")
            envelope["headers"] = {**(headers if type(headers) is dict else {}), "retries": 0}
        target = layout.prefix + parking.native["list"].encode()
        message = json.dumps(envelope, default=str)
        rows[job.id] = [job.id, job.token.removesuffix(IN_CHORD), target, message]
        largest = max(largest, len(record))
        del skips[job.id]
    shared = (layout.followed, _FOLLOWED_FOR)
    per_call = max(1, min(SCRIPT_BATCH, _BYTES_PER_CALL // largest))
    return skips | layout.server.change(_REQUEUE, layout.parked, shared, rows, per_call=per_call)


def discard(layout: Layout, jobs: Sequence[Job]) -> Mapping[str, Skip]:
    rows = {job.id: (job.id, job.token.removesuffix(IN_CHORD)) for job in jobs}
    return layout.server.change(_DISCARD, layout.parked, (), rows)


def dump_parked(layout: Layout, jobs: Sequence[Job]) -> dict[str, Record]:
    return {job.id: {"parked": to_plain(record)} for job, record in parked_records(layout, jobs)}


def restore(layout: Layout, records: Mapping[str, Record]) -> Mapping[str, Skip]:
    def rewrite(job_id: str, record: Record) -> Rewrite:
        write = ("HSET", layout.parked, job_id, from_plain(record["parked"]))
        return Rewrite([("HEXISTS", layout.parked, job_id)], [write])

    return restore_records(layout.server, layout.parked, records, rewrite)
