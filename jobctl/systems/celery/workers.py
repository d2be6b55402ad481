"""Finds the workers of a Celery broker, and the reasons why some or their jobs may be unseen.

Celery keeps no list of them. So the guards' records are compared with every trace that a worker
without the guard leaves: its mailbox, its claims, its connection and its replies.
"""

import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from jobctl.backends import liveness
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import server_info
from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.common.formatting import format_duration, pluralize
from jobctl.errors import StoreDown, StoreError
from jobctl.formats import worker_records as records
from jobctl.formats.guard_records import STATS_KEY, from_milliseconds
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Unreadable, Verdict, Worker, WorkerState
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.inflight_records import ACCEPTS, OWN_DECODERS, TRACKED_AT, node_of
from jobctl.systems.celery.job_format import NOT_ACCEPTED, read_message
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.remote_control import ABOUT_WORKERS, QUEUES, Answers, as_list, ask

ASK = "Add --ask-workers."
_AGAIN = "Try again, or add --ignore unseen."
_DISCONNECTED = Gap(
    Unseen.RUNNING_JOBS, "A worker has lost its connection, perhaps with a job unread.", _AGAIN
)
_NOBODY_REPLIED = Gap(
    Unseen.RUNNING_JOBS,
    "No worker answered, and one that is stopping or reconnecting does not.",
    "Start one or, if all have exited, add --ignore unseen.",
)
_IDLE_CLOSED = Gap(
    Unseen.RUNNING_JOBS,
    "Redis closes idle connections, so a worker that is stopping leaves no trace.",
    "If none is, add --ignore unseen.",
)
_IDLE_MAY_BE_CLOSED = Gap(
    Unseen.RUNNING_JOBS,
    "Redis may close idle connections, and a worker that is stopping then leaves no trace.",
    "Grant this user +config|get or, if none is stopping, add --ignore unseen.",
)
_NO_CLIENT_LIST = Gap(
    Unseen.RUNNING_JOBS, "Without CLIENT LIST, an unguarded worker that takes no questions."
)
_DENIED = "This user may not ask the workers. Grant it +lpush +expire +del +publish allchannels."
_RECONNECTS_WITHIN = timedelta(minutes=1)  # Celery tries at least every 32 seconds
_RECENT = timedelta(days=1)
_NEWEST_CLAIMS = 2
_OWN_DECODER = Unreadable(
    Verdict.UNCHECKED, "its workers have a serializer that only the app can run"
)


@dataclass(frozen=True, slots=True)
class WorkerDetails:
    """What Celery's guard records in `Worker.native`."""

    accepts: list[str] | None  # content types, or None for all
    own_decoders: list[str]  # Celery's content types for which it has another decoder
    port: str | None  # of the connection on which it takes jobs
    is_blocked: bool  # it has been sent a job and, busy with another, has not read it

    @classmethod
    def of(cls, worker: Worker) -> "WorkerDetails":
        """Read the details from a worker's record, whatever that holds."""
        native = worker.native
        accepts, own, port = native.get(ACCEPTS), native.get(OWN_DECODERS), native.get("port")
        return cls(
            accepts if isinstance(accepts, list) else None,
            own if isinstance(own, list) else [],
            None if port is None else str(port),
            bool(native.get("is_blocked")),
        )


