"""Plans each write, after BullMQ's Job.retry, remove, promote, changeDelay and stall check."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, Word, Write, expect
from jobctl.backends.redis.key_dumps import key_commands
from jobctl.backends.redis.list_removal import TAKE_OUT
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.common.disk_collections import IdCounter
from jobctl.model import Action, Edit, Job, Record, Skip, SkipReason, Verdict
from jobctl.systems.bullmq import dependencies
from jobctl.systems.bullmq.archive_records import SUFFIXES, fields_of, keys_of, location_in
from jobctl.systems.bullmq.failures import UNROUTED
from jobctl.systems.bullmq.job_format import (
    SCHEDULER,
    TOKEN_FIELDS,
    JobDetails,
    JobLinks,
    details_of,
    links_of,
    location_of,
)
from jobctl.systems.bullmq.keys import (
    ACTIVE,
    DELAYED,
    EVENT_LIMIT,
    FAILED,
    LISTS,
    PARENTS,
    PRIORITIZED,
    REPEAT,
    TICKS_PER_MS,
    USUAL_EVENT_LIMIT,
    JobLocation,
    Namespace,
)

REQUEUE_COMMANDS = ("ZREM", "ZADD", "HDEL", "LPUSH", "RPUSH", "XADD", "INCR", "SADD", "SET")
_FRONT, _BACK = "RPUSH", "LPUSH"
_IN_OLD_QUEUE = Skip(
    SkipReason.UNSUPPORTED,
    "its queue is in use by Bull, or by BullMQ 4 or earlier; changes need BullMQ 5 or 6",
    "Use that library's own job.retry(), job.remove() or queue.removeRepeatableByKey().",
)
_ALONE = Skip(
    SkipReason.UNSAFE,
    "the parent or scheduler that was discarded with it is not back",
    "Restore that first, or with it. `{jobctl} history` lists the archives. Or add --force.",
)
_SUPERSEDED = Skip(SkipReason.PRESENT, "its scheduler is in the store, with another next run")

# The parts of a write that rest on the queue's state at that moment. Each gives 1 if it can.
STEPS = f"""
local function setting(base, name) return redis.call('HGET', base .. 'meta', name) end
local function has(key) return redis.call('EXISTS', key) == 1 end
local function release(base) return string.match(setting(base, 'version') or '', ':(%d+)') end

function steps.digest(key)
  local values = holds(key, 'hash')
    and redis.call('HMGET', key, '{"', '".join(TOKEN_FIELDS)}') or {{}}
  for at = 1, {len(TOKEN_FIELDS)} do values[at] = values[at] or '' end
  return redis.sha1hex(table.concat(values, '|'))
end

function steps.scored(index, id, score)
  return holds(index, 'zset') and tonumber(redis.call('ZSCORE', index, id)) == tonumber(score) and 1
end

function steps.awaited(parent, key)
  local is_awaited = redis.pcall('SISMEMBER', parent .. ':dependencies', key) == 1
  return (is_awaited or type(redis.pcall('ZSCORE', parent .. ':unsuccessful', key)) == 'string')
    and 1
end

function steps.announce(base, ...)
  local limit = string.match(setting(base, '{EVENT_LIMIT}') or '', '^%d%d?%d?%d?%d?%d?%d?%d?%d?$')
  also('XADD', base .. 'events', 'MAXLEN', '~', limit or {USUAL_EVENT_LIMIT}, '*', 'event', ...)
  return holds(base .. 'events', 'stream') and 1
end

function steps.wake(base)
  if not setting(base, 'paused') then also('ZADD', base .. 'marker', 0, '0') end
  return holds(base .. 'marker', 'zset') and 1
end

function steps.wake_at(base, score)
  if not (holds(base .. 'delayed', 'zset') and holds(base .. 'marker', 'zset')) then return end
  local first = redis.call('ZRANGE', base .. 'delayed', 0, 0, 'WITHSCORES')[2] or score
  also('ZADD', base .. 'marker', math.min(first, score) / {TICKS_PER_MS}, '1')
  return 1
