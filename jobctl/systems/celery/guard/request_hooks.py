"""Follows an admitted job in the worker's main process, and parks it if Celery gives up on it."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial, wraps
from typing import Any, NamedTuple

import redis
from billiard.einfo import ExceptionWithTraceback
from celery.concurrency import solo, thread
from celery.exceptions import Ignore, Retry, TimeLimitExceeded, WorkerLostError
from celery.utils.functional import noop
from celery.utils.imports import symbol_by_name
from celery.worker import state

from jobctl.formats.guard_records import FailureRecord
from jobctl.guards import recording_failures
from jobctl.guards.admission import Refusal, log
from jobctl.model import State, Verdict
from jobctl.systems.celery.guard.broker_commands import PoppedMessage
from jobctl.systems.celery.guard.dead_letters import TRY_AGAIN_IN, DeadLetters, FailedJob
from jobctl.systems.celery.guard.inflight_tracker import InflightJob, free_prefetch_slot
from jobctl.systems.celery.guard.returned_runs import ReturnedRuns
from jobctl.systems.celery.guard.task_wrappers import HAS_RETRY, DoesNotBind, TaskRun, trace_guarded

# A failure that ends in one of these is not the end of the job, or is an end that was asked for.
_NOT_DEAD = {"task-retried", "task-succeeded", "task-revoked", "task-cancelled"}


class Admission(NamedTuple):
    """What the guard knows of an admitted message. It is the message's `jobctl_admission`."""

    dead_letters: DeadLetters
    consumer: Any
    delivery: PoppedMessage | None  # None for a broadcast
    inflight: InflightJob | None  # None if it could not be recorded
    version: int | None
    body: tuple[Any, Any, Any] | None  # arguments, keywords and links, unless they are as stored


def patch_request_classes(app: Any) -> None:
    """Mix GuardedRequest into each task's Request class, which may be the application's own."""
    for task in app.tasks.values():
        if not issubclass(base := symbol_by_name(task.Request), GuardedRequest):
            task.Request = type(base.__name__, (GuardedRequest, base), {})


def patch_pool(
    pool: Any, returns: ReturnedRuns, get_dead_letters: Callable[[], DeadLetters | None]
) -> None:
    """Patch `pool.apply_async`, so that each job runs inside `trace_guarded`.

    A Request method would not do: Celery's own subclass starts a task without calling `super`.
    """
    original = pool.apply_async
    is_in_process = pool.is_green or isinstance(pool, solo.TaskPool | thread.TaskPool)

    @wraps(original)
    def apply_async(target: Any, args: Any = None, *more: Any, **options: Any) -> Any:
        request = getattr(options.get("accept_callback"), "__self__", None)
        if isinstance(request, GuardedRequest) and (admission := request.admission):
            number = returns.next_run()
            request.has_returned = lambda: number in returns
            run = TaskRun(request.app.main, admission.version, bool(admission.delivery), number)
            target, args = trace_guarded, (run, target, *args)
            if is_in_process:
                target = partial(request.run_in_process, target)
                request.note_running()
            options["callback"] = partial(request.on_result, options["callback"])
        elif (dead_letters := get_dead_letters()) and (
            end := dead_letters.tracker.keep_during_pool_call()
        ):
            for name in ("callback", "error_callback"):
                options[name] = partial(_call_back, end, options.get(name))
        return original(target, args, *more, **options)

    pool.apply_async = apply_async


def _call_back(end: Callable[[], None], original: Any, *args: Any, **options: Any) -> Any:
    end()
    return original(*args, **options) if original else None


def drop_withdrawn(consumer: Any) -> None:
    """Free the memory and the prefetch slots of delayed jobs that will never start here."""
    for entry in [each.entry for each in list(consumer.timer.schedule.queue)]:
        request = entry.args[0] if entry.args else None
        if (
            isinstance(request, GuardedRequest)
            and request.inflight
            and request.inflight.is_withdrawn
        ):
            # Not every pool's timer honours a cancellation.
            entry.fun, entry.args = noop, ()
            consumer.qos.decrement_eventually()
            request.drop()


class _FailureOutcome:
    """What Celery does about a failure: the events that it sends, and the acknowledgement."""

    def __init__(self) -> None:
        self.events: set[str] = set()
        self.held: list[Callable[[], None]] = []
        self.requeues = False

    def release(self) -> None:
        for each in self.held:
            each()


