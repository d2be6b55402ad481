"""BullMQ behind the Store protocol."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from itertools import chain
from os import fsdecode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import RedisServer, RedisStore, Write, paging, pairs, spellings, text
from jobctl.backends.shared_messages import paused_finding, paused_note
from jobctl.backends.store import Finding, Options, Preview, Store, Traits
from jobctl.common.disk_collections import IdCounter
from jobctl.common.option_values import format_duration, stated_retention
from jobctl.errors import JobctlError
from jobctl.formats.guard_records import from_milliseconds, storable
from jobctl.formats.payload import VERSION_HEADER, load_json, version_of
from jobctl.model import (
    Action,
    Call,
    Dropped,
    Edit,
    Job,
    Payload,
    Record,
    Repair,
    Schedule,
    Selection,
    SkipReason,
    State,
)
from jobctl.systems.bullmq import dependencies, evidence, records, writes
from jobctl.systems.bullmq.keys import EVENT_LIMIT, Entry, Namespace
from jobctl.systems.bullmq.old_queues import old_queues
from jobctl.systems.bullmq.reader import Scan, Ties, options_of, ties_of
from jobctl.systems.bullmq.retention import Retention

_NEWEST_RELEASE = 6
_TOO_OLD = "These queues are in use by BullMQ 4 or earlier. Changes need BullMQ 5 or 6."
_IN_OLD_QUEUE = dependencies.Refusal(
    SkipReason.UNSUPPORTED, "its queue is in use by BullMQ 4 or earlier; changes need BullMQ 5 or 6"
)
_UNROUTED = Gap(
    Unseen.UNROUTED_JOBS,
    "BullMQ gives a job of any name to its queue's processor, which may complete it unrun.",
    "Give --registry, so that such jobs are found.",
)
_SHOWN = {"priority": b"priority", "starts": b"ats", "stalls": b"stc", "parent": b"parentKey"}
# Applications make these from payload values.
_PRIVATE = {"options": b"opts", "deduplication_id": b"deid", "progress": b"progress"}


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    if namespace is not None:
        return [name for name in spellings(namespace) if Namespace(server, name).queues][:1]
    metas = [key for key in server.keyspace.search(rb":meta$") if key.count(b":") > 1]
    marked = zip(metas, server.each("HEXISTS", metas, EVENT_LIMIT), strict=True)
    return sorted({fsdecode(key.rsplit(b":", 2)[0]) for key, is_queue in marked if is_queue})


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    return BullMQStore(server, namespace, stated_retention(options.table, "bullmq"))


class BullMQStore(RedisStore):
    def __init__(self, server: RedisServer, namespace: str, retention: timedelta | None) -> None:
        self._space, self._retention = Namespace(server, namespace), retention
        self._claimed = IdCounter()  # the deduplication ids that a plan will take
        self._newer = _newer_release({each.release for each in self._space.queues.values()})
        self._rules = Retention(self._space, retention)
        self._old_queues = old_queues(self._space)
        refusal = server.refuses_writes(namespace, runs_on_cluster=True)
        if self._old_queues and self._old_queues == self._space.queues.keys():
            refusal = refusal or _TOO_OLD
        traits = Traits(
            "bullmq",
            namespace,
            runs_after_requeue="the attempts that it had left, and at least one run",
            can_reset_attempts=True,
            reclaims=True,
            retries_unrouted=True,
            repairs=frozenset(Repair) - {Repair.QUEUE},
            refuses_writes=refusal or (self._newer and f"{self._newer} Upgrade jobctl."),
        )
        key = min(self._space.queues, default=self._space.prefix) + b"meta"
        super().__init__(server, traits, key, writes.REQUEUE_COMMANDS)

    def renew(self) -> None:
        super().renew()
        self._space.look()
        self._rules = Retention(self._space, self._retention)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        return Scan(self._space, details=details, retention=self._rules).jobs(selection)

    def search(self, names: frozenset[str]) -> Evidence:
        reading = Scan(self._space, details=True)
        counts = tally(reading.jobs(Selection(names=names, states=frozenset(State))))
        counts += tally(reading.missed(names))
        gone, gaps = evidence.read_events(self._space, names, counts, reading.met)
        if self._newer:
            gaps = [Gap(Unseen.QUEUES, self._newer, "Upgrade jobctl."), *gaps]
        return Evidence([*counts, *gone], gaps)

    def fleet(self) -> Fleet:
        return evidence.fleet(self._space)

    def dropped(self, since: datetime) -> list[Dropped] | None:
        """A worker's `removeOnFail` is not stored, and neither is what it deletes."""
        return None

    def schedules(self) -> list[Schedule]:
        queues = {base + b"repeat": each.name for base, each in self._space.queues.items()}
        pages = chain.from_iterable(map(dict.items, paging.sorted_sets(self.server, queues)))
        listed = sorted((key, *each) for key, page in pages for each in page.items())
        keys = [key + b":" + member for key, member, _ in listed]
        rows = self.server.each("HMGET", keys, "name", "data", "opts", "pattern", "every", "ic")
        found = []
        for (key, member, score), row in zip(listed, rows, strict=True):
            name, data, options, pattern, every, is_scheduler = row or [None] * 6
            # An older repeatable job has its data in its next run alone, and maybe no hash.
            body = (data or b"{}") if is_scheduler else None
            header = (options_of(options) or {}).get(VERSION_HEADER)
            found.append(
                Schedule(
                    f"{queues[key]}:{text(member)}",
                    text(name or member.partition(b":")[0]),
                    version_of(body, header=header) if body else None,
                    queues[key],
                    f"every {text(every)} ms" if every else pattern and text(pattern),
                    from_milliseconds(score),
                    body,
                )
            )
        return found

    def standing_gaps(self) -> list[Gap]:
        return [*super().standing_gaps(), _UNROUTED]

    def describe(self, job: Job) -> dict[str, Any]:
        fields = pairs(self.server.call("HGETALL", job.native[0].key))
        details: dict[str, Any] = {k: text(fields[f]) for k, f in _SHOWN.items() if f in fields}
        details["private"] = {k: text(fields[f]) for k, f in _PRIVATE.items() if f in fields}
        if isinstance(stacks := load_json(fields.get(b"stacktrace", b"")), list) and stacks:
            details["traceback"] = storable(str(stacks[-1]))
        return details

    def examine(self) -> list[Finding]:
        if self._retention:
            kept = Finding(
                "retention", "ok", f"Failed jobs stay for {format_duration(self._retention)}."
            )
        else:
            assumed = (
                "Failed jobs are assumed to stay, unless a job in their queue has removeOnFail."
            )
            fix = "If the workers' removeOnFail has an age, set retention under [bullmq]."
            kept = Finding("retention", "note", assumed, fix)
        paused = (each.name for each in self._space.queues.values() if each.is_paused)
        return [*super().examine(), kept, *(paused_finding(name, "BullMQ") for name in paused)]

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        found = Scan(self._space, details=False).at(job.native[0].key for job in jobs)
        return {job.id: job.state for job in found if job.state is not State.FINISHED}

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        settled = self._settled(jobs, edit)
        for job_id, each in settled.items():
            made = each.commands if isinstance(each, Write) else ()
            claims = [repr(command[1]) for command in made if command[0] == "SET"]
            if claims and not self._claimed.fresh(claims):
                settled[job_id] = dependencies.TWIN
        refusals = {
            key: each for key, each in settled.items() if isinstance(each, dependencies.Refusal)
        }
        paused = {each.name for each in self._space.queues.values() if each.is_paused}
        waiting = {job.queue for job in jobs if edit.to is Action.QUEUE}
        return Preview(
            {job_id: each.skip for job_id, each in refusals.items()},
            [paused_note(name) for name in sorted(paused) if name in waiting],
            {job_id: each.why for job_id, each in refusals.items()},
        )

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        settled, now = self._settled(jobs, edit), self.now()

        def plan(job: Job) -> Write | SkipReason:
            if isinstance(tied := settled[job.id], dependencies.Refusal):
                return tied.skip
            if isinstance(own := self._write(job, edit, now), SkipReason):
                return own
            # The first check says best why a job is skipped, and the last may take it off a list.
            checks = [own.checks[0], *tied.checks, *own.checks[1:]]
            return Write(checks, [*own.commands, *tied.commands], own.entry)

        return self.write_each(jobs, plan, writes.STEPS)

    def _write(self, job: Job, edit: Edit, now: datetime) -> Write | SkipReason:
        if edit.to is Action.QUEUE:
            return writes.requeue(job, edit)
        if edit.to is Action.DELETE:
            return writes.discard(job)
        record = job.record or {}
        entry = records.entry_of(self._space, record)
        if edit.to is Action.RESTORE:
            return writes.restore(entry, record)
        return writes.replace(job, entry, record, now)

    def _settled(self, jobs: Sequence[Job], edit: Edit) -> dict[str, Write | dependencies.Refusal]:
        """A job whose record is damaged is left out."""
        tied: dict[str, tuple[Entry, Ties]] = {}
        for job in jobs:
            if edit.to is not Action.RESTORE:
                tied[job.id] = job.native
                continue
            with suppress(ValueError, TypeError, KeyError):
                record = job.record or {}
                fields = records.fields_of(record)
                tied[job.id] = (records.entry_of(self._space, record), ties_of(fields))
        settled = dict(
            zip(tied, dependencies.settle(self.server, list(tied.values()), edit), strict=True)
        )
        too_old = [job_id for job_id, (entry, _) in tied.items() if entry.base in self._old_queues]
        return settled | dict.fromkeys(too_old, _IN_OLD_QUEUE)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return records.dump(self._space, jobs)

    def payload_of(self, record: Record) -> Call:
        return records.payload_of(record)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return records.revised(record, edit, payload, self._planned_at)

    @cached_property
    def _planned_at(self) -> datetime:
        return self.now()


def _newer_release(releases: set[str]) -> str | None:
    """As a sentence, if one of these is newer than jobctl knows."""
    for release in sorted(releases):
        if release.startswith("bullmq-pro:"):
            raise JobctlError("jobctl does not support BullMQ Pro, whose groups it cannot read.")
        if (found := re.match(r"bullmq:(\d{1,4})\.", release)) and int(found[1]) > _NEWEST_RELEASE:
            return f"A queue is in use by BullMQ {found[1]}, which is newer than jobctl knows."
    return None
