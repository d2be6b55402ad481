"""Scans BullMQ's jobs: the ids from each queue's indexes, and then their hashes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import Any

from jobctl.backends.counting import latest
from jobctl.backends.redis import Command, paging, text
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import from_milliseconds
from jobctl.formats.payload import NOT_JSON, VERSION_HEADER, load_json, version_of
from jobctl.model import Job, Selection, SkipReason, State, Unreadable, Verdict
from jobctl.systems.bullmq.failures import dead_reason, quarantine_reason
from jobctl.systems.bullmq.flows import find_stuck
from jobctl.systems.bullmq.job_format import (
    BASIC_FIELDS,
    DETAIL_FIELDS,
    JobDetails,
    links_of,
    options_of,
    read_number,
    token_of,
)
from jobctl.systems.bullmq.keys import (
    ACTIVE,
    COMPLETED,
    DELAYED,
    FAILED,
    FOLLOW_UP,
    LISTS,
    PARENTS,
    PAUSED,
    PRIORITIZED,
    QUEUE_KEYS,
    STATES,
    TICKS_PER_MS,
    WAIT,
    JobLocation,
    Namespace,
)
from jobctl.systems.bullmq.retention import Retention

# In the order of a job's life, so that only one which goes back can be missed.
_STAGES = ((PARENTS, DELAYED, PRIORITIZED), (WAIT, PAUSED), (ACTIVE,), (FAILED, COMPLETED))
_SORTED = (*_STAGES[0], *_STAGES[-1])
_GONE = Unreadable(Verdict.UNDECODABLE, "an index lists the job, but its hash is gone")
_DAMAGED = Unreadable(Verdict.UNDECODABLE, "the job's hash or its options are damaged")


class Scan:
    """One read of the selected jobs."""

    def __init__(
        self, space: Namespace, *, details: bool, retention: Retention | None = None
    ) -> None:
        self._space, self._server = space, space.server
        self._details, self._retention = details, retention
        self._now = space.server.now() if details else None
        self._stalled: set[bytes] = set()
        self._stuck: dict[bytes, str] = {}
        self.seen_ids = IdCounter()

    def jobs(self, selection: Selection) -> Iterator[Job]:
        """Return the jobs that the selection may match."""
        if selection.ids:
            prefix = self._space.prefix
            return self.jobs_at(
                prefix + each.encode(errors="replace") for each in sorted(selection.ids)
            )
        # Follow-ups are read first, since one that is created meanwhile is then in an index.
        follow_ups = self._space.follow_ups if State.BLOCKED in selection.states else []
        listed = self._with_names(selection.names, self._indexed_locations(selection))
        return chain(self._jobs(follow_ups), self._jobs(listed))

    def jobs_at(self, keys: Iterable[bytes]) -> Iterator[Job]:
        """Return the jobs with these keys, whichever index they are in."""
        return self._jobs(chain.from_iterable(map(self._locate, batched(keys, BATCH))))

    def missed(self, names: frozenset[str]) -> Iterator[Job]:
        """Yield the jobs of these names that `jobs`, run for every state, missed as they moved.

        A job keeps its key as it moves between indexes, so the keys that were not seen show them.
        """
        space = self._space
        for keys in batched(space.keys(), 10 * BATCH):
            seen_ids = self.seen_ids.counts([space.job_id(key) for key in keys])
            places = filter(None, (space.split(k) for k in keys if space.job_id(k) not in seen_ids))
            others = [base + rest for base, rest in places if rest not in QUEUE_KEYS]
            rows = self._server.each("HMGET", others, "name", "timestamp")
            yield from self.jobs_at(
                key
                for key, row in zip(others, rows, strict=True)
                if row and all(row) and text(row[0]) in names
            )

    def _indexed_locations(self, selection: Selection) -> Iterator[JobLocation]:
        """Yield the location of each job in the selected queues' indexes, once."""
        space = self._space
        wanted = {
            state_key for state_key, states in STATES.items() if selection.states & set(states)
        }
        bases = [
            base
            for base, queue in space.queues.items()
            if not selection.queues or queue.name in selection.queues
        ]
        for stage in _STAGES:
            indexes = {
                b + state_key: (b, state_key)
                for b in bases
                for state_key in stage
                if state_key in wanted
            }
            rounds: Iterator[dict[bytes, Any]] = (
                paging.lists(self._server, indexes, popped_left=False)
                if stage[0] in LISTS
                else paging.sorted_sets(self._server, indexes)
            )
            for pages in rounds:
                found = {}
                for index, page in pages.items():
                    base, state_key = indexes[index]
                    start = space.job_id(base)
                    scores = dict.fromkeys(page) if state_key in LISTS else page
                    for member, score in scores.items():
                        found[start + text(member)] = JobLocation(base, member, state_key, score)
                locations = [found[each] for each in self.seen_ids.fresh(list(found))]
                if stage[0] == ACTIVE:
                    self._find_stalled(locations)
                self._find_stuck(locations)
                yield from locations

    def _locate(self, keys: Sequence[bytes]) -> list[JobLocation]:
        """Return the locations of the jobs with these keys.

        A search of `wait` is slow, so an unfinished job that is nowhere else counts as there.
        """
        members: dict[bytes, list[bytes]] = {}
        for base, member in filter(None, map(self._space.split, keys)):
            members.setdefault(base, []).append(member)
        commands = [read for base, own in members.items() for read in _location_reads(base, own)]
        replies, locations = iter(self._server.pipeline(commands)), []
        for base, own in members.items():
            scores = {state_key: next(replies) for state_key in _SORTED}
            active, waiting_list = set(next(replies) or ()), PAUSED if next(replies) else WAIT
            for at, member in enumerate(own):
                created, finished = next(replies) or (None, None)
                if index := next((k for k, found in scores.items() if found and found[at]), None):
                    locations.append(JobLocation(base, member, index, scores[index][at]))
                elif member in active:
                    locations.append(JobLocation(base, member, ACTIVE))
                elif created:
                    locations.append(self._unindexed(base, member, waiting_list, finished))
                elif member.startswith(b"dn:"):
                    locations.append(JobLocation(base, member, FOLLOW_UP))
        self._find_stalled([each for each in locations if each.state_key == ACTIVE])
        self._find_stuck(locations)
        return locations

    def _unindexed(
        self, base: bytes, member: bytes, waiting_list: bytes, finished: bytes | None
    ) -> JobLocation:
        """Return the location of a job that has a hash, but was in none of the searched indexes."""
        if not finished:
            return JobLocation(base, member, waiting_list)
        # It has ended since the indexes were read, or is a leftover.
        score = self._server.call("ZSCORE", base + FAILED, member)
        return JobLocation(base, member, FAILED if score else COMPLETED, score)

    def _find_stalled(self, locations: Sequence[JobLocation]) -> None:
        """Note which of these active jobs have no lock.

        A job that has just ended has no lock either, so the lists are read again afterwards.
        """
        bases = list({each.base for each in locations})
        locks = [("EXISTS", each.key + b":lock") for each in locations]
        replies = self._server.pipeline([*locks, *(("LRANGE", b + ACTIVE, 0, -1) for b in bases)])
        lists = zip(bases, replies[len(locks) :], strict=True)
        active = {base + member for base, members in lists for member in members or ()}
        unlocked = (each.key for each, lock in zip(locations, replies, strict=False) if not lock)
        self._stalled |= active.intersection(unlocked)

    def _find_stuck(self, locations: Sequence[JobLocation]) -> None:
        """Note which of these jobs wait for a child that will not complete. It is a detail."""
        if self._details:
            parents = [each.key for each in locations if each.state_key == PARENTS]
            stuck = find_stuck(self._space, parents)
            self._stuck |= {key: stuck[key] for key in parents if key in stuck}

    def _rows(
        self, locations: Iterable[JobLocation], fields: Sequence[str]
    ) -> Iterator[tuple[Any, JobLocation]]:
        """Return these fields of each job's hash, paired with its location."""
        asked, answered = tee(locations)
        batches = self._server.stream("HMGET", (each.key for each in asked), *fields)
        return zip(chain.from_iterable(rows for _, rows in batches), answered, strict=True)

    def _with_names(
        self, names: frozenset[str], locations: Iterable[JobLocation]
    ) -> Iterable[JobLocation]:
        """Return the locations of the jobs that have one of the names, or no readable name."""
        if not names:
            return locations
        rows = self._rows(locations, ["name"])
        return (each for row, each in rows if not (row and row[0]) or text(row[0]) in names)

    def _jobs(self, locations: Iterable[JobLocation]) -> Iterator[Job]:
        """Yield the job at each location, from its hash."""
        fields, unread = DETAIL_FIELDS if self._details else BASIC_FIELDS, []
        for row, location in self._rows(locations, fields):
            if row is None or any(row):
                yield self._job(location, row or [None] * len(fields))
            elif location.score:
                unread.append(location)
            if len(unread) == BATCH:
                yield from self._orphans(unread)
                unread = []
        yield from self._orphans(unread)

    def _orphans(self, locations: Sequence[JobLocation]) -> Iterator[Job]:
        """Yield a job for each index entry whose hash is gone.

        The index is read again, since a job that was just deleted has left that too.
        """
        scores = self._server.pipeline(
            [("ZSCORE", e.base + e.state_key, e.member) for e in locations]
        )
        for location, score in zip(locations, scores, strict=True):
            if score:
                job = self._job(location, [None] * len(DETAIL_FIELDS))
                job.body, job.obstacle = _GONE, SkipReason.MISSING
                yield job

    def _job(self, location: JobLocation, row: Sequence[Any]) -> Job:
        """Return the job for one row of hash fields."""
        name, data, stored_options, attempts, old_attempts, error = row[:6]
        state_key, options, key = location.state_key, options_of(stored_options), location.key
        body = _DAMAGED if options is None or name is None else data or b"{}"
        job = Job(
            self._space.job_id(key),
            text(name) if name else None,
            version_of(body, header=options.get(VERSION_HEADER) if options else None),
            self._space.queues[location.base].name,
            STATES[state_key][0],
            state_key.decode(),
            body,
            len(data or b"") + len(error or b""),
        )
        if error is not None and state_key != COMPLETED:
            _add_failure(job, location, error, name or b"", old_attempts or attempts)
        if state_key == ACTIVE:
            job.stalled = key in self._stalled
        elif state_key == FOLLOW_UP:
            job.host_state = State.RUNNING
        if self._details:
            self._add_details(job, location, row, options or {})
        return job

    def _add_details(
        self, job: Job, location: JobLocation, row: Sequence[Any], options: dict[str, Any]
    ) -> None:
        """Fill in the job's times, attempts, error, token and obstacle."""
        fields = dict(zip(DETAIL_FIELDS, row, strict=True))
        job.enqueued_at = from_milliseconds(fields["timestamp"])
        job.attempts = int(read_number(fields["attemptsMade"] or fields["atm"]))
        job.error = text(fields["failedReason"] or b"") or None
        job.token = token_of(row)
        job.native = JobDetails(location, links_of(fields))
        if self._retention:
            _add_expiry(job, location, options, self._retention)
        if job.body is _DAMAGED or (fields["data"] and load_json(fields["data"]) is NOT_JSON):
            job.obstacle = SkipReason.CORRUPT  # a worker would take it and stall, for ever
        self._add_state_details(job, location, fields, options)

    def _add_state_details(
        self, job: Job, location: JobLocation, fields: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """Fill in what depends on the job's state: its due time, its holder or its failure."""
        created, started = job.enqueued_at, from_milliseconds(fields["processedOn"])
        if location.state_key == DELAYED:
            job.due_at = from_milliseconds(read_number(location.score) // TICKS_PER_MS)
        elif job.state is State.READY and created and self._now:
            # Nothing says when it joined the queue: at the earliest, after its delay or last run.
            due = from_milliseconds(created.timestamp() * 1000 + read_number(options.get("delay")))
            job.due_at = latest(due if due and due <= self._now else created, started)
        elif location.state_key == ACTIVE:
            job.started_at = started
            job.holder = text(fields["pb"] or b"") or None
            job.silent_since = (started or created) if job.stalled else None
        elif location.state_key == PARENTS:
            job.stuck = self._stuck.pop(location.key, None)
        elif location.state_key == FAILED:
            job.failed_at = from_milliseconds(location.score)
            job.reason = job.reason or dead_reason(
                fields["failedReason"], job.attempts or 0, options
            )


def _location_reads(base: bytes, members: Sequence[bytes]) -> list[Command]:
    """Return the reads that show which index of a queue holds each of these jobs."""
    reads: list[Command] = [("ZMSCORE", base + state_key, *members) for state_key in _SORTED]
    reads += [("LRANGE", base + ACTIVE, 0, -1), ("EXISTS", base + PAUSED)]
    return reads + [("HMGET", base + each, "timestamp", "finishedOn") for each in members]


def _add_failure(
    job: Job, location: JobLocation, error: bytes, name: bytes, attempts: bytes | None
) -> None:
    """Set the reason and the state that follow from the job's last error."""
    job.reason = quarantine_reason(error, name)
    if location.state_key == DELAYED and read_number(attempts):
        job.state = State.RETRYING
    elif location.state_key == FAILED and job.reason:
        job.state = State.QUARANTINED


def _add_expiry(
    job: Job, location: JobLocation, options: dict[str, Any], retention: Retention
) -> None:
    """Note the job's `removeOnFail` rule, and set when a failed job may be deleted."""
    retention.note_rule(location.base, options)
    if location.state_key == FAILED:
        job.expires_at = retention.expires_at(location.base, read_number(location.score))