end

-- Release 5 resumes by renaming `paused` over `wait`, so the job must be where the others are.
-- Release 6 pauses `wait` where it is, and takes in `paused` too.
function steps.line_up(base, id, push)
  local is_set_aside = setting(base, 'paused')
    and (has(base .. 'paused') or not (has(base .. 'wait') or release(base) == '6'))
  local line = base .. (is_set_aside and 'paused' or 'wait')
  also(push, line, id)
  return holds(line, 'list') and steps.wake(base)
end

function steps.rank(base, id, push, but_in_release)
  local priority = tonumber(string.match(redis.call('HGET', base .. id, 'priority') or '', '^%d+$'))
  if (priority or 0) == 0 or release(base) == but_in_release then
    return steps.line_up(base, id, push)
  end
  local turn = holds(base .. 'pc', 'string') and tonumber(redis.call('GET', base .. 'pc') or 0)
  if not (turn and holds(base .. 'prioritized', 'zset')) then return end
  also('INCR', base .. 'pc')
  also('ZADD', base .. 'prioritized', priority * 2^32 + (turn + 1) % 2^32, id)
  return steps.wake(base)
end

function steps.count_stall(key)
  also('HSET', key, 'stc', (tonumber(redis.call('HGET', key, 'stc')) or 0) + 1)
  return 1
end

-- A queue that was obliterated counts from 1 again, and would overwrite a restored job.
function steps.reserve(base, id)
  local issued = tonumber(redis.call('GET', base .. 'id')) or 0
  if string.match(id, '^%d+$') and tonumber(id) > issued then also('SET', base .. 'id', id) end
  if not setting(base, '{EVENT_LIMIT}') then
    also('HSET', base .. 'meta', '{EVENT_LIMIT}', {USUAL_EVENT_LIMIT})
  end
  return 1
