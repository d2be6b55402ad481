"""Plans each write. Dramatiq has no retry of its own, so a requeue is the reverse of a nack."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from jobctl.backends.redis import Command, Word, Write, expect
from jobctl.backends.redis.key_dumps import from_plain
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.model import PARKED, Action, Edit, Job, Record, Skip, SkipReason, State
from jobctl.systems.dramatiq import claims
from jobctl.systems.dramatiq.archive_records import address_in
from jobctl.systems.dramatiq.job_format import location_of
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY, Keys
from jobctl.systems.dramatiq.namespace import Namespace

REQUEUE_COMMANDS = ("HSET", "HDEL", "ZREM", "RPUSH")
_PARTS = (READY, DELAYED, DEAD)

_HELD = Skip(
    SkipReason.CLAIMED,
    "a worker without this jobctl's guard holds it in memory",
    "If that worker still runs, stop it cleanly, and it gives the job back. If it has died, wait "
    "until the job is stalled. Then run this again.",
)
_STALLED = Skip(
    SkipReason.CLAIMED,
    "a silent worker holds it",
    "Free it with `{jobctl} requeue --stalled`, and run this again.",
)
_IN_GROUP = Skip(
    SkipReason.UNSUPPORTED,
    "the completion callbacks of its group would never run",
    "Let it run. Once it is parked, it can be discarded.",
)
_GUARDED_HOLDER = (
    "A guarded worker that was only paused will not start these jobs. It finishes one that it had "
    "started, but sends no retry, next step or callback."
)
_UNGUARDED_HOLDER = (
    "A worker without this jobctl's guard cannot be shut out. If it wakes, it runs them."
)
_RESULTS = "Dramatiq files results by name and queue, so a caller that awaits one will miss it."
_STEPS = "Any later pipeline steps and callbacks go with their job, which leaves no result."

# Brings the guard's sizes in line with its records. A record counts while its letter can expire.
# It writes with HSET and HDEL alone, as a requeue does, and removes first, as a full Redis needs.
# ARGV, for each letter: its queue's records, sizes and index of dead letters, and its Redis id.
_RECOUNT = f"""
for at = 1, #ARGV, 4 do
  local records, sizes, index, id = unpack(ARGV, at, at + 3)
  local can_expire = (tonumber(redis.call('ZSCORE', index, id)) or {KEPT}) < {KEPT}
  local size = can_expire and redis.call('HSTRLEN', records, id) or 0
  local counted = tonumber(redis.call('HGET', sizes, id)) or 0
  if size ~= counted then
    local total = (tonumber(redis.call('HGET', sizes, 'total')) or 0) + size - counted
    redis.call('HDEL', sizes, id, 'total')
    if size > 0 then redis.call('HSET', sizes, id, size) end
    if total > 0 then redis.call('HSET', sizes, 'total', string.format('%d', total)) end
  end
