"""Dramatiq behind the Store protocol."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from os import fsdecode
from typing import Any

from jobctl.backends.redis import RedisServer, RedisStore, landmark, spellings, text
from jobctl.backends.redis.ledger import GuardLedger
from jobctl.backends.store import BlindSpot, Finding, Options, Record, Store, Traits
from jobctl.formats.guard import from_milliseconds
from jobctl.model import Count, Entry, Job, Selection, Skip, State, Traffic, Unreadable
from jobctl.systems.dramatiq import messages, moves
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, READY, Keys
from jobctl.systems.dramatiq.parkings import parking_of
from jobctl.systems.dramatiq.reading import Place, Reading, Source
from jobctl.systems.dramatiq.survey import Survey
from jobctl.systems.dramatiq.tracking import Tracker
from jobctl.values import counted, duration, known_keys, spoken

_HEARTBEATS = landmark(rb":__heartbeats__$")
_DEFAULT_TTL = timedelta(days=7)
_INSTALL = "Call jobctl.guards.dramatiq.install(broker) in workers and producers."
_SHOWN_OPTIONS = ("max_retries", "max_age", "time_limit", "min_backoff", "max_backoff")
_BLIND_SPOTS = (
    BlindSpot(
        "causes",
        "Dramatiq does not record why it gave up on a message that it never retried.",
        f"{_INSTALL} Or give --registry for a verdict.",
    ),
    BlindSpot("other", "Callbacks that are set on an actor, and schedulers such as APScheduler."),
)


class DramatiqStore(RedisStore):
    def __init__(self, server: RedisServer, namespace: str, ttl: timedelta | None) -> None:
        self._keys = Keys(namespace)
        self._source = Source(server, self._keys, Survey(), _DEFAULT_TTL if ttl is None else ttl)
        self._ledger = GuardLedger(server, self._keys.prefix)
        self._tracker = Tracker(self._source)
        traits = Traits(
            system="dramatiq",
            namespace=namespace,
            runs_after_requeue="one run, plus any retries that it had left",
            expiry_assumed=ttl is None,
            drain_passes=3,
            refuses_writes=server.refuses_writes(namespace, runs_on_cluster=True),
        )
        super().__init__(server, traits, self._keys.heartbeats, moves.REQUEUE_COMMANDS)

    def _read(self, selection: Selection) -> Reading:
        self._ledger.last_worker()  # refuses a newer format
        return Reading(self._source, selection)

    def jobs(self, selection: Selection) -> Iterator[Job]:
        return self._read(selection).jobs()

    def count(self, selection: Selection, *, timed: bool) -> list[Count]:
        return self._read(selection).counts(timed=timed)

    def entries(self, selection: Selection) -> Iterator[list[Entry]]:
        return self._read(selection).entries()

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        return self._tracker.states(jobs)

    def traffic(self) -> list[Traffic]:
        return self._ledger.traffic()

    def blind_spots(self) -> list[BlindSpot]:
        return [*super().blind_spots(), *_BLIND_SPOTS]

    def describe(self, job: Job) -> dict[str, Any]:
        place, keys = Place.of(job), self._keys
        queue, part, field = place.raw
        raw, record = self.server.pipeline(
            [("HGET", keys.messages(queue, part), field), ("HGET", keys.parkings(queue), field)]
        )
        fields, _ = messages.read_fields(raw or b"")
        options = {} if isinstance(fields, Unreadable) or job.host_state else fields["options"]
        details = {name: options[name] for name in _SHOWN_OPTIONS if type(options.get(name)) is int}
        details["redis_message_id"] = text(field)
        events = (
            ("enqueued", job.enqueued_at),
            ("last retried", from_milliseconds(options.get("requeue_timestamp"))),
            ("parked", job.failed_at),
        )
        details["history"] = [{"at": at, "event": event} for event, at in events if at]
        parking = parking_of(place.score.encode(), record) if part == DEAD else None
        stored = parking.traceback if parking and not job.host_state else options.get("traceback")
        if isinstance(stored, str):
            details["traceback"] = messages.plain(stored)
        return details

    def examine(self) -> list[Finding]:
        self._source.survey.renew(self.server, self._keys)
        ttl = spoken(self._source.dead_message_ttl)
        retention = f"Dead letters that no guard parked are deleted after {ttl}"
        findings = [
            *super().examine(),
            self._ledger.examine(_INSTALL),
            Finding("retention", "ok", f"{retention}."),
        ]
        if self.traits.expiry_assumed:
            fix = "Give the broker as --registry, or set dead_message_ttl under [dramatiq]."
            findings[-1] = Finding("retention", "note", f"{retention}, by default.", fix)
        return [*findings, *self._examine_queues()]

    def _examine_queues(self) -> Iterator[Finding]:
        call, keys = self.server.call, self._keys
        stranded: Counter[bytes] = Counter()
        served = set()
        for key, consumed, is_silent in Reading(self._source, Selection()).holders():
            if is_silent:
                stranded[consumed.removesuffix(DELAYED)] += call("SCARD", key) or 0
            else:
                served.add(consumed.removesuffix(DELAYED))
        for queue in sorted(self._source.survey.queues):
            if stranded[queue]:
                what = f"A silent worker holds {counted(stranded[queue])} of '{text(queue)}'."
                fix = "Dramatiq frees them on about one in 1,000 fetches from that queue."
                yield Finding("queues", "problem", what, fix)
            # Dramatiq keeps no list of workers, so this is a hint and no proof.
            if queue not in served and (waiting := call("LLEN", keys.index(queue, READY))):
                what = f"No worker holds a job of '{text(queue)}', which has {waiting:,} waiting."
                fix = "A worker serves only the queues that its actors declare."
                yield Finding("queues", "note", what, fix)

    def requeue(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        self._tracker.expect(jobs)
        return moves.requeue(self._source, jobs)

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return moves.dump(self._source, jobs)

    def discard(self, jobs: Sequence[Job]) -> Mapping[str, Skip]:
        return moves.discard(self._source, jobs)

    def restore(self, records: Mapping[str, Record]) -> Mapping[str, Skip]:
        return moves.restore(self._source, records)


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    if namespace is None:
        return [fsdecode(key).rpartition(":")[0] for key in server.search(_HEARTBEATS)]
    return [each for each in spellings(namespace) if server.call("ZCARD", Keys(each).heartbeats)][
        :1
    ]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    given = known_keys(options.table, ("dead_message_ttl",), "[dramatiq]").get("dead_message_ttl")
    ttl = None if given is None else duration(given, "[dramatiq] dead_message_ttl")
    return DramatiqStore(server, namespace, ttl)
