"""What each edit writes, after RQ 3.1's own requeue, `Queue.schedule_job` and `Job.delete`."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import count

from jobctl.backends.redis import Command, RedisServer, Write, expect, paging, text
from jobctl.backends.redis.key_dumps import from_plain, key_commands
from jobctl.backends.redis.list_removal import STILL_LISTED, TAKE_OUT
from jobctl.backends.redis.writes import PRELUDE
from jobctl.common.batches import batched
from jobctl.errors import NotEditable
from jobctl.model import Action, Edit, Job, Record, SkipReason
from jobctl.systems.rq.dependencies import Ties
from jobctl.systems.rq.indexes import Indexes
from jobctl.systems.rq.keys import (
    EDIT_FIELD,
    PARKED_STATUSES,
    PARKED_TOKEN,
    WAITING_TOKEN,
    Keys,
    Standing,
    leased_id,
    rate_limit,
    write_time,
)
from jobctl.systems.rq.payloads import stamp_in
from jobctl.systems.rq.records import fields_of, stamped

REQUEUE_COMMANDS = ("HSET", "ZREM", "RPUSH", "PERSIST", "EXPIRE", "SADD", "ZADD", "LPUSH")
_NO_ERROR = zlib.compress(b"")
_NOT_RUN = (b"started_at", b"", b"ended_at", b"", b"exc_info", _NO_ERROR)
_EDITED = ("data", "description", "origin", EDIT_FIELD)
_LONGEST_TTL = 12  # digits; Redis would refuse more halfway through the write
_ADMISSIONS_PER_CALL = 200

# Checks of the guarded write, which ask for their own commands. Each gives 1 if it holds.
STEPS = f"""
local prefix = KEYS[1]:sub(1, -1 - #'queues')
local NOT_RUN = {{'started_at', '', 'ended_at', '', 'exc_info', string.char{(*_NO_ERROR,)}}}

-- RQ's own requeue first removes the index entry, as its claim on the job.
function steps.parked(id, queue, token, score, leaves)
  local failed = prefix .. 'failed:' .. queue
  local seen = redis.pcall('HMGET', prefix .. 'job:' .. id, {str([*map(text, PARKED_TOKEN)])[1:-1]})
  for at = 1, #seen do seen[at] = seen[at] or '' end
  if table.concat(seen, '|') ~= token or (redis.pcall('ZSCORE', failed, id) or '') ~= score then
    return 0
  end
  if leaves == '1' then also('ZREM', failed, id) end
  return 1
end

-- RQ leaves a failure's expiry on a job, which can then vanish while it waits.
function steps.expire(id, ttl)
  local job = prefix .. 'job:' .. id
  local owned = {{job, job .. ':dependents', prefix .. 'job::' .. id .. ':dependencies'}}
  if ttl == '' then owned[4] = prefix .. 'results:' .. id end
  for _, key in ipairs(owned) do
    if ttl ~= '' then also('EXPIRE', key, ttl)
    elseif redis.call('PTTL', key) >= 0 then also('PERSIST', key) end
  end
  return 1
end

function steps.enqueue(id, queue, ttl, now, afresh)
  local job, list = prefix .. 'job:' .. id, prefix .. 'queue:' .. queue
  if not holds(list, 'list') then return 0 end
  also('HSET', job, 'status', 'queued', 'enqueued_at', now, unpack(NOT_RUN, 1, 6 * afresh))
  also('RPUSH', list, id)
  return steps.expire(id, ttl)
end
"""
# ARGV: the key prefix, the time as text and in seconds, and then rate limits. Each time that a
# limit is named, its longest waiter takes a free slot. RQ's own upkeep admits any that are left.
_ADMIT = """
local prefix, stamp, now = ARGV[1], ARGV[2], ARGV[3]
permit('LPUSH', prefix .. 'queue:', '')
permit('RPUSH', prefix .. 'queue:', '')

local function admit(limit)
  local allowed, waiting = limit .. ':allowed', limit .. ':rate_limited'
  local slots = tonumber(redis.call('HGET', limit, 'concurrency')) or 0
  for _ = 1, 5 do  -- past a few waiters that have since been deleted or cancelled
    local id = redis.call('ZRANGE', waiting, 0, 0)[1]
    if not id or redis.call('ZCARD', allowed) >= slots then return end
    local job = prefix .. 'job:' .. id
    local status, queue, at_front =
      unpack(redis.pcall('HMGET', job, 'status', 'origin', 'enqueue_at_front'))
    if status == 'rate_limited' and queue then
      if not holds(prefix .. 'queue:' .. queue, 'list') then return end
      redis.call(at_front == '1' and 'LPUSH' or 'RPUSH', prefix .. 'queue:' .. queue, id)
      redis.call('ZADD', allowed, now, id)
      redis.call('HSET', job, 'status', 'queued', 'enqueued_at', stamp)
      return redis.call('ZREM', waiting, id)
    end
    redis.call('ZREM', waiting, id)
  end
end
for at = 4, #ARGV do admit(prefix .. 'rl:' .. ARGV[at]) end
"""


class Writer:
    """Plans the writes of one batch. A job leaves one place and enters another in the same step."""

    def __init__(
        self, server: RedisServer, keys: Keys, jobs: Sequence[Job], edit: Edit, now: datetime
    ) -> None:
        self._server, self._keys, self._jobs, self._now = server, keys, jobs, now
        self._ties, self._stamp = Ties(server, keys, jobs, edit, now), write_time(now).encode()
        self._turns = count(now.timestamp(), 1e-6)  # jobs wait for a rate limit in this order
        self._limits: list[bytes] = []  # each time that one gains a waiter or a free slot
        self._plan = {
            Action.QUEUE: self._requeue,
            Action.DELETE: self._discard,
            Action.REPLACE: self._replace,
            Action.RESTORE: self._restore,
        }[edit.to]

    def plan(self, job: Job) -> Write | SkipReason:
        refusal = self._ties.refusals.get(job.id)
        return refusal[0] if refusal else self._plan(job, job.id.encode())

    def admit(self) -> None:
        """After the writes: fill the free slots of the rate limits that they touched."""
        for some in batched(self._limits, _ADMISSIONS_PER_CALL):
            self._admit(some)

    def _admit(self, limits: Sequence[bytes]) -> None:
        shared = (self._keys.prefix, self._stamp, int(self._now.timestamp()))
        self._server.script(PRELUDE + _ADMIT, self._keys.queues, (*shared, *limits))

    def _requeue(self, job: Job, job_id: bytes) -> Write | SkipReason:
        at = job.native
        if at.status not in (*PARKED_STATUSES, b"started"):
            return job.obstacle or SkipReason.CHANGED
        steps, commands, *_ = self._enqueue(job_id, at, afresh=True)
        commands = [*self._leave(job_id, at), *commands, *self._released.get(job.id, ())]
        return self._guarded(job, job_id, commands, steps, leaves=True)

    def _discard(self, job: Job, job_id: bytes) -> Write | SkipReason:
        keys, at = self._keys, job.native
        if job.obstacle is SkipReason.MISSING and at.status is None:
            return self._drop_entry(job, job_id)
        if job.native_state == "corrupt":
            return SkipReason.CORRUPT
        commands = self._leave(job_id, at)
        commands.append(("DEL", *keys.owned_by(job_id).values()))
        if at.group:
            commands.append(("SREM", keys.of(b"group", at.group), job_id))
        if at.status not in PARKED_STATUSES:
            commands += self._give_up_slot(job_id, at)
            commands += [("SREM", key, job_id) for key in self._waits_in.get(job_id, ())]
        if at.status == b"scheduled":  # as it is between its repeats
            commands.append(("ZREM", keys.of(b"finished", at.queue), job_id))
        return self._guarded(job, job_id, commands, leaves=True)

    def _drop_entry(self, job: Job, job_id: bytes) -> Write:
        """Of a job that is gone. Its native state names the index."""
        keys, at = self._keys, job.native
        is_gone = expect(0, "EXISTS", keys.job + job_id)
        if job.native_state == "queued":
            return Write([is_gone, TAKE_OUT], [], (keys.queue + at.queue, job_id))
        index = keys.of(job.native_state.encode(), at.queue)
        checks = [is_gone, expect(at.score, "ZSCORE", index, job_id)]
        return Write(checks, [("ZREM", index, job_id)])

    def _replace(self, job: Job, job_id: bytes) -> Write | SkipReason:
        keys, at, record = self._keys, job.native, job.record or {}
        key = keys.job + job_id
        fields = dict(zip(_EDITED, fields_of(record, *_EDITED), strict=True))
        # The application may have written to `meta` since, and only the stamp is the edit's.
        meta, stamp = self._metas[job.id], stamp_in(*fields_of(record, "meta"))
        checks: list[Command] = []
        if stamp != stamp_in(meta):
            try:
                fields["meta"] = stamped(meta, stamp, fields["data"]) or None
            except NotEditable:
                return SkipReason.UNSUPPORTED
            checks.append(expect(meta or b"", "HGET", key, "meta"))
        written = [(name, value) for name, value in fields.items() if value is not None]
        commands: list[Command] = [("HSET", key, *(word for pair in written for word in pair))]
        if absent := [name for name, value in fields.items() if value is None]:
            commands.append(("HDEL", key, *absent))
        for dependents in self._waits_in.get(job_id, ()):
            # A parent that is ending stores its own copy of the job, unless this set has changed.
            commands += [("SADD", dependents, b""), ("SREM", dependents, b"")]
        to = self._destination(at._replace(queue=fields["origin"] or at.queue), record)
        if to != at:
            steps, moves, *_ = self._move(job_id, at, to)
            checks += steps
            commands += moves
        return self._guarded(job, job_id, commands, checks, leaves=to != at)

    def _destination(self, at: Standing, record: Record) -> Standing:
        """Only a due time moves a job between states. One that has come due stays ready."""
        if at.status not in (b"queued", b"scheduled"):
            return at
        status, score = record["waiting"]["status"], record["waiting"]["score"]
        if status == "queued":
            return at._replace(status=b"queued", score=None)
        if status == "scheduled" and (at.score or _number(score) > self._now.timestamp()):
            return at._replace(status=b"scheduled", score=score.encode())
        return at

    def _move(self, job_id: bytes, at: Standing, to: Standing) -> Write:
        keys, commands = self._keys, self._leave(job_id, at)
        commands.append(("SADD", keys.queues, keys.queue + to.queue))
        if to.status == at.status:
            return Write([], commands + self._enter(job_id, to))
        if to.status == b"queued":
            steps, more, *_ = self._enqueue(job_id, to, afresh=False)
            return Write(steps, [*commands, *more])
        commands.append(("HSET", keys.job + job_id, "status", "scheduled"))
        commands += self._give_up_slot(job_id, at) + self._enter(job_id, to)
        # A job's ttl is for its wait in the queue, and starts again there.
        return Write([expect(1, "expire", job_id, b"")], commands)

    def _restore(self, job: Job, job_id: bytes) -> Write | SkipReason:
        keys, record = self._keys, job.record or {}
        owned, at = keys.owned_by(job_id), _recorded(record)
        checks = [expect(0, "EXISTS", owned["job"], otherwise=SkipReason.PRESENT)]
        commands: list[Command] = []
        for role, stored in record["keys"].items():
            # Dependents that were restored first are in that set already.
            commands += key_commands(owned[role], stored)[role == "dependents" :]
        if at.group:
            commands.append(("SADD", keys.of(b"group", at.group), job_id))
        if (record["keys"]["job"]["expires_ms"] or math.inf) <= self._now.timestamp() * 1000:
            return SkipReason.EXPIRED
        if at.status in PARKED_STATUSES:
            return Write(checks, commands + self._enter(job_id, at))
        commands.append(("SADD", keys.queues, keys.queue + at.queue))
        parents = {each: self._parents[each] for each in _parents_in(record)}
        checks += [expect(s or b"", "HGET", keys.job + i, "status") for i, s in parents.items()]
        may_fail = fields_of(record, "allow_dependency_failures") == [b"1"]
        ended = (b"finished", *[b"failed"] * may_fail)
        unmet = [each for each, status in parents.items() if status not in ended]
        commands += [("SADD", keys.relatives(each)[0], job_id) for each in unmet]
        if at.status == b"started" or (parents and not unmet):
            at = at._replace(status=b"queued")
            ready = ("status", "queued", "enqueued_at", self._stamp, *_NOT_RUN)
            commands.append(("HSET", owned["job"], *ready))
        if at.limit and at.status in (b"queued", b"rate_limited"):
            return Write(checks, commands + self._wait_for_slot(job_id, at))
        return Write(checks, commands + self._enter(job_id, at))

    def _guarded(
        self,
        job: Job,
        job_id: bytes,
        commands: Sequence[Command],
        more: Sequence[Command] = (),
        *,
        leaves: bool = False,
    ) -> Write:
        """Run `commands` if the job is as it was read. It `leaves` its queue or the failed jobs."""
        keys, at, token = self._keys, job.native, job.token.encode("latin-1")
        if at.status in PARKED_STATUSES:
            seen = (job_id, at.queue, token, at.score or b"", b"1" if leaves else b"")
            checks = [expect(b"1", b"parked", *seen)]
        else:
            checks = [expect(token, "HMGET", keys.job + job_id, *WAITING_TOKEN)]
            if at.status == b"scheduled":
                checks.append(expect(at.score or b"", "ZSCORE", self._registry(at), job_id))
            else:
                checks.append(expect(at.status or b"", "HGET", keys.job + job_id, "status"))
        checks += (*more, *self._ties.checks.get(job.id, ()))
        if at.status != b"queued":
            return Write(checks, commands)
        # A worker pops an id before it changes the hash.
        checks.append(
            expect(*(TAKE_OUT if leaves else STILL_LISTED)[1:], otherwise=SkipReason.CLAIMED)
        )
        return Write(checks, commands, (keys.queue + at.queue, job_id))

    def _registry(self, at: Standing) -> bytes:
        if at.status in PARKED_STATUSES:
            return self._keys.failed + at.queue
        return self._keys.of(at.status or b"", at.queue)

    def _leave(self, job_id: bytes, at: Standing) -> list[Command]:
        """Any place that `_guarded` does not see to. A rate limit is of no one queue."""
        keys = self._keys
        if at.status in (b"scheduled", b"deferred"):
            return [("ZREM", self._registry(at), job_id)]
        if at.status != b"started":
            return []
        runs = [job_id, *self._runs[job_id]]
        owned = (keys.of(b"execution", run) for run in runs)
        return [
            ("ZREM", keys.of(b"wip", at.queue), *runs),
            ("DEL", keys.of(b"executions", job_id), *owned),
        ]

    def _enter(self, job_id: bytes, at: Standing) -> list[Command]:
        """With the status that the job has."""
        if at.status == b"queued":
            return [("RPUSH", self._keys.queue + at.queue, job_id)]
        return [("ZADD", self._registry(at), _number(at.score), job_id)] if at.score else []

    def _enqueue(self, job_id: bytes, at: Standing, *, afresh: bool) -> Write:
        """With `afresh`, the job's last run is forgotten."""
        if at.ttl and len(at.ttl) > _LONGEST_TTL:
            raise ValueError(at.ttl)
        ttl = at.ttl.lstrip(b"0") if at.ttl and at.ttl.isdigit() else b""
        if at.limit:
            forget = [("HSET", self._keys.job + job_id, *_NOT_RUN)] * afresh
            commands = [*forget, *self._wait_for_slot(job_id, at)]
            return Write([expect(1, "expire", job_id, ttl)], commands)
        words = (job_id, at.queue, ttl, self._stamp, b"1" if afresh else b"0")
        return Write([expect(b"1", b"enqueue", *words, otherwise=SkipReason.CORRUPT)], [])

    def _wait_for_slot(self, job_id: bytes, at: Standing) -> list[Command]:
        assert at.limit
        keys, key = self._keys, self._keys.job + job_id
        name, slots = at.limit
        return [
            ("HSET", key, "status", "rate_limited", "enqueue_at_front", 0),
            ("SADD", keys.of(b"rl-keys"), name),
            ("HSET", keys.of(b"rl", name), "concurrency", slots),
            # A slot that the job still holds would keep it waiting for itself.
            *self._give_up_slot(job_id, at),
            ("ZADD", keys.of(b"rl", name, b"rate_limited"), next(self._turns), job_id),
        ]

    def _give_up_slot(self, job_id: bytes, at: Standing) -> list[Command]:
        if not at.limit:
            return []
        if not self._limits:
            self._admit([])  # a user who may not is refused before any move
        self._limits.append(name := at.limit[0])
        indexes = (b"allowed", b"rate_limited")
        return [("ZREM", self._keys.of(b"rl", name, index), job_id) for index in indexes]

    @cached_property
    def _waits_in(self) -> dict[bytes, list[bytes]]:
        """For each deferred job, its parents' sets of dependents."""
        keys = self._keys
        ids = [job.id.encode() for job in self._jobs if job.native.status == b"deferred"]
        parents = self._server.each("SMEMBERS", [keys.relatives(each)[1] for each in ids])
        found = zip(ids, parents, strict=True)
        return {i: [keys.relatives(each)[0] for each in some or ()] for i, some in found}

    @cached_property
    def _released(self) -> dict[str, list[Command]]:
        """What drops each job's dependents that `allow_failure` has let go ahead.

        They would run again once their parent has ended.
        """
        server, keys = self._server, self._keys
        owners = {keys.relatives(job.id.encode())[0]: job.id for job in self._jobs}
        drops: dict[str, list[Command]] = {}
        for pages in paging.sets(server, owners.keys() - paging.absent(server, list(owners))):
            found = [(key, member) for key, page in pages.items() for member in page]
            statuses = server.each("HGET", [keys.job + member for _, member in found], "status")
            for (key, member), status in zip(found, statuses, strict=True):
                if status not in (None, b"deferred", b"canceled"):
                    drops.setdefault(owners[key], []).append(("SREM", key, member))
        return drops

    @cached_property
    def _parents(self) -> dict[bytes, bytes | None]:
        """The status of each job that one to be restored waited for."""
        ids: set[bytes] = set()
        for job in self._jobs:
            with suppress(ValueError, TypeError, KeyError):  # it is met again, as that job's own
                ids.update(_parents_in(job.record or {}))
        statuses = self._server.each("HGET", [self._keys.job + each for each in ids], "status")
        return dict(zip(ids, statuses, strict=True))

    @cached_property
    def _metas(self) -> dict[str, bytes | None]:
        key_of = {job.id: self._keys.job + job.id.encode() for job in self._jobs}
        return dict(zip(key_of, self._server.each("HGET", [*key_of.values()], "meta"), strict=True))

    @cached_property
    def _runs(self) -> defaultdict[bytes, list[bytes]]:
        runs = defaultdict(list)
        for run in Indexes(self._server, self._keys).runs:
            runs[leased_id(run)].append(run)
        return runs


def _recorded(record: Record) -> Standing:
    """Where an archived job was. A damaged record raises ValueError, TypeError or KeyError."""
    names = ("status", "origin", "group_id", "rate_limit_key", "rate_limit_concurrency")
    status, queue, group, *limit = fields_of(record, *names)
    if "waiting" in record:
        status, score = from_plain(record["waiting"]["status"]), record["waiting"]["score"]
    elif status in PARKED_STATUSES:
        score = record["failed_score"]
    else:
        raise ValueError(status)
    score = None if score is None else str(score).encode()
    return Standing(queue or b"", status, score, None, group, rate_limit(*limit))


def _parents_in(record: Record) -> list[bytes]:
    if "dependencies" not in record["keys"] or _recorded(record).status != b"deferred":
        return []
    return [from_plain(each) for each in record["keys"]["dependencies"]["value"]]


def _number(score: str | bytes) -> float:
    if math.isnan(number := float(score)):
        raise ValueError(score)
    return number