end
"""


_JobPlanner = Callable[[Job], Write | Skip]


class WritePlanner:
    """Plans one edit of one batch of jobs, for a dry run or for the write."""

    def __init__(
        self, space: Namespace, jobs: Sequence[Job], edit: Edit, *, is_preview: bool
    ) -> None:
        self._space, self._keys = space, space.keys
        self._jobs, self._edit, self._is_preview = jobs, edit, is_preview

    def plan(self) -> WritePlan:
        """Return each job's write or skip."""
        planners = {
            Action.QUEUE: self._plan_requeue,
            Action.DELETE: self._plan_discard,
            Action.RESTORE: self._plan_restore,
            Action.REPLACE: self._plan_replace,
        }
        return planners[self._edit.to]()

    def _plan_requeue(self) -> WritePlan:
        if self._edit.takes_back:
            return self._plan_stored_jobs(partial(_put_back, self._keys))
        messages = self._dead_messages()
        return self._plan_stored_jobs(lambda job: _requeue(self._keys, job, messages[job.id]))

    def _plan_discard(self) -> WritePlan:
        def discard(job: Job) -> Write | Skip:
            if job.state not in PARKED and location_of(job).is_in_group:
                return _IN_GROUP
            return _remove(self._keys, job, takes_back=self._edit.takes_back)

        plan = self._plan_stored_jobs(discard)
        if any(job.state not in PARKED and job.id in plan.writes for job in self._jobs):
            plan.notes.append(_STEPS)
        return plan

    def _plan_restore(self) -> WritePlan:
        swept_until = (self._space.server.now() - self._space.dead_message_ttl).timestamp() * 1000
        return self._plan_each(lambda job: _restore(self._keys, job.record or {}, swept_until))

    def _plan_replace(self) -> WritePlan:
        plan = self._plan_stored_jobs(partial(_replace, self._keys))
        if plan.writes and (self._edit.name or self._edit.queue):
            plan.notes.append(_RESULTS)
        return plan

    def _plan_each(self, plan_job: _JobPlanner) -> WritePlan:
        plan = WritePlan()
        for job in self._jobs:
            plan.add(job, plan_job)
        return plan

    def _plan_stored_jobs(self, plan_job: _JobPlanner) -> WritePlan:
        """Plan each job, and in a dry run report on the workers that hold any of them.

        The write itself checks each holder in its script, since that can change at any moment.
        """
        plan = self._plan_each(plan_job)
        held = [job for job in self._jobs if job.holder and job.id in plan.writes]
        if self._is_preview and (held or self._edit.takes_back):
            self._report_holders(plan, held)
        return plan

    def _report_holders(self, plan: WritePlan, held: Sequence[Job]) -> None:
        """Skip the jobs that unguarded workers hold, or note the risks of taking jobs back."""
        guarded = {each.id for each in self._space.guard_records.workers()} if held else set()
        unguarded = [job for job in held if job.holder not in guarded]
        if not self._edit.takes_back:
            for job in unguarded:
                del plan.writes[job.id]
                plan.skips[job.id] = _STALLED if job.stalled else _HELD
            return
        with_guard = len(held) - len(unguarded)
        if with_guard:
            plan.notes.append(_GUARDED_HOLDER)
        if with_guard < len(plan.writes):
            plan.notes.append(_UNGUARDED_HOLDER)

    def _dead_messages(self) -> dict[str, bytes | None]:
        """Return each dead letter's message by job id. A dry run needs none, so they are empty."""
        ids = [job.id for job in self._jobs]
        if self._is_preview:
            return dict.fromkeys(ids, b"")
        locations = map(location_of, self._jobs)
        reads = [("HGET", self._keys.messages(at.queue, DEAD), at.redis_id) for at in locations]
        return dict(zip(ids, self._space.server.pipeline(reads), strict=True))


def _unchanged(keys: Keys, job: Job) -> list[Command]:
    """Return the checks that the message, and a dead letter's score, are as they were read."""
    queue, part, redis_id = location_of(job).address
    checks = [expect(job.token, "digest", keys.messages(queue, part), redis_id)]
    if part == DEAD:
        checks.append(expect(location_of(job).score, "ZSCORE", keys.index(queue, DEAD), redis_id))
    return checks


def _absent(keys: Keys, queue: bytes, part: bytes, redis_id: bytes) -> Command:
    """Return the check that no message has this Redis id in one part of a queue."""
    return expect(0, "HEXISTS", keys.messages(queue, part), redis_id, otherwise=SkipReason.PRESENT)


def _remove(keys: Keys, job: Job, *, takes_back: bool = False) -> Write:
    """Return the write that deletes a job, with its index entry or its claim."""
    queue, part, redis_id = location_of(job).address
    checks, index = _unchanged(keys, job), keys.index(queue, part)
    commands: list[Command] = [("HDEL", keys.messages(queue, part), redis_id)]
    if part == DEAD:
        commands += [("ZREM", index, redis_id), ("HDEL", keys.failure_records(queue), redis_id)]
        return Write(checks, commands)
    if takes_back:
        return Write([*checks, claims.take_back(job)], commands)
    return Write([*checks, claims.free(job, stays=False)], commands, (index, redis_id))


