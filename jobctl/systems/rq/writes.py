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
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.errors import NotEditable
from jobctl.model import Action, Edit, Job, Record, Skip, SkipReason
from jobctl.systems.rq.archive_records import fields_of
from jobctl.systems.rq.dependencies import Dependencies
from jobctl.systems.rq.edits import stamped
from jobctl.systems.rq.indexes import Indexes
from jobctl.systems.rq.job_format import stamp_in
from jobctl.systems.rq.keys import (
    EDIT_FIELD,
    PARKED_STATUSES,
    PARKED_TOKEN,
    WAITING_TOKEN,
    JobLocation,
    Keys,
    leased_id,
    location_of,
    rate_limit,
    write_time,
)

REQUEUE_COMMANDS = ("HSET", "ZREM", "RPUSH", "PERSIST", "EXPIRE", "SADD", "ZADD", "LPUSH")
_NO_ERROR = zlib.compress(b"")
_NOT_RUN = (b"started_at", b"", b"ended_at", b"", b"exc_info", _NO_ERROR)
_EDITED = ("data", "description", "origin", EDIT_FIELD)
_LONGEST_TTL = 12  # digits; Redis would refuse more halfway through the write
_NOT_A_HASH = Skip(
    SkipReason.CORRUPT,
    "its key holds something other than a job",
    "Look at the key rq:job:ID with redis-cli, and delete it there.",
)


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


