"""Follows an admitted job in the worker's main process, and keeps it if Celery gives up on it."""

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
from jobctl.systems.celery.guard.broker import Delivery
from jobctl.systems.celery.guard.holdings import Holding, forget
from jobctl.systems.celery.guard.keeper import TRY_AGAIN_IN, Ended, Keeper
from jobctl.systems.celery.guard.returns import Returns
from jobctl.systems.celery.guard.running import HAS_RETRY, DoesNotBind, Run, trace_guarded

# A failure that ends in one of these is not the end of the job, or is an end that was asked for.
_NOT_DEAD = {"task-retried", "task-succeeded", "task-revoked", "task-cancelled"}


class Admission(NamedTuple):
    """The attribute `jobctl_admission` of a message that goes on to Celery."""

    keeper: Keeper
    consumer: Any
    delivery: Delivery | None  # None for a broadcast
    holding: Holding | None  # None if it could not be recorded
    version: int | None
    body: tuple[Any, Any, Any] | None  # arguments, keywords and links, unless they are as stored


def guard_requests(app: Any) -> None:
    """Put the guard in front of each task's Request class, which may be the application's own."""
    for task in app.tasks.values():
        if not issubclass(base := symbol_by_name(task.Request), GuardedRequest):
            task.Request = type(base.__name__, (GuardedRequest, base), {})


def guard_pool(pool: Any, returns: Returns, get_keeper: Callable[[], Keeper | None]) -> None:
    """Celery subclasses each Request class for speed, and there starts a task with no `super`."""
    native = pool.apply_async
    is_in_process = pool.is_green or isinstance(pool, solo.TaskPool | thread.TaskPool)

    @wraps(native)
    def apply_async(target: Any, args: Any = None, *more: Any, **options: Any) -> Any:
        request = getattr(options.get("accept_callback"), "__self__", None)
        if isinstance(request, GuardedRequest) and (admission := request.admission):
            number = returns.next_run()
            request.has_returned = lambda: number in returns
            run = Run(request.app.main, admission.version, bool(admission.delivery), number)
            target, args = trace_guarded, (run, target, *args)
            if is_in_process:
                target = partial(request.run_in_process, target)
                request.note_running()
            options["callback"] = partial(request.on_result, options["callback"])
        elif (keeper := get_keeper()) and (end := keeper.holdings.keep_during_pool_call()):
            for name in ("callback", "error_callback"):
                options[name] = partial(_call_back, end, options.get(name))
        return native(target, args, *more, **options)

    pool.apply_async = apply_async


def _call_back(end: Callable[[], None], native: Any, *args: Any, **options: Any) -> Any:
    end()
    return native(*args, **options) if native else None


def drop_withdrawn(consumer: Any) -> None:
    """Free the memory and the prefetch slots of delayed jobs that will never start here."""
    for entry in [each.entry for each in list(consumer.timer.schedule.queue)]:
        request = entry.args[0] if entry.args else None
        if isinstance(request, GuardedRequest) and request.holding and request.holding.is_withdrawn:
            # Not every pool's timer heeds a cancellation.
            entry.fun, entry.args = noop, ()
            consumer.qos.decrement_eventually()
            request.drop()


class _Intent:
    """What Celery does about a failure: the events that it sends, and the acknowledgement."""

    def __init__(self) -> None:
        self.events: set[str] = set()
        self.held: list[Callable[[], None]] = []
        self.requeues = False

    def release(self) -> None:
        for each in self.held:
            each()


