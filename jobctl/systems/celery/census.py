"""Who works on a broker. Celery keeps no list, so guards' records are held against every trace
that another worker leaves: its mailbox, its claims, its connection and its answers.
"""

import time
from collections import Counter
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from jobctl.backends.evidence import Fleet, Gap, cut_off
from jobctl.backends.redis import Word, text
from jobctl.backends.redis.ledger import GuardLedger
from jobctl.errors import StoreDown, StoreError
from jobctl.formats import workers as records
from jobctl.formats.guard import LEDGER_KEY, from_milliseconds
from jobctl.formats.text import valid_unicode
from jobctl.model import Unreadable, Verdict, Worker, WorkerState
from jobctl.systems.celery.asking import ABOUT_WORKERS, QUEUES, Answers, ask
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.held import ACCEPTS, OWN_DECODERS, WATCHED, node_of
from jobctl.systems.celery.messages import NOT_ACCEPTED, read_message
from jobctl.systems.celery.namespace import Namespace
from jobctl.values import counted, spoken

ASK = "Add --ask-workers."
_AGAIN = "Try again, or add --ignore unseen."
_DISCONNECTED = Gap("A worker has lost its connection, perhaps with a job unread.", _AGAIN)
_RECONNECTS_WITHIN = timedelta(minutes=1)  # Celery tries at least every 32 seconds
_LATELY = timedelta(days=1)
_NEWEST_CLAIMS = 2
_OWN_DECODER = Unreadable(
    Verdict.UNCHECKED, "its workers have a serializer that only the app can run"
)


class Reader(NamedTuple):
    """A connection that pops this database's lists."""

    port: str
    is_waiting: bool  # or else it has been sent a reply, which it may not have read