def _requeue(keys: Keys, job: Job, message: bytes | None) -> Write | Skip:
    """Return the write that moves a dead letter back to the queue that its message names."""
    if message is None:
        return Skip(SkipReason.CHANGED)
    queue, _, redis_id = location_of(job).address
    part = DELAYED if location_of(job).names_delay_queue else READY
    checks, removal, *_ = _remove(keys, job)
    # Workers poll, so they need no waking.
    enqueue = [
        ("HSET", keys.messages(queue, part), redis_id, message),
        ("RPUSH", keys.index(queue, part), redis_id),
    ]
    return Write([*checks, _absent(keys, queue, part, redis_id)], [*enqueue, *removal])


def _put_back(keys: Keys, job: Job) -> Write:
    """Return the write that moves a stalled job back to its queue, as Dramatiq itself does."""
    queue, part, redis_id = location_of(job).address
    checks = [*_unchanged(keys, job), claims.take_back(job)]
    return Write(checks, [("RPUSH", keys.index(queue, part), redis_id)])


def _replace(keys: Keys, job: Job) -> Write:
    """Return the write that stores a job's edited record, moving it if its address changed."""
    record = job.record or {}
    queue, part, redis_id = address = address_in(record)
    if address != location_of(job).address:
        checks, removal, entry, *_ = _remove(keys, job)
        commands = [*_store_commands(keys, record), *removal]
        return Write([_absent(keys, *address), *checks], commands, entry)
    checks = _unchanged(keys, job)
    if part != DEAD:
        checks.append(claims.free(job, stays=True))
    message = from_plain(record["message"])
    return Write(checks, [("HSET", keys.messages(queue, part), redis_id, message)])


def _restore(keys: Keys, record: Record, swept_until: float) -> Write | Skip:
    """Return the write that stores an archived job again, unless Dramatiq would sweep it."""
    (queue, part, redis_id), commands = address_in(record), _store_commands(keys, record)
    if part == DEAD and (float(record["score"] or 0) or KEPT) <= swept_until:
        return Skip(SkipReason.EXPIRED)
    return Write([_absent(keys, queue, each, redis_id) for each in _PARTS], commands)


def _store_commands(keys: Keys, record: Record) -> list[Command]:
    """Return the commands that store a record's message and add it to its index."""
    queue, part, redis_id = address_in(record)
    index, score = keys.index(queue, part), record["score"]
    if part not in _PARTS or math.isnan(float(score or 0)):
        raise ValueError(part)
    commands: list[Command] = [
        ("HSET", keys.messages(queue, part), redis_id, from_plain(record["message"]))
    ]
    if part != DEAD:
        # A worker fetches only so many delayed messages, and this one may be due soon.
        return [*commands, ("LPUSH" if part == DELAYED else "RPUSH", index, redis_id)]
    if record["parking"] is not None:
        commands.append(
            ("HSET", keys.failure_records(queue), redis_id, from_plain(record["parking"]))
        )
    return commands if score is None else [*commands, ("ZADD", index, float(score), redis_id)]


def update_record_sizes(space: Namespace, jobs: Sequence[Job]) -> None:
    """Update the guard's sizes of the failure records of jobs that have just been changed.

    The guard limits and sweeps only the records whose sizes it has.
    """
    keys = space.keys
    words: list[Word] = []
    for job in (job for job in jobs if job.state is State.DEAD):
        addresses = {location_of(job).address} if job.native else set()
        if job.record:
            addresses.add(address_in(job.record))
        for queue, _, redis_id in addresses:
            words += (keys.failure_records(queue), keys.record_sizes(queue))
            words += (keys.index(queue, DEAD), redis_id)
    if words:
        space.server.script(_RECOUNT, keys.heartbeats, words)
