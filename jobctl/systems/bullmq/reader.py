"""One read of BullMQ's jobs: the ids from each queue's indexes, and then their hashes."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, tee
from typing import Any, NamedTuple

from jobctl.backends.counting import latest
from jobctl.backends.redis import paging, text
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import from_milliseconds
from jobctl.formats.payload import NOT_JSON, VERSION_HEADER, load_json, version_of
from jobctl.model import Job, Selection, SkipReason, State, Unreadable, Verdict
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
    STATES,
    TICKS_PER_MS,
    WAIT,
    Entry,
    Namespace,
)
from jobctl.systems.bullmq.retention import Retention

_LIGHT = ("name", "data", "opts", "atm", "failedReason", "timestamp")
# A token is the digest of these.
TOKEN = (*_LIGHT, "ats", "processedOn", "finishedOn")
_DETAILED = (*TOKEN, "pb", "deid", "rjk", "parentKey")

# In the order of a job's life, so that only one which goes back can be missed.
_STAGES = ((PARENTS, DELAYED, PRIORITIZED), (WAIT, PAUSED), (ACTIVE,), (FAILED, COMPLETED))
_SORTED = (*_STAGES[0], *_STAGES[-1])
_NEVER_JOBS = {*STATES, b"meta", b"id", b"events", b"marker", b"pc", b"repeat", b"stalled-check"}
UNROUTED = b"no-handler: "  # and the job's name
_CRASHED = b"job stalled more than allowable limit"
_REFUSALS = {each.encode(): each for each in (Verdict.UNDECODABLE, Verdict.FUTURE_VERSION)}
_GONE = Unreadable(Verdict.UNDECODABLE, "an index lists the job, but its hash is gone")
_DAMAGED = Unreadable(Verdict.UNDECODABLE, "the job's hash or its options are damaged")


class Ties(NamedTuple):
    """What a change of a job must heed, besides its own hash."""

    is_lifo: bool = False
    deduplication: bytes | None = None
    throttled_until: int = 0  # where its deduplication id is held for a time, not until it ends
    scheduler: bytes | None = None
    parent: bytes | None = None


@lru_cache(maxsize=256)
def options_of(stored: bytes | None) -> dict[str, Any] | None:
    return found if isinstance(found := load_json(stored or b"{}"), dict) else None


def ties_of(fields: dict[str, Any]) -> Ties:
    options = options_of(fields.get("opts")) or {}
    terms = options["de"] if isinstance(options.get("de"), dict) else {}
    ttl = 0 if terms.get("keepLastIfActive") else _number(terms.get("ttl"))
    until = int(ttl and _number(fields.get("timestamp")) + ttl)
    deduplication, scheduler, parent = map(fields.get, ("deid", "rjk", "parentKey"))
    return Ties(bool(options.get("lifo")), deduplication, until, scheduler, parent)


class Scan:
    def __init__(
        self, space: Namespace, *, details: bool, retention: Retention | None = None
    ) -> None:
        self._space, self._server = space, space.server
        self._details, self._retention = details, retention
        self._now = space.server.now() if details else None
        self._stalled: set[bytes] = set()
        self.met = IdCounter()

    def jobs(self, selection: Selection) -> Iterator[Job]:
        if selection.ids:
            prefix = self._space.prefix
            return self.at(prefix + each.encode(errors="replace") for each in sorted(selection.ids))
        # Follow-ups are read first, since one that is made meanwhile is then in an index.
        follow_ups = self._space.follow_ups if State.BLOCKED in selection.states else []
        listed = self._having(selection.names, self._listed(selection))
        return chain(self._jobs(follow_ups), self._jobs(listed))

    def at(self, keys: Iterable[bytes]) -> Iterator[Job]:
        """The jobs with these keys, wherever they are."""
        return self._jobs(chain.from_iterable(map(self._placed, batched(keys, BATCH))))

    def missed(self, names: frozenset[str]) -> Iterator[Job]:
        """After `jobs` of every state. A job keeps its key as it moves, so this finds the rest."""
        space = self._space
        for keys in batched(space.keys(), 10 * BATCH):
            met = self.met.counts([space.job_id(key) for key in keys])
            places = filter(None, (space.split(k) for k in keys if space.job_id(k) not in met))
            others = [base + rest for base, rest in places if rest not in _NEVER_JOBS]
            rows = self._server.each("HMGET", others, "name", "timestamp")
            yield from self.at(
                key
                for key, row in zip(others, rows, strict=True)
                if row and all(row) and text(row[0]) in names
            )

    def _listed(self, selection: Selection) -> Iterator[Entry]:
        space = self._space
        wanted = {place for place, states in STATES.items() if selection.states & set(states)}
        bases = [
            base
            for base, queue in space.queues.items()
            if not selection.queues or queue.name in selection.queues
        ]
        for stage in _STAGES:
            indexes = {b + place: (b, place) for b in bases for place in stage if place in wanted}
            rounds: Iterator[dict[bytes, Any]] = (
                paging.lists(self._server, indexes, popped_left=False)
                if stage[0] in LISTS
                else paging.sorted_sets(self._server, indexes)
            )
            for pages in rounds:
                found = {}
                for index, page in pages.items():
                    base, place = indexes[index]
                    start = space.job_id(base)
                    scores = dict.fromkeys(page) if place in LISTS else page
                    for member, score in scores.items():
                        found[start + text(member)] = Entry(base, member, place, score)
                entries = [found[each] for each in self.met.fresh(list(found))]
                if stage[0] == ACTIVE:
                    self._find_stalled(entries)
                yield from entries

    def _placed(self, keys: Sequence[bytes]) -> list[Entry]:
        """A search of `wait` is slow, so an unfinished job that is nowhere else counts as there."""
        members: dict[bytes, list[bytes]] = {}
        for base, member in filter(None, map(self._space.split, keys)):
            members.setdefault(base, []).append(member)
        commands: list[Any] = []
        for base, own in members.items():
            commands += [("ZMSCORE", base + place, *own) for place in _SORTED]
            commands += [("LRANGE", base + ACTIVE, 0, -1), ("EXISTS", base + PAUSED)]
            commands += [("HMGET", base + each, "timestamp", "finishedOn") for each in own]
        replies, entries = iter(self._server.pipeline(commands)), []
        for base, own in members.items():
            scores = {place: next(replies) for place in _SORTED}
            active, line = set(next(replies) or ()), PAUSED if next(replies) else WAIT
            for at, member in enumerate(own):
                made, finished = next(replies) or (None, None)
                if place := next((p for p, found in scores.items() if found and found[at]), None):
                    entries.append(Entry(base, member, place, scores[place][at]))
                elif member in active:
                    entries.append(Entry(base, member, ACTIVE))
                elif member.startswith(b"dn:") and not made:
                    entries.append(Entry(base, member, FOLLOW_UP))
                elif made and not finished:
                    entries.append(Entry(base, member, line))
                elif made:  # it has ended since the indexes were asked, or is a leftover
                    score = self._server.call("ZSCORE", base + FAILED, member)
                    entries.append(Entry(base, member, FAILED if score else COMPLETED, score))
        self._find_stalled([each for each in entries if each.place == ACTIVE])
        return entries

    def _find_stalled(self, entries: Sequence[Entry]) -> None:
        """A job that has just ended has no lock either, so the lists are read again afterwards."""
        bases = list({each.base for each in entries})
        locks = [("EXISTS", each.key + b":lock") for each in entries]
        replies = self._server.pipeline([*locks, *(("LRANGE", b + ACTIVE, 0, -1) for b in bases)])
        lists = zip(bases, replies[len(locks) :], strict=True)
        active = {base + member for base, members in lists for member in members or ()}
        unlocked = (each.key for each, lock in zip(entries, replies, strict=False) if not lock)
        self._stalled |= active.intersection(unlocked)

    def _rows(self, entries: Iterable[Entry], fields: Sequence[str]) -> Iterator[tuple[Any, Entry]]:
        asked, answered = tee(entries)
        batches = self._server.stream("HMGET", (each.key for each in asked), *fields)
        return zip(chain.from_iterable(rows for _, rows in batches), answered, strict=True)

    def _having(self, names: frozenset[str], entries: Iterable[Entry]) -> Iterable[Entry]:
        if not names:
            return entries
        rows = self._rows(entries, ["name"])
        return (each for row, each in rows if not (row and row[0]) or text(row[0]) in names)

    def _jobs(self, entries: Iterable[Entry]) -> Iterator[Job]:
        fields, unread = _DETAILED if self._details else _LIGHT, []
        for row, entry in self._rows(entries, fields):
            if row is None or any(row):
                yield self._job(entry, row or [None] * len(fields))
            elif entry.score:
                unread.append(entry)
            if len(unread) == BATCH:
                yield from self._orphans(unread)
                unread = []
        yield from self._orphans(unread)

    def _orphans(self, entries: Sequence[Entry]) -> Iterator[Job]:
        """A job that was deleted a moment ago has left its index too."""
        scores = self._server.pipeline([("ZSCORE", e.base + e.place, e.member) for e in entries])
        for entry, score in zip(entries, scores, strict=True):
            if score:
                job = self._job(entry, [None] * len(_DETAILED))
                job.body, job.obstacle = _GONE, SkipReason.MISSING
                yield job

    def _job(self, entry: Entry, row: Sequence[Any]) -> Job:
        name, data, stored_options, attempts, error = row[:5]
        place, options, key = entry.place, options_of(stored_options), entry.key
        body = _DAMAGED if options is None or name is None else data or b"{}"
        job = Job(
            self._space.job_id(key),
            text(name) if name else None,
            version_of(body, header=options.get(VERSION_HEADER) if options else None),
            self._space.queues[entry.base].name,
            STATES[place][0],
            place.decode(),
            body,
            len(data or b"") + len(error or b""),
        )
        if error and place != COMPLETED:
            job.reason = _refusal(error, name or b"")
        if place == DELAYED and error is not None and _number(attempts):
            job.state = State.RETRYING
        elif place == FAILED and job.reason:
            job.state = State.QUARANTINED
        elif place == ACTIVE:
            job.stalled = key in self._stalled
        elif place == FOLLOW_UP:
            job.host_state = State.RUNNING
        if self._details:
            self._add_details(job, entry, row, options or {})
        return job

    def _add_details(
        self, job: Job, entry: Entry, row: Sequence[Any], options: dict[str, Any]
    ) -> None:
        fields = dict(zip(_DETAILED, row, strict=True))
        made, started = (from_milliseconds(fields[each]) for each in ("timestamp", "processedOn"))
        job.enqueued_at, job.attempts = made, int(_number(fields["atm"]))
        job.error = text(fields["failedReason"] or b"") or None
        job.token = hashlib.sha1(b"|".join([each or b"" for each in row[: len(TOKEN)]])).hexdigest()
        job.native = (entry, ties_of(fields))
        if self._retention:
            _add_expiry(job, entry, options, self._retention)
        if job.body is _DAMAGED or (fields["data"] and load_json(fields["data"]) is NOT_JSON):
            job.obstacle = SkipReason.CORRUPT  # a worker would take it and stall, for ever
        if entry.place == DELAYED:
            job.due_at = from_milliseconds(_number(entry.score) // TICKS_PER_MS)
        elif job.state is State.READY and made and self._now:
            # Nothing says when it joined the line: at the earliest, after its delay or last run.
            due = from_milliseconds(made.timestamp() * 1000 + _number(options.get("delay")))
            job.due_at = latest(due if due and due <= self._now else made, started)
        elif entry.place == ACTIVE:
            job.holder = text(fields["pb"] or b"") or None
            job.silent_since = (started or made) if job.stalled else None
        elif entry.place == FAILED:
            job.failed_at = from_milliseconds(entry.score)
            job.reason = job.reason or _ending(fields["failedReason"], job.attempts, options)


def _add_expiry(job: Job, entry: Entry, options: dict[str, Any], retention: Retention) -> None:
    retention.see(entry.base, options)
    if entry.place == FAILED:
        job.expires_at = retention.expires_at(entry.base, _number(entry.score))


def _refusal(error: bytes, name: bytes) -> str | None:
    """BullMQ routes by queue alone, so only the processor's own error can say this."""
    if error == UNROUTED + name:
        return Verdict.NO_HANDLER
    return _REFUSALS.get(error[:20].partition(b":")[0])


def _ending(error: bytes | None, attempts: int, options: dict[str, Any]) -> str:
    if error == _CRASHED:
        return "crashed"
    return "unrecoverable" if attempts < _number(options.get("attempts")) else "exhausted"


def _number(value: Any) -> float:
    """0 for what is absent or damaged."""
    with suppress(ValueError, TypeError, OverflowError):
        if value and 0 < (number := float(value)) < 2**63:
            return number
    return 0