class WorkerSnapshot:
    """The workers at one moment. Each fact is read when it is first needed."""

    def __init__(
        self, space: Namespace, guard_records: RedisGuardRecords, *, asks_workers: bool
    ) -> None:
        self._space, self._server, self._guard_store = space, space.server, guard_records
        self._node = server_info.NodeStatus(space.server, space.workers)
        self.taken_at, self._was_asking_requested = time.monotonic(), asks_workers
        self.asks = asks_workers and not (self._server.is_replica or self._server.nodes.is_cluster)

    @cached_property
    def fleet(self) -> Fleet:
        """The workers that were found, and why there may be more."""
        others = self._replied
        if not self.asks and 0 < len(self._unknown_mailboxes) <= self._extra_consumers:
            others = [Worker(node) for node in self._unknown_mailboxes]
        return Fleet([*self.guarded.values(), *others], self._fleet_gap())

    @property
    def has_unguarded(self) -> bool:
        """Whether a worker is known whose jobs no guard is sure to count or keep."""
        return not all(each.guarded for each in self.fleet.workers)

    @cached_property
    def are_silent_gone(self) -> bool:
        """Whether every silent worker is proven to have ended, and is not only paused."""
        return self._consumers is not None and self._extra_consumers <= 0 and not self._paused

    def decode_obstacle(self, queue: str | None, content_type: str | None) -> Unreadable | None:
        """Return why a guarded worker of the queue will not read such a body as jobctl does."""
        if not (queue and content_type):
            return None
        readers = [WorkerDetails.of(each) for each in self._active if each.reads(queue)]
        if any(each.accepts is not None and content_type not in each.accepts for each in readers):
            return NOT_ACCEPTED
        return _OWN_DECODER if any(content_type in each.own_decoders for each in readers) else None

    def has_recent_worker(self) -> bool:
        """Return whether some worker uses this database, or did lately."""
        is_recent = self._tracked_at and self._now - self._tracked_at < _RECENT
        return bool(self._active or is_recent or self._replied or self._consumers)

    def unseen_jobs(self) -> list[Gap]:
        """Return why a worker may have a job that neither the store nor a reply shows."""
        if gap := self.fleet.gap or self._unguarded_memory_gap() or self._blocked_worker_gap():
            return [gap]
        if gaps := self.guard_failures() + self._paused:
            return gaps
        return [_NO_CLIENT_LIST] if self._consumers is None else []

    def guard_failures(self) -> list[Gap]:
        """Return a gap if a guard may have missed a job or a count."""
        if not self.guarded:
            return []
        return liveness.guard_failure_gaps(self.guarded.values(), self._now)

    def confirm_heartbeats(self) -> list[Gap]:
        """Wait for a heartbeat of each worker that may have been sent a job. Return a gap if not.

        Redis hands a job to a paused worker too, which records it only when it wakes.
        """
        if self._consumers is not None:
            taking = [w for w in self._active if w.state is WorkerState.LIVE and w.queues]
            is_any_disconnected = len(self._consumers) < len(taking)
            if is_any_disconnected and not self._node.closes_idle_connections:
                return [_DISCONNECTED]
            # A connection that is not blocked has been sent a reply, which may still be unread.
            if not is_any_disconnected and all(each.is_blocked for each in self._consumers):
                return []
        return self._await_heartbeats()

    def all_workers_accounted_for(self, answers: Answers) -> bool:
        """Return whether every worker replied, or is guarded and has sent a heartbeat since."""
        if answers.unanswered <= 0:
            return True
        busy = [
            each
            for each in self._guard_store.workers()
            if each.state is WorkerState.LIVE and each.id not in answers.guarded_ids
            if each.seen_at and each.seen_at > answers.asked_at
        ]
        return answers.unanswered <= len(busy)

    # Gaps

    def _fleet_gap(self) -> Gap | None:
        """Return why there may be more workers than were found."""
        if self._answers and not self.all_workers_accounted_for(self._answers):
            listeners = pluralize(self._answers.listeners, "worker")
            return Gap(
                Unseen.WORKERS, f"{self._answers.unanswered} of {listeners} did not answer.", _AGAIN
            )
        return self._unguarded_worker_gap() or self._consumer_gap() or self._restart_gap()

    def _unguarded_worker_gap(self) -> Gap | None:
        """Return a gap if a mailbox or a claim shows a worker that has no record."""
        if self.asks or not (self._unknown_mailboxes or self._has_unmarked_claim()):
            return None
        if not self.may_have_unrecorded_workers():
            return None
        who = "A worker that has claimed a job"
        if self._unknown_mailboxes:
            who = self._name_unknown_mailboxes()
        return Gap(Unseen.WORKERS, f"{who} has no guard, or an earlier one.", self._how_to_ask)

    def _consumer_gap(self) -> Gap | None:
        """Return a gap if the connections show more workers, or nothing at all shows any."""
        if self._extra_consumers > 0:
            what = f"Redis shows {pluralize(self._extra_consumers, 'more client')} reading queues"
            if self.asks or liveness.silent(self.guarded.values()):
                causes = "a worker is paused, stopping or has remote control off"
                return Gap(Unseen.WORKERS, f"{what}: {causes}.", _AGAIN)
            return Gap(Unseen.WORKERS, f"{what} than there are guarded workers.", self._how_to_ask)
        if self._consumers is None and not (self._is_tracked or self._replied):
            step = "Grant this user +client|list." if self.asks else self._how_to_ask
            return Gap(Unseen.WORKERS, "Celery keeps no record of its workers.", step)
        return None

    def _restart_gap(self) -> Gap | None:
        """Return a gap if Redis has restarted so lately that workers may not have reconnected."""
        if self._server.is_replica or self._node.uptime is None:
            return None
        uptime = self._node.uptime + timedelta(seconds=1)
        settles_in = timedelta(seconds=2 * records.BEAT)
        if self._replied or self._unknown_mailboxes:
            settles_in = _RECONNECTS_WITHIN
        if uptime >= settles_in or not self._had_workers_before(self._now - uptime):
            return None
        what = f"Redis restarted {format_duration(uptime)} ago, and workers may not be back yet."
        return Gap(Unseen.WORKERS, what, _AGAIN)

    def _had_workers_before(self, restart: datetime) -> bool:
        """Return whether anything shows that workers ran before Redis restarted."""
        starts = [each.started_at for each in (*self.guarded.values(), *self._replied)]
        if any(at and at < restart for at in [*starts, self._tracked_at]):
            return True
        return self._node.may_have_loaded_keys and bool(self._unknown_mailboxes)

    def _unguarded_memory_gap(self) -> Gap | None:
        """Return a gap if a worker without the guard may run a job and not have said so."""
        if not self._replied:
            if self._is_tracked:
                return None
            what = "A task that runs without the current guard is in no Redis key."
            return (
                _NOBODY_REPLIED if self.asks else Gap(Unseen.RUNNING_JOBS, what, self._how_to_ask)
            )
        if self._unknown_mailboxes:
            what = f"{self._name_unknown_mailboxes()} did not answer, and may be reconnecting."
            return Gap(Unseen.RUNNING_JOBS, what, "If it has gone, add --ignore unseen.")
        # A stopping worker has closed its mailbox, so only its idle connection shows it.
        if self._node.closes_idle_connections:
            return _IDLE_CLOSED
        if self._node.closes_idle_connections is None and self._consumers is not None:
            return _IDLE_MAY_BE_CLOSED
        return None

    def _blocked_worker_gap(self) -> Gap | None:
        """Return a gap if a guarded worker has been sent a job that it has not yet read."""
        for worker in self._active:
            if WorkerDetails.of(worker).is_blocked:
                return Gap(
                    Unseen.RUNNING_JOBS,
                    f"{worker.id} is too busy to record the job that it was sent.",
                    _AGAIN,
                )
        return None

    @cached_property
    def _paused(self) -> list[Gap]:
        """A gap if a silent worker may be paused. One that is connected is an extra consumer."""
        if not liveness.silent(self.guarded.values()):
            return []
        return liveness.paused_worker_gaps(
            self.guarded.values(),
            self._now,
            is_connected=lambda _: None if self._consumers is None else False,
            read_server=self._node.facts,
            needs=server_info.CLIENT_LIST_ACCESS,
        )

    def _await_heartbeats(self) -> list[Gap]:
        """Wait for a new heartbeat of every active worker. Return a gap if one is late."""
        since, deadline = self._server.now(), time.monotonic() + records.BEAT + 2
        while True:
            running = liveness.active(self._guard_store.workers())
            awaited = [each.id for each in running if each.seen_at and each.seen_at < since]
            if not awaited:
                return []
            if time.monotonic() > deadline:
                return [
                    Gap(
                        Unseen.RUNNING_JOBS,
                        f"{awaited[0]} has missed a beat, and may have taken a job.",
                        _AGAIN,
                    )
                ]
            time.sleep(records.BEAT / 20)

    @property
    def _how_to_ask(self) -> str:
        """The advice on how to let jobctl ask the workers."""
        return (
            "Point --url at the primary, to ask the workers." if self._was_asking_requested else ASK
        )

    def _name_unknown_mailboxes(self) -> str:
        first, *more = self._unknown_mailboxes
        return f"The worker {first}, like {len(more):,} more," if more else f"The worker {first}"

    # Facts from the guards

    @cached_property
    def _now(self) -> datetime:
        return self._server.now()

    @cached_property
    def guarded(self) -> dict[str, Worker]:
        """The workers that have a guard's record, by id."""
        return {worker.id: worker for worker in self._guard_store.workers()}

    @cached_property
    def _active(self) -> list[Worker]:
        return liveness.active(self.guarded.values())

    @cached_property
    def _tracked_at(self) -> datetime | None:
        """When a guard last recorded its jobs. None if one that does not has been at work since."""
        key = self._space.prefix + STATS_KEY.encode()
        stamps = self._server.call("HMGET", key, TRACKED_AT, "worker") or (None, None)
        tracked, any_guard = map(from_milliseconds, stamps)
        is_latest = tracked and (any_guard or tracked) <= tracked + records.SILENCE
        return tracked if is_latest else None

    @property
    def _is_tracked(self) -> bool:
        """Whether the latest workers have a guard that records their jobs."""
        return bool(self._active or self._tracked_at)

    # Facts from Celery

    @cached_property
    def _answers(self) -> Answers | None:
        return ask(self._space, ABOUT_WORKERS) if self.asks else None

    @cached_property
    def _replied(self) -> list[Worker]:
        """The workers that replied and have no guard's record."""
        if not (answers := self._answers):
            return []
        queues, handlers = _queues_by_node(answers), answers.handlers()
        guarded = None if self._guard_store.last_worker() else False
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
    def _unknown_mailboxes(self) -> list[str]:
        """The nodes with a mailbox, and no record or reply. A killed worker leaves its mailbox."""
        known = {*map(node_of, self.guarded), *(each.id for each in self._replied)}
        return sorted(self._space.nodes() - known)

    def _has_unmarked_claim(self) -> bool:
        """Return whether one of the newest claims was made by a worker without the guard."""
        space = self._space
        newest = self._server.call("ZRANGE", space.unacked_index, -_NEWEST_CLAIMS, -1, "WITHSCORES")
        if not newest:
            return False
        claims = self._server.call("HMGET", space.unacked[0], *newest[::2]) or ()
        return any(
            raw and not read_message(raw, is_claimed=True).holder_at(float(score))
            for raw, score in zip(claims, newest[1::2], strict=False)
        )

    # Facts from Redis's connections

    @cached_property
    def _consumers(self) -> list[server_info.Client] | None:
        """The connections that pop this database's lists. None if Redis does not say."""
        if (found := server_info.list_clients(self._server, "TYPE", "normal")) is None:
            return None
        here = server_info.own_database(self._server)
        return [each for each in found if each.last_command == "brpop" and each.database == here]

    @cached_property
    def _extra_consumers(self) -> int:
        """How many more consumers there are than known workers. Negative if there are fewer."""
        extra = len(self._consumers or ()) - len(self._active) - len(self._replied)
        return extra - self._space.foreign_workers() if extra > 0 else extra

    def may_have_unrecorded_workers(self) -> bool:
        """Return False if the connections prove that every worker left has a guard's record."""
        if self._consumers is None or self._node.closes_idle_connections is not False:
            return True
        ports = Counter(WorkerDetails.of(each).port for each in self.guarded.values())
        return bool(Counter[str | None](each.port for each in self._consumers) - ports)


