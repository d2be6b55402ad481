"""Who is there. Every call of a broker is a heartbeat, so producers have them as workers do."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from jobctl.backends.counting import latest
from jobctl.backends.evidence import Fleet, Gap
from jobctl.backends.redis import text, walks
from jobctl.errors import StoreDown, StoreError
from jobctl.formats import workers as records
from jobctl.formats.guard import from_milliseconds
from jobctl.model import Worker, WorkerState
from jobctl.systems.dramatiq.keys import PRODUCER
from jobctl.systems.dramatiq.namespace import Namespace

GUARD_ALL = "Install this jobctl's guard in every worker and producer"
# A worker that holds nothing polls, by default every second. What misses this many is not polling.
_MISSED_POLLS = 10
_POLL = timedelta(seconds=1)
_STRANGER = Gap("A process without the guard may be a producer or a worker.", f"{GUARD_ALL}.")


class Census:
    """The heartbeats, the claims and the guards' records, as of about one moment."""

    def __init__(self, space: Namespace) -> None:
        self._space, server = space, space.server
        self.beats = {
            text(broker_id): from_milliseconds(score)
            for pages in walks.sorted_sets(server, [space.keys.heartbeats])
            for page in pages.values()
            for broker_id, score in page.items()
        }
        self.workers = {each.id: each for each in space.ledger.workers()}
        self.now = server.now()
        # By their records alone. One that goes on may call before it has written its record.
        self.lapsed = [replace(w) for w in self.workers.values() if w.state is WorkerState.SILENT]
        for each in self.workers.values():
            self._add_heartbeat(each, records.SILENCE)

    def holder(self, broker_id: str) -> Worker:
        """Whatever holds a message is a worker."""
        if broker_id not in self.workers:
            self.workers[broker_id] = worker = Worker(broker_id, state=WorkerState.SILENT)
            self._add_heartbeat(worker, self._space.heartbeat_timeout)
        return self.workers[broker_id]

    def is_silent(self, broker_id: str) -> bool:
        return self.holder(broker_id).state is WorkerState.SILENT

    def _add_heartbeat(self, worker: Worker, silence: timedelta) -> None:
        worker.seen_at = latest(worker.seen_at, self.beats.get(worker.id))
        if worker.state is WorkerState.SILENT and self.is_within(worker.seen_at, silence):
            worker.state = WorkerState.LIVE

    def is_within(self, moment: datetime | None, span: timedelta) -> bool:
        return moment is not None and self.now - moment <= span

    def published(self, fact: str) -> list[Any]:
        """What the guarded workers that may still take a job say of themselves."""
        active = (each for each in self.workers.values() if each.state is not WorkerState.SILENT)
        return [each.native[fact] for each in active if fact in (each.native or ())]

    @cached_property
    def polling_span(self) -> timedelta:
        """Within which any idle worker has called. Those with a guard show how often they do."""
        polls = (timedelta(milliseconds=each) for each in self.published("poll"))
        return min(_MISSED_POLLS * max([_POLL, *polls]), self._space.heartbeat_timeout)

    def last_stranger(self, but: Iterable[str]) -> datetime | None:
        """The latest call of a process that is neither one of those nor a guarded producer."""
        others = self.beats.keys() - but
        return latest(*(self.beats[each] for each in others if not each.startswith(PRODUCER)))

    def is_any_paused(self) -> bool:
        """Whether a silent worker is seen to be connected still, which a killed one is not."""
        known = dict(filter(None, ((each.native or {}).get("connection") for each in self.lapsed)))
        try:
            link = self._space.server.nodes.owner(self._space.keys.heartbeats)
            listed = text(link.call("CLIENT", "LIST", "ID", *known)) if known else ""
        except StoreDown:
            raise
        except StoreError:  # CLIENT is not among @read
            return False
        return any(f"id={number} addr={address} " in listed for number, address in known.items())

    def fleet(self) -> Fleet:
        for broker_id, _ in self._space.holdings():
            self.holder(broker_id)
        may_poll = self.is_within(self.last_stranger(but=self.workers), self.polling_span)
        return Fleet(list(self.workers.values()), _STRANGER if may_poll else None)
