"""Celery behind the Store protocol."""

import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from os import fsdecode
from typing import Any

from jobctl.backends.counting import tally
from jobctl.backends.redis.ledger import GuardLedger
from jobctl.backends.redis.legacy import RedisServer, RedisStore
from jobctl.backends.redis.records import to_plain
from jobctl.backends.store import BlindSpot, Finding, Options, Preview, Store, Traits
from jobctl.batches import BATCH
from jobctl.formats.text import valid_unicode
from jobctl.model import (
    PARKED,
    Count,
    Destination,
    Edit,
    Entry,
    Job,
    Record,
    Schedule,
    Selection,
    Skip,
    State,
    Traffic,
)
from jobctl.systems.celery import moves
from jobctl.systems.celery.beside import Dropped, find_dropped, read_redbeat
from jobctl.systems.celery.layout import Layout, Settings, prefixes
from jobctl.systems.celery.messages import read_message
from jobctl.systems.celery.parked import read_parked
from jobctl.systems.celery.reading import IN_CHORD, Reading
from jobctl.systems.celery.workers import Answers, ask_workers
from jobctl.values import counted, spoken

_INSTALL = "Add jobctl.guards.celery.install(app) to the application."
_ASK = "Add --ask-workers to drain-status, or --ignore running."
_BEAT = BlindSpot(
    "other",
    "Beat's schedules, unless the app is a --registry, and RedBeat's in another database, unless "
    "redbeat_redis_url is set under [celery].",
)
_RESULTS_FRESH_FOR = 20.0  # seconds
_SHOWN_FIELDS = ("root_id", "parent_id", "group", "origin", "expires")
_SHOWN_NAMES = 10


