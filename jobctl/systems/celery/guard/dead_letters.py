"""Parks a worker's jobs, and accounts for those that it cannot park."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import redis

from jobctl.formats.guard_records import FailureRecord
from jobctl.guards import time_limit
from jobctl.guards.admission import log
from jobctl.model import State
from jobctl.systems.celery.guard.broker_commands import BrokerCommands, PoppedMessage
from jobctl.systems.celery.guard.inflight_tracker import InflightJob, InflightTracker

TRY_AGAIN_IN = 2.0  # seconds, after Redis has refused a write
NEARLY_FULL = "Redis is nearly full"
_NO_ANSWER = "Job %s of '%s' was not parked, since Redis is not answering: %s."
_MOST_WAITING_BYTES = 64 << 20


class FailedJob(NamedTuple):
    """A job that Celery has given up on, and that is to be parked."""

    delivery: PoppedMessage
    failure: FailureRecord
    release: Callable[[], None]  # Celery's acknowledgement, which has been held back
    is_claimed: bool


class DeadLetters:
    """Parks one worker's failed jobs, retries refused writes and records how each run ended."""

    def __init__(self, broker: BrokerCommands, tracker: InflightTracker) -> None:
        self.broker, self.tracker = broker, tracker
        self._waiting: deque[FailedJob] = deque()
        self._is_sweep_failing = False

    def park(self, delivery: PoppedMessage, failure: FailureRecord) -> bool:
        """Park a job and log it. False if dead jobs have no more room. Raises redis.RedisError."""
        if is_parked := self.broker.park(delivery, failure):
            log.warning("Job %s is %s (%s).", delivery.job_id, failure.state, failure.reason)
        return is_parked

    def count_as_lost(self, delivery: PoppedMessage, why: str) -> None:
        """Log a job that could not be parked, and count it for `jobctl check`."""
        log.error("Job %s of '%s' is lost: %s.", delivery.job_id, delivery.name, why)
        self.broker.stats.dropped(delivery.name)

    def keep(self, job: FailedJob) -> None:
        """Park a job now, or hold it in memory until Redis accepts the write."""
        if self._try_to_park(job):
            return
        if sum(len(each.delivery.raw) for each in self._waiting.copy()) < _MOST_WAITING_BYTES:
            self._waiting.append(job)
        else:
            self.count_as_lost(job.delivery, "too many jobs are waiting to be parked")
            job.release()

    def _try_to_park(self, job: FailedJob) -> bool:
        """Park a job or count it as lost, and then acknowledge it. False if Redis failed."""
        try:
            # A job to be quarantined was measured against the memory before Celery was told of it.
            if job.failure.state is State.DEAD and self.broker.stats.is_nearly_full():
                self.count_as_lost(job.delivery, NEARLY_FULL)
            elif not self.park(job.delivery, job.failure):
                self.count_as_lost(job.delivery, "dead jobs have reached max_dead_bytes")
        except redis.RedisError as error:
            log.error("Job %s could not be parked yet: %r", job.delivery.job_id, error)
            return False
        job.release()
        return True

    def run_began(self, delivery: PoppedMessage) -> None:
        """Count a run as begun, to detect a crash loop. A failure is only logged."""
        with _logging_errors(delivery):
            self.broker.run_began(delivery)

    def run_ended(self, delivery: PoppedMessage) -> None:
        """Clear the count of unfinished runs. A failure is only logged."""
        with _logging_errors(delivery):
            self.broker.run_ended(delivery)

    def report(self, delivery: PoppedMessage, *, is_retrying: bool) -> None:
        """Tell `jobctl requeue` how the run ended, if it is following this job."""
        if delivery.followed_as:
            with _logging_errors(delivery):
                self.broker.report(delivery.followed_as, is_retrying=is_retrying)

    def finish(
        self, inflight: InflightJob, delivery: PoppedMessage, *, is_late: bool, is_retrying: bool
    ) -> None:
        """Record the end of a run that is neither parked nor delivered again.

        The writes go with a late acknowledgement, so call this before that.
        """
        scripts = []
        if is_late:
            scripts.append(self.broker.run_ended_script(delivery))
        if delivery.followed_as:
            scripts.append(self.broker.report_script(delivery.followed_as, is_retrying=is_retrying))
        self.tracker.release_later(inflight, scripts)
        if not (is_late or inflight.has_had_round_trip):
            self.tracker.flush()

    def catch_up(self) -> None:
        """Retry the jobs that wait to be parked, and sweep. The worker's timer calls this."""
        self._park_waiting()
        try:
            if not self.tracker.send_if_free(self.broker.sweep_script()):
                self.broker.sweep()
        except redis.RedisError as error:
            if not self._is_sweep_failing:
                log.warning("Dead jobs were not swept (%r), which will be tried again.", error)
            self._is_sweep_failing = True
        else:
            self._is_sweep_failing = False

    def _park_waiting(self) -> None:
        with suppress(IndexError):
            while self._try_to_park(job := self._waiting.popleft()):
                pass
            self._waiting.append(job)

    def close(self) -> None:
        """Park or put back the waiting jobs at exit, since the worker may have the only copy.

        Each job has a time limit of its own, so a slow Redis gets them all, and a hung one does
        not keep the worker from exiting.
        """
        while self._waiting:
            job = self._waiting.popleft()
            if not _ends_in_time(partial(self._park_or_put_back, job)):
                for each in (job, *self._waiting):
                    outcome = (
                        "Celery will deliver it again" if each.is_claimed else "it may be lost"
                    )
                    log.error(_NO_ANSWER, each.delivery.job_id, each.delivery.name, outcome)
                return
        if not _ends_in_time(self.tracker.close):
            log.warning("This worker's jobs stay on record: Redis is not answering.")

    def _park_or_put_back(self, job: FailedJob) -> None:
        """Park a job, or else return it to its queue, or else count it as lost."""
        if self._try_to_park(job):
            return
        try:
            if not job.is_claimed:  # or else Celery delivers it again
                self.broker.put_back(job.delivery)
            log.error("Job %s could not be parked, and goes back in line.", job.delivery.job_id)
        except redis.RedisError as error:
            self.count_as_lost(job.delivery, f"Redis did not take it back ({error!r})")


def _ends_in_time(work: Callable[[], None]) -> bool:
    return time_limit.run_with_time_limit(work, time_limit.LONGEST_WAIT)


@contextmanager
def _logging_errors(delivery: PoppedMessage) -> Iterator[None]:
    """Log an error of the block and go on, so that a failed write never stops a run."""
    try:
        yield
    except Exception as error:
        log.warning("A run of job %s was not recorded: %r", delivery.job_id, error)
