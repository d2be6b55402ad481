"""Parks a worker's jobs, and accounts for those that it cannot park."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import redis

from jobctl.formats.guard_records import FailureRecord
from jobctl.guards.admission import log
from jobctl.model import State
from jobctl.systems.celery.guard.broker import Broker, Delivery
from jobctl.systems.celery.guard.holdings import Holding, Holdings

TRY_AGAIN_IN = 2.0  # seconds, after Redis has refused a write
NEARLY_FULL = "Redis is nearly full"
_MOST_WAITING_BYTES = 64 << 20


class Ended(NamedTuple):
    """A job that Celery is done with."""

    delivery: Delivery
    parking: FailureRecord
    release: Callable[[], None]  # Celery's acknowledgement, which has been held back
    is_claimed: bool


class Keeper:
    def __init__(self, broker: Broker, holdings: Holdings) -> None:
        self.broker, self.holdings = broker, holdings
        self._waiting: deque[Ended] = deque()
        self._is_sweep_failing = False

    def park(self, delivery: Delivery, parking: FailureRecord) -> bool:
        """False if dead jobs have no more room. Raises redis.RedisError."""
        if is_parked := self.broker.park(delivery, parking):
            log.warning("Job %s is %s (%s).", delivery.job_id, parking.state, parking.reason)
        return is_parked

    def count_as_lost(self, delivery: Delivery, why: str) -> None:
        log.error("Job %s of '%s' is lost: %s.", delivery.job_id, delivery.name, why)
        self.broker.ledger.dropped(delivery.name)

    def keep(self, job: Ended) -> None:
        """Park it now, or as soon as Redis takes the write."""
        if self._settle(job):
            return
        if sum(len(each.delivery.raw) for each in self._waiting.copy()) < _MOST_WAITING_BYTES:
            self._waiting.append(job)
        else:
            self.count_as_lost(job.delivery, "too many jobs are waiting to be parked")
            job.release()

    def _settle(self, job: Ended) -> bool:
        try:
            # A job to be quarantined was measured against the memory before Celery was told of it.
            if job.parking.state is State.DEAD and self.broker.ledger.is_nearly_full():
                self.count_as_lost(job.delivery, NEARLY_FULL)
            elif not self.park(job.delivery, job.parking):
                self.count_as_lost(job.delivery, "dead jobs have reached max_dead_bytes")
        except redis.RedisError as error:
            log.error("Job %s could not be parked yet: %r", job.delivery.job_id, error)
            return False
        job.release()
        return True

    def run_began(self, delivery: Delivery) -> None:
        with _unless_refused(delivery):
            self.broker.run_began(delivery)

    def run_ended(self, delivery: Delivery) -> None:
        with _unless_refused(delivery):
            self.broker.run_ended(delivery)

    def report(self, delivery: Delivery, *, is_retrying: bool) -> None:
        if delivery.followed_as:
            with _unless_refused(delivery):
                self.broker.report(delivery.followed_as, is_retrying=is_retrying)

    def finish(
        self, holding: Holding, delivery: Delivery, *, is_late: bool, is_retrying: bool
    ) -> None:
        """Record the end of a run that is neither parked nor delivered again.

        The writes go with a late acknowledgement, so call this before that.
        """
        scripts = []
        if is_late:
            scripts.append(self.broker.run_ended_script(delivery))
        if delivery.followed_as:
            scripts.append(self.broker.report_script(delivery.followed_as, is_retrying=is_retrying))
        self.holdings.release_later(holding, scripts)
        if not (is_late or holding.has_had_round_trip):
            self.holdings.flush()

    def catch_up(self) -> None:
        """For the worker's timer."""
        self._settle_waiting()
        try:
            if not self.holdings.send_if_free(self.broker.sweep_script()):
                self.broker.sweep()
        except redis.RedisError as error:
            if not self._is_sweep_failing:
                log.warning("Dead jobs were not swept (%r), which will be tried again.", error)
            self._is_sweep_failing = True
        else:
            self._is_sweep_failing = False

    def _settle_waiting(self) -> None:
        with suppress(IndexError):
            while self._settle(job := self._waiting.popleft()):
                pass
            self._waiting.append(job)

    def close(self) -> None:
        """The worker is leaving, and with it the only copy of each job that is not claimed."""
        self._settle_waiting()
        while self._waiting:
            job = self._waiting.popleft()
            try:
                if not job.is_claimed:  # or else Celery delivers it again
                    self.broker.put_back(job.delivery)
                log.error("Job %s could not be parked, and goes back in line.", job.delivery.job_id)
            except redis.RedisError as error:
                self.count_as_lost(job.delivery, f"Redis did not take it back ({error!r})")
        self.holdings.close()


@contextmanager
def _unless_refused(delivery: Delivery) -> Iterator[None]:
    """For a note about a run, which must never be in the run's way."""
    try:
        yield
    except Exception as error:
        log.warning("A run of job %s was not recorded: %r", delivery.job_id, error)