class GuardedRequest:
    """A mixin for Celery's Request that records a job's start and end, and parks a failure."""

    # Attributes of Celery's Request.
    app: Any
    task: Any
    id: str
    message: Any
    acknowledged: bool
    _already_revoked: bool
    _already_cancelled: bool

    _has_ended = False
    _pool_body = None
    has_returned: Callable[[], bool] | None = None  # of its handler, once the pool has the job

    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
        self.admission: Admission | None = getattr(message, "jobctl_admission", None)
        self.inflight = self.admission.inflight if self.admission else None
        if body := self.admission and self.admission.body:
            if options.get("decoded"):  # protocol 1, whose links Celery has picked out
                body = (*body[:2], options["body"][2])
            options["body"], options["decoded"] = body, True
            # The pool would have decoded a body of its own, which nothing here can change.
            self._pool_body = deepcopy(body)
        super().__init__(message, *args, **options)  # type: ignore[call-arg]

    @property
    def body(self) -> Any:
        """Return the body for the pool, with any changes that the guard made to it."""
        return self._pool_body or super().body  # type: ignore[misc]

    def revoked(self) -> bool:
        """Report a job that may not start as revoked. Celery asks just before it starts one."""
        if self in state.reserved_requests and not self._may_start():
            return True
        return super().revoked()  # type: ignore[misc,no-any-return]

    def _may_start(self) -> bool:
        """Mark the job as started. False if it was withdrawn, or must wait for Redis to answer."""
        if not (self.admission and self.inflight) or self.inflight.request:
            return True
        try:
            # A later delivery is counted only once it begins, or waiting would pass for crashing.
            count = None if self._is_redelivered() else self._counted_delivery()
            if self.admission.dead_letters.tracker.start(self.inflight, self, count):
                return True
        except Exception as error:
            is_unanswered = isinstance(error, redis.RedisError) and not isinstance(
                error, redis.ResponseError
            )
            if not (self.inflight.has_eta and is_unanswered):
                log.warning("The start of job %s was not recorded: %r", self.id, error)
                return True
            # It may have been edited. A bare worker also drops delayed jobs with its connection.
            log.warning("Job %s waits until Redis answers: %r", self.id, error)
            self.admission.consumer.timer.call_after(TRY_AGAIN_IN, self._try_again)
            return False
        self.drop()
        return False

    def _is_redelivered(self) -> bool:
        return bool(self.message.delivery_info.get("redelivered"))

    def _counted_delivery(self) -> PoppedMessage | None:
        """Return the delivery if its runs are counted: only a late one comes back after a crash."""
        return self.admission.delivery if self.admission and self.task.acks_late else None

    def _try_again(self) -> None:
        if self.admission and self in state.reserved_requests:
            self.admission.consumer.on_task_request(self)

    def drop(self) -> None:
        """Remove a withdrawn job from the worker, without running or acknowledging it."""
        log.info("Job %s was changed, or given to another worker, and does not start.", self.id)
        same_id = state.requests.get(self.id, self)
        state.task_ready(self)
        if same_id is not self:
            state.requests[self.id] = same_id
        free_prefetch_slot(self.message)

    def note_running(self) -> None:
        """Keep the job on the worker's record while the pool runs it."""
        if self.admission and self.inflight:
            with recording_failures.on_failure(self.inflight, "that a job is running"):
                self.admission.dead_letters.tracker.run(self.inflight, self)

    def _release(self) -> None:
        """Remove the job from the worker's record."""
        if self.admission and self.inflight:
            with self._recording_end():
                self.admission.dead_letters.tracker.release(self.inflight)

    def _finish(self, *, is_retrying: bool) -> None:
        """Record the end of a run that is neither parked nor delivered again."""
        if not (self.admission and self.admission.delivery and self.inflight):
            return self._release()
        with self._recording_end():
            self.admission.dead_letters.finish(
                self.inflight,
                self.admission.delivery,
                is_late=self.task.acks_late,
                is_retrying=is_retrying,
            )
        return None

    @contextmanager
    def _recording_end(self) -> Iterator[None]:
        """Log an error of the block. The job then stays on record, so it needs no doubt."""
        recording_failures.settle(self.inflight)
        try:
            yield
        except Exception as error:
            log.warning("The end of job %s was not recorded: %r", self.id, error)

    def on_accepted(self, *args: Any, **options: Any) -> None:
        self.note_running()
        self._count_run()
        super().on_accepted(*args, **options)  # type: ignore[misc]

    def _count_run(self) -> None:
        """Count this run as begun, unless the check before its start has done so."""
        if not (self.admission and (delivery := self._counted_delivery())):
            return
        if self.inflight and self.inflight.has_had_round_trip and not self._is_redelivered():
            self.inflight.undo_count = None  # the check before its start has counted it
        else:
            self.admission.dead_letters.run_began(delivery)

    def run_in_process(self, target: Callable[..., Any], *args: Any) -> Any:
        """Run the job in a pool that does not fork, and treat Celery's own error as a failure.

        Only prefork reports such an error, as when Celery cannot store the task's failure.
        """
        try:
            return target(*args)
        except Exception as error:
            self._fail(lambda: None, error, traceback.format_exc(), has_retry=False)
            raise

    def on_result(self, original: Callable[..., None], result: Any, **options: Any) -> None:
        """Record the end of the run, and pass the pool's result to Celery's callback."""
        has_failed = result[0]
        if not has_failed:
            self._finish(is_retrying=False)
            return original(result, **options)
        try:
            return original(result, **options)
        finally:
            if not self._has_ended:
                self._release()

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        fail = partial(super().on_failure, exc_info, *args, **options)  # type: ignore[misc]
        self._fail(fail, error, exc_info.traceback, has_retry=hasattr(exc_info, HAS_RETRY))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        original = partial(super().on_timeout, soft, timeout)  # type: ignore[misc]
        if soft:
            original()
        else:
            self._fail(original, TimeLimitExceeded(timeout), None, has_retry=False)

    def _fail(
        self, original: Callable[[], None], error: BaseException, trace: str | None, has_retry: bool
    ) -> None:
        """Run Celery's failure handling, and park the job if Celery gives up on it.

        The acknowledgement is held back until the job is parked.
        """
        if self._has_ended:
            return original()
        if not (self.admission and self.admission.delivery):  # a broadcast is never parked
            try:
                return original()
            finally:
                self._release()
        outcome = _FailureOutcome()
        try:
            with self._intercepting(outcome):
                original()
        finally:
            # A hard time limit comes here twice, and Celery may decide only the second time.
            self._has_ended = self.acknowledged or bool(outcome.held)
            if outcome.requeues or not self._has_ended:
                self._record_redelivery(error, outcome)
            elif not has_retry and (failure := self._failure_record(error, trace, outcome)):
                self._keep(failure, outcome)
            else:
                self._finish(is_retrying=has_retry or "task-retried" in outcome.events)
                outcome.release()
        return None

    def _record_redelivery(self, error: BaseException, outcome: _FailureOutcome) -> None:
        """Record the end of a run whose job Celery delivers again."""
        assert self.admission and self.admission.delivery
        dead_letters, delivery = self.admission.dead_letters, self.admission.delivery
        may_loop = _is_crash(error) and not self._already_cancelled
        if self.task.acks_late and not may_loop:
            dead_letters.run_ended(delivery)
        dead_letters.report(delivery, is_retrying=True)
        outcome.release()
        self._release()

    def _keep(self, failure: FailureRecord, outcome: _FailureOutcome) -> None:
        """Park a job that Celery has given up on."""
        assert self.admission and self.admission.delivery
        dead_letters, delivery = self.admission.dead_letters, self.admission.delivery
        if self.task.acks_late:
            dead_letters.run_ended(delivery)
        dead_letters.keep(FailedJob(delivery, failure, outcome.release, not self.acknowledged))
        self._release()

    @contextmanager
    def _intercepting(self, outcome: _FailureOutcome) -> Iterator[None]:
        """Patch this request in the block, to note its events and hold back its ack or reject."""
        request: Any = self
        send_event, acknowledge, reject = request.send_event, request.acknowledge, request.reject

        def note_event(kind: str, **fields: Any) -> None:
            outcome.events.add(kind)
            send_event(kind, **fields)

        def hold_reject(requeue: bool = False) -> None:
            # A task that was acknowledged before it ran cannot go back, whatever is asked.
            outcome.requeues |= requeue and not self.acknowledged
            outcome.held.append(partial(reject, requeue))

        request.send_event, request.reject = note_event, hold_reject
        request.acknowledge = partial(outcome.held.append, acknowledge)
        try:
            yield
        finally:
            del request.send_event, request.acknowledge, request.reject

    def _failure_record(
        self, error: BaseException, trace: str | None, outcome: _FailureOutcome
    ) -> FailureRecord | None:
        """Return the record to park a failed job with, or None if it must not be parked."""
        if isinstance(error, DoesNotBind):
            return Refusal(Verdict.UNDECODABLE, str(error)).failure_record()
        if outcome.events & _NOT_DEAD or self._already_revoked or isinstance(error, Ignore | Retry):
            return None
        if self.has_returned and self.has_returned():
            # A dead job would be requeued, and that would do its work a second time.
            kind = type(error).__name__
            log.error("Job %s did its work before Celery failed (%s): not kept.", self.id, kind)
            return None
        reason = "crashed" if _is_crash(error) else "exhausted"
        return FailureRecord(State.DEAD, reason, FailureRecord.dead(error).error, trace)


def _is_crash(error: BaseException) -> bool:
    return isinstance(error, WorkerLostError | MemoryError) or not isinstance(error, Exception)