class GuardedRequest:
    # Celery's own.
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
        self.holding = self.admission.holding if self.admission else None
        if body := self.admission and self.admission.body:
            if options.get("decoded"):  # protocol 1, whose links Celery has picked out
                body = (*body[:2], options["body"][2])
            options["body"], options["decoded"] = body, True
            # The pool would have decoded a body of its own, which nothing here can change.
            self._pool_body = deepcopy(body)
        super().__init__(message, *args, **options)  # type: ignore[call-arg]

    @property
    def body(self) -> Any:
        return self._pool_body or super().body  # type: ignore[misc]

    def revoked(self) -> bool:
        """Celery's last question before it hands a reserved job to the pool."""
        if self in state.reserved_requests and not self._may_start():
            return True
        return super().revoked()  # type: ignore[misc,no-any-return]

    def _may_start(self) -> bool:
        if not (self.admission and self.holding) or self.holding.request:
            return True
        try:
            # A later delivery is counted only once it begins, or waiting would pass for crashing.
            count = None if self._is_redelivered() else self._counted_delivery()
            if self.admission.keeper.holdings.start(self.holding, self, count):
                return True
        except Exception as error:
            is_unanswered = isinstance(error, redis.RedisError) and not isinstance(
                error, redis.ResponseError
            )
            if not (self.holding.has_eta and is_unanswered):
                log.warning("The start of job %s was not recorded: %r", self.id, error)
                return True
            # It may have been edited, and Celery too gives up delayed jobs without its broker.
            log.warning("Job %s waits until Redis answers: %r", self.id, error)
            self.admission.consumer.timer.call_after(TRY_AGAIN_IN, self._try_again)
            return False
        self.drop()
        return False

    def _is_redelivered(self) -> bool:
        return bool(self.message.delivery_info.get("redelivered"))

    def _counted_delivery(self) -> Delivery | None:
        """Return the delivery if its runs are counted: only a late one comes back after a crash."""
        return self.admission.delivery if self.admission and self.task.acks_late else None

    def _try_again(self) -> None:
        if self.admission and self in state.reserved_requests:
            self.admission.consumer.on_task_request(self)

    def drop(self) -> None:
        log.info("Job %s was changed, or given to another worker, and does not start.", self.id)
        namesake = state.requests.get(self.id, self)
        state.task_ready(self)
        if namesake is not self:
            state.requests[self.id] = namesake
        forget(self.message)

    def note_running(self) -> None:
        if self.admission and self.holding:
            with recording_failures.on_failure(self.holding, "that a job is running"):
                self.admission.keeper.holdings.run(self.holding, self)

    def _release(self) -> None:
        if self.admission and self.holding:
            with self._ending():
                self.admission.keeper.holdings.release(self.holding)

    def _finish(self, *, is_retrying: bool) -> None:
        """Record the end of a run that is neither parked nor delivered again."""
        if not (self.admission and self.admission.delivery and self.holding):
            return self._release()
        with self._ending():
            self.admission.keeper.finish(
                self.holding,
                self.admission.delivery,
                is_late=self.task.acks_late,
                is_retrying=is_retrying,
            )
        return None

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """Log an error of the block. The job then stays on record, so it needs no doubt."""
        recording_failures.settle(self.holding)
        try:
            yield
        except Exception as error:
            log.warning("The end of job %s was not recorded: %r", self.id, error)

    def on_accepted(self, *args: Any, **options: Any) -> None:
        self.note_running()
        self._count_run()
        super().on_accepted(*args, **options)  # type: ignore[misc]

    def _count_run(self) -> None:
        if not (self.admission and (delivery := self._counted_delivery())):
            return
        if self.holding and self.holding.has_had_round_trip and not self._is_redelivered():
            self.holding.undo_count = None  # the check before its start has counted it
        else:
            self.admission.keeper.run_began(delivery)

    def run_in_process(self, target: Callable[..., Any], *args: Any) -> Any:
        """Only prefork reports an error of Celery's own, as when it cannot store the failure."""
        try:
            return target(*args)
        except Exception as error:
            self._fail(lambda: None, error, traceback.format_exc(), has_retry=False)
            raise

    def on_result(self, native: Callable[..., None], result: Any, **options: Any) -> None:
        has_failed = result[0]
        if not has_failed:
            self._finish(is_retrying=False)
            return native(result, **options)
        try:
            return native(result, **options)
        finally:
            if not self._has_ended:
                self._release()

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        fail = partial(super().on_failure, exc_info, *args, **options)  # type: ignore[misc]
        self._fail(fail, error, exc_info.traceback, has_retry=hasattr(exc_info, HAS_RETRY))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        native = partial(super().on_timeout, soft, timeout)  # type: ignore[misc]
        if soft:
            native()
        else:
            self._fail(native, TimeLimitExceeded(timeout), None, has_retry=False)

    def _fail(
        self, native: Callable[[], None], error: BaseException, trace: str | None, has_retry: bool
    ) -> None:
        """Let Celery decide, watch what it does, and hold its acknowledgement back until parked."""
        if self._has_ended:
            return native()
        if not (self.admission and self.admission.delivery):
            try:
                return native()
            finally:
                self._release()
        intent = _Intent()
        try:
            with self._watched(intent):
                native()
        finally:
            # A hard time limit comes here twice, and Celery may decide only the second time.
            self._has_ended = self.acknowledged or bool(intent.held)
            if intent.requeues or not self._has_ended:
                self._give_back(error, intent)
            elif not has_retry and (parking := self._parking(error, trace, intent)):
                self._keep(parking, intent)
            else:
                self._finish(is_retrying=has_retry or "task-retried" in intent.events)
                intent.release()
        return None

    def _give_back(self, error: BaseException, intent: _Intent) -> None:
        """Record the end of a run whose job Celery delivers again."""
        assert self.admission and self.admission.delivery
        keeper, delivery = self.admission.keeper, self.admission.delivery
        may_loop = _is_crash(error) and not self._already_cancelled
        if self.task.acks_late and not may_loop:
            keeper.run_ended(delivery)
        keeper.report(delivery, is_retrying=True)
        intent.release()
        self._release()

    def _keep(self, parking: FailureRecord, intent: _Intent) -> None:
        """Park a job that Celery has given up on."""
        assert self.admission and self.admission.delivery
        keeper, delivery = self.admission.keeper, self.admission.delivery
        if self.task.acks_late:
            keeper.run_ended(delivery)
        keeper.keep(Ended(delivery, parking, intent.release, not self.acknowledged))
        self._release()

    @contextmanager
    def _watched(self, intent: _Intent) -> Iterator[None]:
        request: Any = self
        send_event, acknowledge, reject = request.send_event, request.acknowledge, request.reject

        def note_event(kind: str, **fields: Any) -> None:
            intent.events.add(kind)
            send_event(kind, **fields)

        def hold_reject(requeue: bool = False) -> None:
            # A task that was acknowledged before it ran cannot go back, whatever is asked.
            intent.requeues |= requeue and not self.acknowledged
            intent.held.append(partial(reject, requeue))

        request.send_event, request.reject = note_event, hold_reject
        request.acknowledge = partial(intent.held.append, acknowledge)
        try:
            yield
        finally:
            del request.send_event, request.acknowledge, request.reject

    def _parking(
        self, error: BaseException, trace: str | None, intent: _Intent
    ) -> FailureRecord | None:
        if isinstance(error, DoesNotBind):
            return Refusal(Verdict.UNDECODABLE, str(error)).parking()
        if intent.events & _NOT_DEAD or self._already_revoked or isinstance(error, Ignore | Retry):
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