def fleet_with_task_names(space: Namespace, guard_records: RedisGuardRecords) -> Fleet:
    """Return the workers, with the task names of those that have no guard.

    No message is sent where every mailbox and connection belongs to a guarded worker.
    """
    unasked = WorkerSnapshot(space, guard_records, asks_workers=False)
    guarded_nodes = {node_of(worker_id) for worker_id in unasked.guarded}
    if space.nodes() <= guarded_nodes and not unasked.may_have_unrecorded_workers():
        return Fleet(list(unasked.guarded.values()))
    try:
        return WorkerSnapshot(space, guard_records, asks_workers=True).fleet
    except StoreDown:
        raise
    except StoreError as error:
        reason = _DENIED if isinstance(error, Denied) else f"The workers were not asked. {error}"
    # An application whose workers are all guarded needs no grant to ask them.
    if unasked.fleet.gap or unasked.has_unguarded:
        return Fleet(unasked.fleet.workers, Gap(Unseen.WORKERS, reason))
    return unasked.fleet


def _queues_by_node(answers: Answers) -> dict[str, set[str]]:
    """Return the names of the queues that each node says it reads."""
    queues: dict[str, set[str]] = {}
    for node, reply in answers.replies[QUEUES]:
        names = (mapping(each).get("name") for each in as_list(reply))
        queues.setdefault(node, set()).update(map(valid_unicode, names))
    return queues