class Census:
    """As of one moment. Each fact is read when it is first needed."""

    def __init__(self, space: Namespace, ledger: GuardLedger, *, asks_workers: bool) -> None:
        self._space, self._server, self._ledger = space, space.server, ledger
        self.taken_at, self._is_told_to_ask = time.monotonic(), asks_workers
        self.asks = asks_workers and not (self._server.is_replica or self._server.nodes.is_cluster)

    @cached_property
    def guarded(self) -> dict[str, Worker]:
        return {worker.id: worker for worker in self._ledger.workers()}

    @cached_property
    def _present(self) -> list[Worker]:
        return [each for each in self.guarded.values() if each.state is not WorkerState.SILENT]

    @cached_property
    def _watched_at(self) -> datetime | None:
        """When a guard last recorded its jobs, unless one that does not has been at work since."""
        key = self._space.prefix + LEDGER_KEY.encode()
        stamps = self._server.call("HMGET", key, WATCHED, "worker") or (None, None)
        watched, any_guard = map(from_milliseconds, stamps)
        is_latest = watched and (any_guard or watched) <= watched + records.SILENCE
        return watched if is_latest else None

    @property
    def is_watched(self) -> bool:
        return bool(self._present or self._watched_at)

    @cached_property
    def fleet(self) -> Fleet:
        others = self._answered
        if not self.asks and 0 < len(self._strangers) <= self._surplus:
            others = [Worker(node) for node in self._strangers]
        return Fleet([*self.guarded.values(), *others], self._gap())

    @property
    def has_unguarded(self) -> bool:
        """Whether a worker is known whose jobs no guard is sure to count or keep."""
        return not all(each.guarded for each in self.fleet.workers)

    @cached_property
    def are_silent_gone(self) -> bool:
        """No connection is left that a paused worker could own."""
        return self._readers is not None and self._surplus <= 0 and not self._cut_off

    @cached_property
    def _cut_off(self) -> list[Gap]:
        if len(self._present) == len(self.guarded):
            return []
        return cut_off(
            self.guarded.values(), self._now, self._server.started_at(self._space.workers)
        )

    def objection(self, queue: str | None, content_type: str | None) -> Unreadable | None:
        """Where a guarded worker of the queue will not read such a body as jobctl does."""
        readers = [mapping(each.native) for each in self._present if queue and each.reads(queue)]
        accepted = (each[ACCEPTS] for each in readers if type(each.get(ACCEPTS)) is list)
        if content_type and any(content_type not in each for each in accepted):
            return NOT_ACCEPTED
        own = (each[OWN_DECODERS] for each in readers if type(each.get(OWN_DECODERS)) is list)
        return _OWN_DECODER if any(content_type in each for each in own) else None

    def shows_life(self) -> bool:
        """Whether some worker uses this database, or did lately."""
        is_recent = self._watched_at and self._now - self._watched_at < _LATELY
        return bool(self._present or is_recent or self._answered or self._readers)

    def unseen_memory(self) -> list[Gap]:
        """Why a worker may have a job that neither the store nor an answer shows."""
        if gap := self.fleet.gap:
            return [gap]
        if not (self.is_watched or self._answered):
            what = "A task that runs without the current guard is in no Redis key."
            if self.asks:
                what = "No worker answered, and one that is stopping or reconnecting does not."
                return [Gap(what, "Start one or, if all have exited, add --ignore unseen.")]
            return [Gap(what, self._step)]
        if self._answered and self._strangers:
            what = f"{self._named_strangers} did not answer, and may be reconnecting."
            return [Gap(what, "If it has gone, add --ignore unseen.")]
        if self._answered and self._closes_idle_connections:
            what = "Redis closes idle connections, so a worker that is stopping leaves no trace."
            return [Gap(what, "If none is, add --ignore unseen.")]
        if blocked := [each.id for each in self._present if mapping(each.native).get("is_blocked")]:
            return [Gap(f"{blocked[0]} is too busy to record the job that it was sent.", _AGAIN)]
        if self._readers is None and not self._cut_off:
            return [Gap("Without CLIENT LIST, an unguarded worker that takes no questions.")]
        return [*self._cut_off]

    def unheard(self) -> list[Gap]:
        """Waits for a beat of each worker, unless none can have been sent a job.

        Redis hands a job to a paused worker too, which records it only when it wakes.
        """
        if self._readers is not None:
            taking = [w for w in self._present if w.state is WorkerState.LIVE and w.queues]
            is_cut_off = len(self._readers) < len(taking)
            if is_cut_off and not self._closes_idle_connections:
                return [_DISCONNECTED]
            if not is_cut_off and all(each.is_waiting for each in self._readers):
                return []
        since, deadline = self._server.now(), time.monotonic() + records.BEAT + 2
        while awaited := [
            each.id
            for each in self._ledger.workers()
            if each.state is not WorkerState.SILENT and (each.seen_at or since) < since
        ]:
            if time.monotonic() > deadline:
                return [Gap(f"{awaited[0]} has missed a beat, and may have taken a job.", _AGAIN)]
            time.sleep(records.BEAT / 20)
        return []

    def is_heard_in_full(self, answers: Answers) -> bool:
        """A guarded worker that is too busy to answer has its jobs on record."""
        return answers.unanswered <= sum(
            each.state is WorkerState.LIVE
            and each.id not in answers.on_record
            and (each.seen_at or answers.asked_at) > answers.asked_at
            for each in (self._ledger.workers() if answers.unanswered else ())
        )

    def _gap(self) -> Gap | None:
        if self._answers and not self.is_heard_in_full(self._answers):
            listeners = counted(self._answers.listeners, "worker")
            return Gap(f"{self._answers.unanswered} of {listeners} did not answer.", _AGAIN)
        if not self.asks and (self._strangers or self._has_stray_claim()) and self._may_be_others():
            who = self._named_strangers if self._strangers else "A worker that has claimed a job"
            return Gap(f"{who} has no guard, or an earlier one.", self._step)
        if self._surplus > 0:
            what = f"Redis shows {counted(self._surplus, 'more client')} reading queues"
            if self.asks or len(self._present) < len(self.guarded):
                return Gap(
                    f"{what}: a worker is paused, stopping or has remote control off.", _AGAIN
                )
            return Gap(f"{what} than there are guarded workers.", self._step)
        if self._readers is None and not (self.is_watched or self._answered):
            step = "Grant this user +client|list." if self.asks else self._step
            return Gap("Celery keeps no record of its workers.", step)
        if self._restart and self._restart < self._settles_in():
            what = f"Redis restarted {spoken(self._restart)} ago, and workers may not be back yet."
            return Gap(what, _AGAIN)
        return None

    @property
    def _step(self) -> str:
        return "Point --url at the primary, to ask the workers." if self._is_told_to_ask else ASK

    def _settles_in(self) -> timedelta:
        if self._answered or self._strangers:
            return _RECONNECTS_WITHIN
        return timedelta(seconds=2 * records.BEAT)

    @cached_property
    def _now(self) -> datetime:
        return self._server.now()

    @cached_property
    def _answers(self) -> Answers | None:
        return ask(self._space, ABOUT_WORKERS) if self.asks else None

    @cached_property
    def _answered(self) -> list[Worker]:
        """Those that have no record."""
        if not (answers := self._answers):
            return []
        queues: dict[str, set[str]] = {}
        for node, reply in answers.replies[QUEUES]:
            names = (mapping(each).get("name") for each in (reply if type(reply) is list else ()))
            queues.setdefault(node, set()).update(map(valid_unicode, names))
        handlers = answers.handlers()
        guarded = None if self._ledger.last_worker() else False
        found = []
        for node, reply in answers.replies[ABOUT_WORKERS[0]]:
            worker = Worker(node, node.rpartition("@")[2], seen_at=self._now, guarded=guarded)
            worker.queues = tuple(sorted(queues[node])) if node in queues else None
            worker.handlers = handlers.get(node)
            match reply:
                case {"pid": int(pid), "uptime": int(uptime)} if 0 <= uptime < 2**31:
                    worker.pid, worker.started_at = pid, self._now - timedelta(seconds=uptime)
            found.append(worker)
        return found

    @cached_property
    def _strangers(self) -> list[str]:
        """Those with a mailbox, and neither a record nor an answer. A killed one leaves its own."""
        known = {*map(node_of, self.guarded), *(each.id for each in self._answered)}
        return sorted(self._space.nodes() - known)

    @property
    def _named_strangers(self) -> str:
        first, *more = self._strangers
        return f"The worker {first}" + f", like {len(more):,} more," * bool(more)

    def _has_stray_claim(self) -> bool:
        space = self._space
        newest = self._server.call("ZRANGE", space.unacked_index, -_NEWEST_CLAIMS, -1, "WITHSCORES")
        claims = newest and self._server.call("HMGET", space.unacked[0], *newest[::2])
        return any(
            raw and not read_message(raw, is_claimed=True).holder_at(float(score))
            for raw, score in zip(claims or (), (newest or ())[1::2], strict=False)
        )

    def _may_be_others(self) -> bool:
        """False where each connection is known to be a guarded worker's."""
        if self._readers is None or self._closes_idle_connections:
            return True
        ports = Counter(str(mapping(each.native).get("port")) for each in self.guarded.values())
        return bool(Counter(each.port for each in self._readers) - ports)

    @cached_property
    def _surplus(self) -> int:
        known = len(self._present) + len(self._answered)
        more = len(self._readers or ()) - known
        return more - self._space.foreign_workers() if more > 0 else more

    @cached_property
    def _readers(self) -> list[Reader] | None:
        if (
            self._server.is_replica
            or (found := self._tried("CLIENT", "LIST", "TYPE", "normal")) is None
        ):
            return None
        lines = text(found).splitlines()
        clients = (dict(each.partition("=")[::2] for each in line.split()) for line in lines)
        here = str(self._server.nodes.first.endpoint.database)
        return [
            Reader(each.get("addr", "").rpartition(":")[2], "b" in each.get("flags", ""))
            for each in clients
            if each.get("cmd") == "brpop" and each.get("db") == here
        ]

    @cached_property
    def _closes_idle_connections(self) -> bool:
        return bool(int((self._tried("CONFIG", "GET", "timeout") or [0])[-1]))

    @cached_property
    def _restart(self) -> timedelta | None:
        """How long ago Redis started, if that was lately and a worker is older."""
        lines = text(self._tried("INFO") or b"").splitlines()
        facts = dict(line.partition(":")[::2] for line in lines)
        uptime = timedelta(seconds=int(facts.get("uptime_in_seconds", 2**31)) + 1)
        if uptime > _RECONNECTS_WITHIN or self._server.is_replica:
            return None
        starts = [each.started_at for each in (*self.guarded.values(), *self._answered)]
        is_outlived = any(at and self._now - at > uptime for at in [*starts, self._watched_at])
        has_loaded = (
            facts.get("rdb_last_load_keys_loaded") != "0" or facts.get("aof_enabled") == "1"
        )
        return uptime if is_outlived or (has_loaded and self._strangers) else None

    def _tried(self, *command: Word) -> Any:
        """None where this user is denied it, or a hosted service has removed it."""
        try:
            return self._server.nodes.first.call(*command)
        except StoreDown:
            raise
        except StoreError:
            return None
