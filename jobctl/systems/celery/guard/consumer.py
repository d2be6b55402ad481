"""Hooks the guard into a worker as it starts."""

from functools import wraps
from typing import Any

from celery import bootsteps, signals
from celery.worker import state
from celery.worker.control import Panel

from jobctl.guards.counters import flush_all
from jobctl.systems.celery.guard.guard import GUARDS, Guard
from jobctl.systems.celery.guard.keeper import TRY_AGAIN_IN, Keeper
from jobctl.systems.celery.guard.receiving import Receiver
from jobctl.systems.celery.guard.requests import guard_pool, guard_requests
from jobctl.systems.celery.guard.running import watch_binding


def consumer_step(guard: Guard) -> type:
    class JobctlGuard(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)
        keeper: Keeper | None = None
        ticks: Any = None

        def __init__(self, consumer: Any, **options: Any) -> None:
            """Before the pool has forked."""
            super().__init__(consumer, **options)
            guard.gate.check_registries()
            self.enabled = not guard.is_in_memory
            if not self.enabled:
                return
            guard.require_redis()
            GUARDS[guard.app.main] = guard
            guard.take_over_argument_checks()
            watch_binding(guard)
            guard_pool(consumer.pool)
            _tell_running_tasks()
            signals.worker_process_shutdown.connect(_flush_counts)
            create, update = consumer.create_task_handler, consumer.update_strategies

            def update_strategies() -> None:
                guard_requests(guard.app)
                update()

            def create_task_handler() -> Any:
                assert self.keeper
                return Receiver(guard, self.keeper, consumer, create).on_message

            consumer.update_strategies = update_strategies
            consumer.create_task_handler = create_task_handler

        def start(self, consumer: Any) -> None:
            """For each new connection to the broker."""
            self.keeper = self.keeper or Keeper(guard.broker)
            self.ticks = consumer.timer.call_repeatedly(TRY_AGAIN_IN, self.keeper.catch_up)

        def stop(self, consumer: Any) -> None:
            if self.ticks:
                self.ticks.cancel()

        def shutdown(self, consumer: Any) -> None:
            """After the pool's last task has ended."""
            if self.keeper:
                self.keeper.close()

    return JobctlGuard


def _flush_counts(**_: Any) -> None:
    flush_all()


def _tell_running_tasks() -> None:
    """Let `--ask-workers` see each running task's whole message, with its version and its chain."""
    native = Panel.data["active"]

    @wraps(native)
    def active(panel: Any, jobctl: bool = False, **arguments: Any) -> Any:
        if not jobctl:
            return native(panel, **arguments)
        return [_described(request) for request in tuple(state.active_requests)]

    Panel.data["active"] = active


def _described(request: Any) -> dict[str, Any]:
    info: dict[str, Any] = request.info(safe=True)
    admission = getattr(request.message, "jobctl_admission", None)
    if admission and admission.delivery:
        info["envelope"] = admission.delivery.raw.decode(errors="replace")
    return info