class WritePlanner:
    """Plans the writes of one batch. A job leaves one place and enters another in the same step."""

    def __init__(
        self,
        server: RedisServer,
        keys: Keys,
        jobs: Sequence[Job],
        edit: Edit,
        now: datetime,
        *,
        is_preview: bool,
    ) -> None:
        self._server, self._keys, self._jobs, self._now = server, keys, jobs, now
        self._dependencies, self._stamp = (
            Dependencies(server, keys, jobs, edit, now),
            write_time(now).encode(),
        )
        self._is_preview = is_preview
        self._turns = count(now.timestamp(), 1e-6)  # jobs wait for a rate limit in this order
        self.rate_limits: list[bytes] = []  # named each time that one gains a waiter or a slot
        self._plan_action = {
            Action.QUEUE: self._requeue,
            Action.DELETE: self._discard,
            Action.REPLACE: self._replace,
            Action.RESTORE: self._restore,
        }[edit.to]

    def plan(self) -> WritePlan:
        """Return each job's write or skip, and for a preview also the notes."""
        plan = WritePlan()
        for job in self._jobs:
            plan.add(job, self._plan_job)
        plan.keep_bundles_whole(self._jobs)
        if self._is_preview:
            plan.skips = self._dependencies.unsafe_skips() | plan.skips
            plan.notes += self._dependencies.notes()
        return plan

    def _plan_job(self, job: Job) -> Write | Skip:
        return self._dependencies.skips.get(job.id) or self._plan_action(job, job.id.encode())

    def _requeue(self, job: Job, job_id: bytes) -> Write | Skip:
        """Plan the move of a parked or stalled job to its queue."""
        at = location_of(job)
        if at.status not in (*PARKED_STATUSES, b"started"):
            return Skip(job.obstacle or SkipReason.CHANGED)
        steps, commands, *_ = self._enqueue(job_id, at, afresh=True)
        commands = [*self._leave(job_id, at), *commands]
        if not self._is_preview:  # this read changes no skip and no note
            commands += self._released_dependents.get(job.id, ())
        return self._guarded(job, job_id, commands, steps, leaves=True)

    def _discard(self, job: Job, job_id: bytes) -> Write | Skip:
        """Plan the deletion of a job, and of every index entry for it."""
        keys, at = self._keys, location_of(job)
        if job.obstacle is SkipReason.MISSING and at.status is None:
            return self._drop_entry(job, job_id)
        if job.native_state == "corrupt":
            return _NOT_A_HASH
        commands = self._leave(job_id, at)
        commands.append(("DEL", *keys.owned_by(job_id).values()))
        if at.group:
            commands.append(("SREM", keys.of(b"group", at.group), job_id))
        if at.status not in PARKED_STATUSES:
            commands += self._give_up_slot(job_id, at)
            # The set of a parent in its bundle goes with that parent, whose write checks its size.
            sets = self._dependent_sets.get(job_id, ())
            commands += [("SREM", key, job_id) for key in sets if key not in self._sets_in_bundles]
        if at.status == b"scheduled":  # as it is between its repeats
            commands.append(("ZREM", keys.of(b"finished", at.queue), job_id))
        return self._guarded(job, job_id, commands, leaves=True)

    def _drop_entry(self, job: Job, job_id: bytes) -> Write:
        """Plan the removal of an index entry whose job is gone. `native_state` names the index."""
        keys, at = self._keys, location_of(job)
        is_gone = expect(0, "EXISTS", keys.job + job_id)
        if job.native_state == "queued":
            return Write([is_gone, TAKE_OUT], [], (keys.queue + at.queue, job_id))
        index = keys.of(job.native_state.encode(), at.queue)
        checks = [is_gone, expect(at.score or b"", "ZSCORE", index, job_id)]
        return Write(checks, [("ZREM", index, job_id)])

    def _replace(self, job: Job, job_id: bytes) -> Write | Skip:
        """Plan the write that gives a job the name, queue, due time and payload of its record."""
        keys, at, record = self._keys, location_of(job), job.record or {}
        key = keys.job + job_id
        fields = dict(zip(_EDITED, fields_of(record, *_EDITED), strict=True))
        # The application may have written to `meta` since, and only the stamp is the edit's.
        meta, stamp = self._metas[job.id], stamp_in(*fields_of(record, "meta"))
        checks: list[Command] = []
        if stamp != stamp_in(meta):
            try:
                fields["meta"] = stamped(meta, stamp, fields["data"]) or None
            except NotEditable as refusal:
                return Skip(SkipReason.UNSUPPORTED, str(refusal))
            checks.append(expect(meta or b"", "HGET", key, "meta"))
        written = [(name, value) for name, value in fields.items() if value is not None]
        commands: list[Command] = [("HSET", key, *(word for pair in written for word in pair))]
        if absent := [name for name, value in fields.items() if value is None]:
            commands.append(("HDEL", key, *absent))
        for dependents in self._dependent_sets.get(job_id, ()):
            # A parent that is ending stores its own copy of the job, unless this set has changed.
            commands += [("SADD", dependents, b""), ("SREM", dependents, b"")]
        to = self._destination(at._replace(queue=fields["origin"] or at.queue), record)
        if to != at:
            steps, moves, *_ = self._move(job_id, at, to)
            checks += steps
            commands += moves
        return self._guarded(job, job_id, commands, checks, leaves=to != at)

    def _destination(self, at: JobLocation, record: Record) -> JobLocation:
        """Return where an edited job belongs.

        Only a due time moves a job between states. One that has come due stays ready.
        """
        if at.status not in (b"queued", b"scheduled"):
            return at
        status, score = record["waiting"]["status"], record["waiting"]["score"]
        if status == "queued":
            return at._replace(status=b"queued", score=None)
        if status == "scheduled" and (at.score or _number(score) > self._now.timestamp()):
            return at._replace(status=b"scheduled", score=score.encode())
        return at

    def _move(self, job_id: bytes, at: JobLocation, to: JobLocation) -> Write:
        """Plan the move of an edited job to another queue or due time."""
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

    def _restore(self, job: Job, job_id: bytes) -> Write | Skip:
        """Plan the write that recreates a job from its archive record."""
        keys, record = self._keys, job.record or {}
        owned, at = keys.owned_by(job_id), _recorded(record)
        checks = [expect(0, "EXISTS", owned["job"], otherwise=SkipReason.PRESENT)]
        commands: list[Command] = []
        for role, stored in record["keys"].items():
            recreate = key_commands(owned[role], stored)
            # The first command empties the key, but dependents that were restored first must stay.
            commands += recreate[1:] if role == "dependents" else recreate
        if at.group:
            commands.append(("SADD", keys.of(b"group", at.group), job_id))
        if (record["keys"]["job"]["expires_ms"] or math.inf) <= self._now.timestamp() * 1000:
            return Skip(SkipReason.EXPIRED)
        if at.status in PARKED_STATUSES:
            return Write(checks, commands + self._enter(job_id, at))
        more_checks, more_commands, *_ = self._restore_waiting(job_id, at, record)
        return Write([*checks, *more_checks], [*commands, *more_commands])

    def _restore_waiting(self, job_id: bytes, at: JobLocation, record: Record) -> Write:
        """Put a restored job back to wait. It is queued if it was running or its parents ended."""
        keys = self._keys
        commands: list[Command] = [("SADD", keys.queues, keys.queue + at.queue)]
        parents = {each: self._parents[each] for each in _parents_in(record)}
        checks = [expect(s or b"", "HGET", keys.job + i, "status") for i, s in parents.items()]
        may_fail = fields_of(record, "allow_dependency_failures") == [b"1"]
        ended = {b"finished", b"failed"} if may_fail else {b"finished"}
        unmet = [each for each, status in parents.items() if status not in ended]
        commands += [("SADD", keys.relatives(each)[0], job_id) for each in unmet]
        if at.status == b"started" or (parents and not unmet):
            at = at._replace(status=b"queued")
            ready = ("status", "queued", "enqueued_at", self._stamp, *_NOT_RUN)
            commands.append(("HSET", keys.job + job_id, *ready))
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
        """Return a Write that runs `commands` only if the job is still as it was read.

        With `leaves`, it also takes the job out of its queue or out of the failed registry.
        """
        keys, at, token = self._keys, location_of(job), job.token.encode("latin-1")
        if at.status in PARKED_STATUSES:
            seen = (job_id, at.queue, token, at.score or b"", b"1" if leaves else b"")
            checks = [expect(b"1", b"parked", *seen)]
        else:
            checks = [expect(token, "HMGET", keys.job + job_id, *WAITING_TOKEN)]
            if at.status == b"scheduled":
                checks.append(expect(at.score or b"", "ZSCORE", self._registry(at), job_id))
            else:
                checks.append(expect(at.status or b"", "HGET", keys.job + job_id, "status"))
        checks += (*more, *self._dependencies.checks.get(job.id, ()))
        if at.status != b"queued":
            return Write(checks, commands)
        # A worker pops an id before it changes the hash.
        checks.append(
            expect(*(TAKE_OUT if leaves else STILL_LISTED)[1:], otherwise=SkipReason.CLAIMED)
        )
        return Write(checks, commands, (keys.queue + at.queue, job_id))

    def _registry(self, at: JobLocation) -> bytes:
        """Return the key of the registry that lists a job with this status."""
        if at.status in PARKED_STATUSES:
            return self._keys.failed + at.queue
        return self._keys.of(at.status or b"", at.queue)

    def _leave(self, job_id: bytes, at: JobLocation) -> list[Command]:
        """Return the commands that take a job out of the scheduled, deferred or started registry.

        `_guarded` sees to the queue and the failed registry. A rate limit is of no one queue.
        """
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

    def _enter(self, job_id: bytes, at: JobLocation) -> list[Command]:
        """Return the commands that add a job to the queue or registry of its status."""
        if at.status == b"queued":
            return [("RPUSH", self._keys.queue + at.queue, job_id)]
        return [("ZADD", self._registry(at), _number(at.score), job_id)] if at.score else []

    def _enqueue(self, job_id: bytes, at: JobLocation, *, afresh: bool) -> Write:
        """Plan making a job ready, or wait for its rate limit. `afresh` clears its last run."""
        if at.ttl and len(at.ttl) > _LONGEST_TTL:
            raise ValueError(at.ttl)
        ttl = at.ttl.lstrip(b"0") if at.ttl and at.ttl.isdigit() else b""
        if at.limit:
            commands = self._wait_for_slot(job_id, at)
            if afresh:
                commands.insert(0, ("HSET", self._keys.job + job_id, *_NOT_RUN))
            return Write([expect(1, "expire", job_id, ttl)], commands)
        words = (job_id, at.queue, ttl, self._stamp, b"1" if afresh else b"0")
        return Write([expect(b"1", b"enqueue", *words, otherwise=SkipReason.CORRUPT)], [])

    def _wait_for_slot(self, job_id: bytes, at: JobLocation) -> list[Command]:
        """Return the commands that make a job the last waiter of its rate limit."""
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

    def _give_up_slot(self, job_id: bytes, at: JobLocation) -> list[Command]:
        """Return the commands that take a job out of its rate limit, if it has one."""
        if not at.limit:
            return []
        self.rate_limits.append(name := at.limit[0])
        indexes = (b"allowed", b"rate_limited")
        return [("ZREM", self._keys.of(b"rl", name, index), job_id) for index in indexes]

    @cached_property
    def _dependent_sets(self) -> dict[bytes, list[bytes]]:
        """For each deferred job, its parents' sets of dependents."""
        keys = self._keys
        ids = [job.id.encode() for job in self._jobs if location_of(job).status == b"deferred"]
        parents = self._server.each("SMEMBERS", [keys.relatives(each)[1] for each in ids])
        found = zip(ids, parents, strict=True)
        return {i: [keys.relatives(each)[0] for each in some or ()] for i, some in found}

    @cached_property
    def _sets_in_bundles(self) -> set[bytes]:
        """The keys of the sets of dependents of the jobs that go with their bundles."""
        return {self._keys.relatives(job.id.encode())[0] for job in self._jobs if job.bundle}

    @cached_property
    def _released_dependents(self) -> dict[str, list[Command]]:
        """By job id, the commands that unlink the dependents that `allow_failure` let go ahead.

        They would otherwise run again once their parent has ended.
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
        """Each job's `meta` as it is stored now, by id."""
        key_of = {job.id: self._keys.job + job.id.encode() for job in self._jobs}
        return dict(zip(key_of, self._server.each("HGET", [*key_of.values()], "meta"), strict=True))

    @cached_property
    def _runs(self) -> defaultdict[bytes, list[bytes]]:
        """Each running job's entries in the started registry, by id."""
        runs = defaultdict(list)
        for run in Indexes(self._server, self._keys).runs:
            runs[leased_id(run)].append(run)
        return runs


def _recorded(record: Record) -> JobLocation:
    """Return where an archived job was. Damage raises ValueError, TypeError or KeyError."""
    names = ("status", "origin", "group_id", "rate_limit_key", "rate_limit_concurrency")
    status, queue, group, *limit = fields_of(record, *names)
    if "waiting" in record:
        status, score = from_plain(record["waiting"]["status"]), record["waiting"]["score"]
    elif status in PARKED_STATUSES:
        score = record["failed_score"]
    else:
        raise ValueError(status)
    score = None if score is None else str(score).encode()
    return JobLocation(queue or b"", status, score, None, group, rate_limit(*limit))


def _parents_in(record: Record) -> list[bytes]:
    """Return the ids of the jobs that an archived, deferred job waited for."""
    if "dependencies" not in record["keys"] or _recorded(record).status != b"deferred":
        return []
    return [from_plain(each) for each in record["keys"]["dependencies"]["value"]]


def _number(score: str | bytes) -> float:
    """Parse a score. Raise ValueError for NaN, which Redis would refuse halfway through a write."""
    if math.isnan(number := float(score)):
        raise ValueError(score)
    return number