end
"""


class WritePlanner:
    """Plans the changes to one namespace's jobs, for a dry run or for the write."""

    def __init__(self, space: Namespace, old_queues: set[bytes]) -> None:
        self._space, self._old_queues = space, old_queues
        self._claimed = IdCounter()  # the deduplication ids that a dry run has given to a job
        self._restored = IdCounter()  # the ids of the jobs that a dry run has put back

    def plan(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        """Return each job's write or skip."""
        planners = {
            Action.QUEUE: self._plan_requeue,
            Action.DELETE: self._plan_discard,
            Action.RESTORE: self._plan_restore,
            Action.REPLACE: self._plan_replace,
        }
        plan = planners[edit.to](jobs, edit)
        if is_preview and edit.to is Action.RESTORE:
            # First, since a job that is not put back meets no other job's need.
            plan.skip_present(self._space.server)
            self._skip_duplicates(plan)
            self._skip_those_alone(jobs, plan)
        elif is_preview:
            self._skip_duplicates(plan)
        return plan

    def _plan_requeue(self, jobs: Sequence[Job], edit: Edit) -> WritePlan:
        rules = dependencies.UNCHANGED if edit.takes_back else dependencies.REQUEUE
        return self._plan_each(jobs, details_of, rules, lambda job: _requeue(job, edit))

    def _plan_discard(self, jobs: Sequence[Job], edit: Edit) -> WritePlan:
        in_turn = [job for _, own in groupby(jobs, _bundle_of) for job in sorted(own, key=_turn)]
        plan = self._plan_each(in_turn, details_of, dependencies.DISCARD, _discard)
        plan.keep_bundles_whole(in_turn)
        return plan

    def _plan_restore(self, jobs: Sequence[Job], edit: Edit) -> WritePlan:
        def archived_details(job: Job) -> JobDetails:
            record = job.record or {}
            links = JobLinks() if job.is_schedule else links_of(fields_of(record))
            return JobDetails(location_in(self._space, record), links)

        def restore(job: Job) -> Write | Skip:
            record = job.record or {}
            location = location_in(self._space, record)
            if job.is_schedule:
                return _restore_schedule(location, record)
            write = _restore(location, record)
            if isinstance(write, Write) and "needs" in record and not edit.is_forced:
                return write._replace(checks=[*write.checks, _need_of(location, record).check])
            return write

        return self._plan_each(jobs, archived_details, dependencies.RESTORE, restore)

    def _plan_replace(self, jobs: Sequence[Job], edit: Edit) -> WritePlan:
        now = self._space.server.now()

        def replace(job: Job) -> Write:
            record = job.record or {}
            return _replace(job, location_in(self._space, record), record, now)

        return self._plan_each(jobs, details_of, dependencies.UNCHANGED, replace)

    def _plan_each(
        self,
        jobs: Sequence[Job],
        get_details: Callable[[Job], JobDetails],
        rules: dependencies.LinkRules,
        plan_own: Callable[[Job], Write | Skip],
    ) -> WritePlan:
        """Plan each job's own write, and join it with what the job's links add or forbid."""
        details = {}
        for job in jobs:
            # A job with a damaged record is left out here, so `plan.add` skips it as corrupt.
            with suppress(ValueError, TypeError, KeyError):
                details[job.id] = get_details(job)
        for_links = dependencies.plan_links(self._space.server, details, rules)

        def plan_job(job: Job) -> Write | Skip:
            if details[job.id].location.base in self._old_queues:
                return _IN_OLD_QUEUE
            if isinstance(linked := for_links[job.id], Skip):
                return linked
            if isinstance(own := plan_own(job), Skip):
                return own
            # The first check says best why a job is skipped, and the last may take it off a list.
            checks = [own.checks[0], *linked.checks, *own.checks[1:]]
            return Write(checks, [*own.commands, *linked.commands], own.entry)

        plan = WritePlan()
        for job in jobs:
            plan.add(job, plan_job)
        return plan

    def _skip_those_alone(self, jobs: Sequence[Job], plan: WritePlan) -> None:
        """Skip each job whose parent or scheduler is neither in the store nor restored first."""
        space, needs = self._space, {}
        for job in jobs:
            if job.id in plan.writes and job.record and "needs" in job.record:
                with suppress(ValueError, TypeError, KeyError):
                    needs[job.id] = _need_of(location_in(space, job.record), job.record)
        replies = iter(space.server.pipeline([r for need in needs.values() for r in need.reads]))
        found = {job_id: [next(replies) for _ in need.reads] for job_id, need in needs.items()}
        back = set(self._restored.counts([space.job_id(need.key) for need in needs.values()]))
        for job_id in list(plan.writes):
            need = needs.get(job_id)
            if need and space.job_id(need.key) not in back and (skip := need.skip(found[job_id])):
                del plan.writes[job_id]
                plan.skips[job_id] = skip
            else:
                back.add(job_id)
        self._restored.add(list(plan.writes))

    def _skip_duplicates(self, plan: WritePlan) -> None:
        """Skip each job that wants a deduplication id which an earlier job will have taken."""
        for job_id, write in list(plan.writes.items()):
            claims = [repr(each[1]) for each in write.commands if dependencies.is_claim(each)]
            if claims and not self._claimed.fresh(claims):
                del plan.writes[job_id]
                plan.skips[job_id] = dependencies.DUPLICATE


def _requeue(job: Job, edit: Edit) -> Write:
    """Return the write that moves a failed or stalled job back to its queue."""
    location, links = details_of(job)
    base, member, key = location.base, location.member, location.key
    # A worker with `maxStartedAttempts` fails a job unrun if it has been started too often.
    counters = ["ats"]
    if edit.reset_attempts:
        # A job that last ran on release 4 has `attemptsMade`, which outranks `atm`.
        counters += ["atm", "attemptsMade"]
    if edit.takes_back:
        steps = [
            _step("count_stall", key),
            _step("line_up", base, member, _FRONT),
            _event(location, "waiting", "prev", ACTIVE),
            _event(location, "stalled"),
        ]
        return _move_out(job, steps, [("HDEL", key, *counters)])
    steps = [
        # The retry of release 5 ignores a priority.
        _step("rank", base, member, _FRONT if links.is_lifo else _BACK, "5"),
        _event(location, "waiting", "prev", FAILED),
    ]
    forget: Command = ("HDEL", key, "finishedOn", "processedOn", "failedReason", *counters)
    return _move_out(job, steps, [forget])


def _discard(job: Job) -> Write:
    """Return the write that deletes the keys and the index entry of a job or a schedule.

    A parent's sets of children stay as they are, so it never runs for lack of a deleted child.
    """
    location, links = details_of(job)
    delete: Command = ("DEL", *keys_of(location).values())
    if job.is_schedule:
        return _move_out(job, [], [delete])
    steps = [_event(location, "removed", "prev", location.state_key)]
    if links.in_bundle:
        steps.append(expect(links.in_bundle.awaited, "SCARD", location.key + b":dependencies"))
    return _move_out(job, steps, [delete])


def _bundle_of(job: Job) -> str | None:
    return job.bundle


def _turn(job: Job) -> int:
    place = details_of(job).links.in_bundle
    return place.turn if place else 0


class _Need(NamedTuple):
    """The parent or the scheduler that must be in the store before a job is restored."""

    key: bytes
    reads: list[Command]  # one of which gives something if it is there for this job
    check: Command
    due: int | None = None  # the score that a scheduler must have

    def skip(self, replies: Sequence[Any]) -> Skip | None:
        """Return why the job cannot come back, given the replies to `reads`, or else None."""
        if not any(replies):
            return _ALONE
        return None if self.due in (None, float(replies[0] or 0)) else _SUPERSEDED


def _need_of(location: JobLocation, record: Record) -> _Need:
    """Return what a record `needs`."""
    fields = fields_of(record)
    if record["needs"] == SCHEDULER:
        # A scheduler goes on only from the run that is due at its score.
        scheduler = JobLocation(location.base, fields["rjk"], REPEAT)
        words = (location.base + REPEAT, scheduler.member)
        due = int(location.member.rpartition(b":")[2])
        check = expect(1, "scored", *words, due, otherwise=SkipReason.HELD_BACK)
        return _Need(scheduler.key, [("ZSCORE", *words)], check, due)
    # The application may have made another flow under the parent's id, with children of its own.
    parent, key = fields["parentKey"], location.key
    reads: list[Command] = [
        ("SISMEMBER", parent + b":dependencies", key),
        ("ZSCORE", parent + b":unsuccessful", key),
    ]
    return _Need(parent, reads, expect(1, "awaited", parent, key, otherwise=SkipReason.HELD_BACK))


def _restore_schedule(location: JobLocation, record: Record) -> Write | Skip:
    """Return the write that stores an archived schedule again, unless the application has."""
    if location.state_key != REPEAT or location.score is None:
        return Skip(SkipReason.CORRUPT)
    index = location.base + REPEAT
    checks = [
        expect(b"", "ZSCORE", index, location.member, otherwise=SkipReason.PRESENT),
        _step("reserve", location.base, b""),
    ]
    template = key_commands(location.key, record["keys"][""]) if record["keys"] else []
    return Write(checks, [*template, ("ZADD", index, location.score, location.member)])


def _restore(location: JobLocation, record: Record) -> Write | Skip:
    """Return the write that stores an archived job again, in the index that it was in."""
    base, member, state_key = location.base, location.member, location.state_key
    if "" not in record["keys"] or state_key not in (*LISTS, PRIORITIZED, DELAYED, FAILED, PARENTS):
        return Skip(SkipReason.CORRUPT)
    checks = [
        expect(0, "EXISTS", location.key, otherwise=SkipReason.PRESENT),
        _step("reserve", base, member),
    ]
    commands: list[Command] = []
    for suffix in filter(record["keys"].__contains__, SUFFIXES):
        commands += key_commands(location.key + suffix.encode(), record["keys"][suffix])
    if state_key in LISTS:
        # A list is read from its back, so this keeps the order of the jobs that return.
        checks += [_step("line_up", base, member, _FRONT), _event(location, "waiting")]
    elif location.score is None:
        return Skip(SkipReason.CORRUPT)
    else:
        commands.append(("ZADD", base + state_key, location.score, member))
    if state_key == DELAYED:
        checks += _delay_steps(location)
    elif state_key == PRIORITIZED:
        checks += [_step("wake", base), _event(location, "waiting")]
    return Write(checks, commands)


def _replace(job: Job, wanted: JobLocation, record: Record, now: datetime) -> Write:
    """Return the write that stores an edited record, and moves the job if its due time changed."""
    location, fields = location_of(job), fields_of(record)
    words = [word for name in ("name", "data", "opts") for word in (name, fields[name])]
    if location.state_key == FAILED and job.reason == Verdict.NO_HANDLER:
        words += ("failedReason", UNROUTED + fields["name"])  # which keeps it quarantined
    rewrite: Command = ("HSET", location.key, *words)
    redate: Command = (*rewrite, "delay", fields.get("delay", 0))
    if wanted.state_key == DELAYED:
        due = _due_ticks(wanted)
        is_there = location.state_key == DELAYED and _due_ticks(location) == due
        has_come_due = (
            location.state_key != DELAYED and due <= now.timestamp() * 1000 * TICKS_PER_MS
        )
        if not (is_there or has_come_due):
            add = ("ZADD", location.base + DELAYED, due, location.member)
            return _move_out(job, _delay_steps(wanted), [redate, add])
    elif location.state_key == DELAYED:
        rank = _step("rank", location.base, location.member, _BACK, "")
        return _move_out(job, [rank, _event(location, "waiting", "prev", DELAYED)], [redate])
    return Write(_unchanged(job), [rewrite])


def _unchanged(job: Job) -> list[Command]:
    """Return the checks that the job's hash and location are as they were read."""
    location = location_of(job)
    checks = [expect(job.token, "digest", location.key)]
    if location.state_key not in LISTS:
        index = location.base + location.state_key
        return [*checks, expect(1, "scored", index, location.member, location.score or b"")]
    # The hash was read after the list, and a worker may have come between the two.
    unlocked = expect(0, "EXISTS", location.key + b":lock", otherwise=SkipReason.CLAIMED)
    return [*checks, unlocked, expect(0, "HEXISTS", location.key, "finishedOn")]


def _move_out(job: Job, steps: list[Command], commands: list[Command]) -> Write:
    """Return a write of these steps and commands that also takes the job out of its index."""
    location, checks = location_of(job), _unchanged(job) + steps
    index = location.base + location.state_key
    if location.state_key in LISTS:
        return Write([*checks, TAKE_OUT], commands, (index, location.member))
    return Write(checks, [("ZREM", index, location.member), *commands])


def _delay_steps(location: JobLocation) -> list[Command]:
    """Return the steps that tell workers and listeners of a delayed job."""
    due = _due_ticks(location)
    return [
        _step("wake_at", location.base, due),
        _event(location, "delayed", "delay", due // TICKS_PER_MS),
    ]


def _due_ticks(location: JobLocation) -> int:
    """Return a delayed job's score, which is its due time in ticks."""
    return int(float(location.score or b""))


def _event(location: JobLocation, name: str, *more: Word) -> Command:
    """Return the step that adds an event about the job to its queue's stream."""
    return _step("announce", location.base, name, "jobId", location.member, *more)


def _step(*words: Word) -> Command:
    """Return a call of one of STEPS, which skips the job as corrupt if it fails."""
    return expect(1, *words, otherwise=SkipReason.CORRUPT)