class CeleryStore(RedisStore):
    def __init__(self, layout: Layout, namespace: str, *, asks_workers: bool) -> None:
        self._layout, self._asks_workers = layout, asks_workers
        self._ledger = self.ledger = GuardLedger(layout.server.server, layout.prefix)
        self._last_read: Reading | None = None
        self._answers: Answers | None = None
        self._draining: frozenset[str] = frozenset()
        self._saw_claims = False
        self._results: tuple[float, Dropped] | None = None
        # A message in flight has no key of its own, so the latest are kept for `dump`.
        self._latest: OrderedDict[str, bytes] = OrderedDict()
        traits = Traits(
            system="celery",
            namespace=namespace,
            runs_after_requeue="one run, plus any retries that it had left",
            can_reset_attempts=True,
            drain_passes=3,
            internal_names=("celery.",),
            refuses_writes=layout.server.refuses_writes(namespace, runs_on_cluster=False),
        )
        super().__init__(layout.server, traits, layout.parked, moves.REQUEUE_COMMANDS)

    def _read(self, selection: Selection) -> Reading:
        self._last_read = Reading(self._layout, selection, self._ask)
        return self._last_read

    def _ask(self) -> list[dict[str, Any]]:
        self._answers = ask_workers(self._layout) if self._asks_workers else None
        return self._answers.running if self._answers else []

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        for found in self._read(selection).found():
            if found.stored is not None:
                self._latest[found.identity] = found.stored
                if len(self._latest) > BATCH:
                    self._latest.popitem(last=False)
            yield found.job

    def count(self, selection: Selection, *, timed: bool) -> list[Count]:
        if not timed:
            return self._read(selection).counts()
        reading = self._read(selection)
        counts = tally(each.job for each in reading.found())
        if State.FINISHED in selection.states:
            if not any(each.wire_name for each in counts):
                counts += tally(reading.on_the_move())
            # A task that was dropped a moment ago shows that producers still send its name.
            self._draining, dropped = selection.names, self._dropped()
            self._saw_claims = any(each.state is State.RUNNING for each in counts)
            for name in selection.names & dropped.by_name.keys():
                count = Count(name, None, State.FINISHED, dropped.by_name[name])
                count.last_enqueued_at = dropped.last_at.get(name)
                counts.append(count)
        return counts

    def entries(self, selection: Selection) -> Iterator[list[Entry]]:
        return self._read(selection).entries()

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        if not (ids := [job.id for job in jobs]):
            return {}
        # A job leaves the followed ones in the step that parks it, so they are read first.
        keys = (self._layout.followed, self._layout.parked)
        followed, parked = self.server.pipeline([("HMGET", key, *ids) for key in keys])
        states = {
            job_id: State.RETRYING if mark == b"retrying" else State.READY
            for job_id, mark in zip(ids, followed or (), strict=False)
            if mark
        }
        for job_id, record in zip(ids, parked or (), strict=False):
            if record:
                parking = read_parked(record)[0]
                states[job_id] = parking.state if parking else State.FAILED
        return states

    def schedules(self) -> list[Schedule]:
        return read_redbeat(self.server, self._layout.settings.redbeat_redis_url)

    def traffic(self) -> list[Traffic]:
        return self._ledger.traffic()

    def _dropped(self) -> Dropped:
        if not self._results or time.monotonic() > self._results[0]:
            dropped = find_dropped(self.server, self._layout.settings.result_backend)
            self._results = time.monotonic() + _RESULTS_FRESH_FOR, dropped
        return self._results[1]

    def blind_spots(self) -> list[BlindSpot]:
        spots = self.late_spots()
        return [each for each in spots if each.hides != "other" and not self._asks_workers]

    def late_spots(self) -> list[BlindSpot]:
        spots = [*super().blind_spots(), *self._running_spots()]
        if not (self._ledger.last_worker() or self.server.call("EXISTS", self._layout.parked)):
            keeps_nothing = "Without jobctl's guard, Celery keeps nothing of a task that fails."
            spots.append(BlindSpot("parked", f"{keeps_nothing} {self._losses()}", _INSTALL))
        for name in sorted(self._draining):
            if number := self._dropped().by_name[name]:
                last = self._dropped().last_at.get(name)
                when = f", the last {spoken(self.now() - last)} ago" if last else ""
                what = (
                    f"{counted(number, 'task')} named {name} that workers dropped as unregistered"
                )
                spots.append(BlindSpot("other", f"{what}{when}.", "They cannot be requeued."))
        if self._saw_claims:
            what = "Whether claimed jobs have started: --ignore running leaves out all of them."
            spots.append(BlindSpot("other", what))
        if self._last_read and self._last_read.saw_sealed:
            spots.append(BlindSpot("other", "The chains of messages that jobctl cannot open."))
        return [*spots, _BEAT]

    def _running_spots(self) -> Iterator[BlindSpot]:
        if self._answers is None:
            yield BlindSpot("running", "A running Celery task is in no Redis key.", _ASK)
            return
        if self._answers.doubt:
            yield BlindSpot("running", self._answers.doubt, "Try again, or add --ignore running.")
        running = self._answers.running
        if untold := sum(
            "envelope" not in each and bool(each.get("acknowledged")) for each in running
        ):
            what = (
                f"{counted(untold, 'task')} running without the guard, whose workers do not tell "
                "what is chained after them."
            )
            remedy = "If this name is never a step or a callback, add --ignore running."
            yield BlindSpot("running", what, remedy)

    def _losses(self) -> str:
        dropped = self._dropped()
        if dropped.by_name:
            top = dropped.by_name.most_common(_SHOWN_NAMES)
            names = ", ".join(f"{name} ({number:,})" for name, number in top)
            total = counted(dropped.by_name.total(), "task")
            seen = f"Results show {total} dropped as unregistered: {names}."
            return f"{seen} {dropped.shortfall or ''}".strip()
        if dropped.saw_results or self._layout.settings.result_backend:
            return dropped.shortfall or "Results show no task dropped as unregistered."
        return "To count dropped tasks, set result_backend under [celery] to its Redis URL."

    def describe(self, job: Job) -> dict[str, Any]:
        raw, details = self._latest.get(job.token), {}
        if (
            record := self.server.call("HGET", self._layout.parked, job.id)
            if job.state in PARKED
            else None
        ):
            parking, raw = read_parked(record)
            if parking and parking.traceback:
                details["traceback"] = parking.traceback
        if raw is None:
            return details
        message = read_message(raw, is_claimed=job.native_state == "unacked")
        shown = {name: message.fields.get(name) for name in _SHOWN_FIELDS}
        shown["priority"] = message.properties.get("priority")
        shown["followed_by"] = ", ".join(step.name for step in message.steps()) or None
        details |= {
            name: valid_unicode(value) for name, value in shown.items() if value is not None
        }
        # argsrepr repeats the payload, and an application's own headers may too.
        return {**details, "private": {"headers": dict(message.headers)}}

    def examine(self) -> list[Finding]:
        layout, findings = self._layout, super().examine()
        queues = {*layout.bound_lists.values(), *map(layout.queue_of, layout.lists())}
        findings.append(Finding("queues", "ok", f"Found {', '.join(sorted(queues)) or 'none'}."))
        return [*findings, self._ledger.examine(_INSTALL)]

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        if edit.to is not Destination.QUEUE:
            return Preview({})
        notes = []
        for state in {job.state for job in jobs if job.token.endswith(IN_CHORD)}:
            notes.append(
                "A dead member of a chord has already failed it, so the chord's body will not run."
                if state is State.DEAD
                else "A chord's body runs only while its other results last (result_expires)."
            )
        return Preview({}, notes)

    def requeue(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        return moves.requeue(self._layout, jobs, reset_attempts=reset_attempts)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        records = moves.dump_parked(self._layout, [job for job in jobs if job.state in PARKED])
        live = {job.token: job.id for job in jobs if job.state not in PARKED}
        stored = {token: self._latest[token] for token in live if token in self._latest}
        if missing := frozenset(live[token] for token in live.keys() - stored.keys()):
            again = Reading(self._layout, Selection(ids=missing), list).found()
            stored |= {each.identity: each.stored for each in again if each.stored is not None}
        return records | {
            job_id: {"message": to_plain(stored[token])}
            for token, job_id in live.items()
            if token in stored
        }

    def discard(self, jobs: Sequence[Job]) -> Mapping[str, Skip]:
        return moves.discard(self._layout, jobs)

    def restore(self, records: Mapping[str, Record]) -> Mapping[str, Skip]:
        return moves.restore(self._layout, records)


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    server = RedisServer(server)
    settings = Settings.read(options.table)
    found = sorted(map(fsdecode, prefixes(server)))
    wanted = settings.global_keyprefix if namespace is None else namespace
    if wanted is not None:
        # People also type the prefix without the colon that ends it.
        found = [each for each in (wanted, f"{wanted}:") if each in found][:1]
    return [each for each in found if Layout(server, each, settings).holds_celery()]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    server = RedisServer(server)
    layout = Layout(server, namespace, Settings.read(options.table))
    return CeleryStore(layout, namespace, asks_workers=options.ask_workers)
