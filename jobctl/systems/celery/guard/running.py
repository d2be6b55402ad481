"""Hands a task its upcast arguments, and keeps it as dead if Celery gives up on it."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import redis
from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import Ignore, Retry, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker import state
from celery.worker.control import Panel

from jobctl.formats.guard import Parking
from jobctl.guards.gate import log
from jobctl.model import State
from jobctl.systems.celery.guard.broker import Broker
from jobctl.systems.celery.guard.guard import HAS_RETRY, Guard
from jobctl.systems.celery.parked import REQUEUED_AS

TRY_AGAIN_IN = 2.0  # seconds, after Redis has refused a write

# A failure that ends in one of these is not the end of the job, or is an end that was asked for.
_NOT_DEAD = {"task-retried", "task-succeeded", "task-revoked", "task-cancelled"}


def park(broker: Broker, message: Any, job_id: str, parking: Parking) -> bool:
    followed_as = str(message.properties.get(REQUEUED_AS, ""))
    try:
        broker.park(message.jobctl_popped, parking, job_id, str(message.delivery_tag), followed_as)
    except redis.RedisError as error:
        log.error("Job %s could not be parked, which will be tried again: %r", job_id, error)
        return False
    log.warning("Job %s is %s (%s).", job_id, parking.state, parking.reason)
    return True


def guard_requests(guard: Guard, consumer: Any) -> None:
    """Put the guard in front of each task's Request class, which may be the application's own."""
    for task in guard.app.tasks.values():
        if not issubclass(base := symbol_by_name(task.Request), _Guarded):
            shared = {"jobctl_guard": guard, "jobctl_consumer": consumer}
            task.Request = type(base.__name__, (_Guarded, base), shared)


class _Guarded:
    jobctl_guard: Guard
    jobctl_consumer: Any
    # Celery's own.
    id: str
    message: Any
    acknowledged: bool
    on_success: Any

    _has_ended = False

    def __init__(self, message: Any, *args: Any, **options: Any) -> None:
        if body := getattr(message, "jobctl_body", None):
            if options.get("decoded"):  # protocol 1, whose links Celery has picked out
                body = (*body[:2], options["body"][2])
            # Also where nothing was upcast: the child is spared a second decoding.
            options["body"], options["decoded"] = body, True
        super().__init__(message, *args, **options)  # type: ignore[call-arg]
        if REQUEUED_AS in message.properties:
            # Celery subclasses this class for speed, and its `on_success` calls no `super`.
            self.on_success = partial(self._on_followed_result, self.on_success)

    def _on_followed_result(self, native: Any, result: Any, **options: Any) -> None:
        native(result, **options)
        if not self._has_ended:
            self._report(is_retrying=False)

    def _report(self, *, is_retrying: bool) -> None:
        if followed_as := self.message.properties.get(REQUEUED_AS):
            self.jobctl_guard.broker.report(str(followed_as), is_retrying=is_retrying)

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        native: Any = super()
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        fail = partial(native.on_failure, exc_info, *args, **options)
        if getattr(exc_info, HAS_RETRY, False):
            self._has_ended = True
            self._report(is_retrying=True)
        self._end(fail, error, exc_info.traceback)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        native: Any = super()
        if soft:
            native.on_timeout(soft, timeout)
        else:
            self._end(partial(native.on_timeout, soft, timeout), TimeLimitExceeded(timeout), None)

    def _end(self, native: Callable[[], None], error: BaseException, trace: str | None) -> None:
        """Let Celery decide, watch what it does, and hold its acknowledgement back until parked."""
        if self._has_ended or not getattr(self.message, "jobctl_popped", None):
            return native()
        self._has_ended = True
        request: Any = self
        events: set[str] = set()
        held: list[Callable[[], None]] = []
        send_event, acknowledge, reject = request.send_event, request.acknowledge, request.reject

        def note_event(kind: str, **fields: Any) -> None:
            events.add(kind)
            send_event(kind, **fields)

        def hold_reject(requeue: bool = False) -> None:
            # A task that was acknowledged before it ran cannot go back, whatever is asked.
            if requeue and not self.acknowledged:
                events.add("task-retried")
            held.append(partial(reject, requeue))

        hooks = {
            "send_event": note_event,
            "acknowledge": lambda: held.append(acknowledge),
            "reject": hold_reject,
        }
        vars(self).update(hooks)
        try:
            native()
        finally:
            for name in hooks:
                del vars(self)[name]
            if events & _NOT_DEAD or isinstance(error, Ignore | Retry) or self._was_stopped(held):
                self._report(is_retrying="task-retried" in events)
                for release in held:
                    release()
            else:
                self._keep(_death(error, trace), held)
        return None

    def _was_stopped(self, held: list[Any]) -> bool:
        """Revoked, or cancelled and left claimed, so that it is delivered again."""
        request: Any = self
        stays_claimed = not (self.acknowledged or held)
        return bool(request._already_revoked or (request._already_cancelled and stays_claimed))

    def _keep(self, parking: Parking, held: list[Callable[[], None]]) -> None:
        if park(self.jobctl_guard.broker, self.message, str(self.id), parking):
            for release in held:
                release()
        else:
            self.jobctl_consumer.timer.call_after(TRY_AGAIN_IN, self._keep, (parking, held))


def _death(error: BaseException, trace: str | None) -> Parking:
    is_crash = isinstance(error, WorkerLostError | MemoryError) or not isinstance(error, Exception)
    reason = "crashed" if is_crash else "exhausted"
    return Parking(State.DEAD, reason, Parking.dead(error).error, trace)


def tell_running_tasks() -> None:
    """Let `--ask-workers` see each running task's whole message, with its version and its chain."""
    native = Panel.data["active"]

    @wraps(native)
    def active(panel: Any, jobctl: bool = False, **arguments: Any) -> Any:
        if not jobctl:
            return native(panel, **arguments)
        return [
            {**request.info(safe=True), "envelope": popped.raw.decode(errors="replace")}
            if (popped := getattr(request.message, "jobctl_popped", None))
            else request.info(safe=True)
            for request in tuple(state.active_requests)
        ]

    Panel.data["active"] = active
