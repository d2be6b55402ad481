"""Hooks the guard into a worker as it starts."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from celery import bootsteps, signals
from celery.worker.control import Panel

from jobctl.guards.counters import flush_all
from jobctl.guards.heartbeat import Heartbeat, manifest_of
from jobctl.guards.startup_checks import Support, require_private_names
from jobctl.systems.celery.app_registry import handlers_of
from jobctl.systems.celery.guard.guard import GUARDS, Guard
from jobctl.systems.celery.guard.holdings import Holdings
from jobctl.systems.celery.guard.keeper import TRY_AGAIN_IN, Keeper
from jobctl.systems.celery.guard.private_names import names_of_worker
from jobctl.systems.celery.guard.receiving import Receiver
from jobctl.systems.celery.guard.requests import drop_withdrawn, guard_pool, guard_requests
from jobctl.systems.celery.guard.running import watch_tasks
from jobctl.systems.celery.held import ASKED, ON_RECORD
from jobctl.systems.celery.serializers import Serializers


def consumer_step(guard: Guard, support: Support) -> type:
    class JobctlGuard(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)
        keeper: Keeper | None = None
        presence: Heartbeat | None = None
        receiver: Receiver | None = None
        ticks: Any = None

        def __init__(self, consumer: Any, **options: Any) -> None:
            """Before the pool has forked."""
            super().__init__(consumer, **options)
            support.require_for_worker()
            guard.gate.check_registries()
            self.enabled = not guard.is_in_memory
            if not self.enabled:
                return
            guard.require_redis()
            GUARDS[guard.app.main] = guard
            self.manifest = manifest_of(lambda: handlers_of(guard.app), [guard.registry])
            guard.take_over_argument_checks()
            watch_tasks(guard)
            guard_pool(consumer.pool, guard.returns, lambda: self.keeper)
            signals.worker_process_shutdown.connect(_flush_counts)
            create, update = consumer.create_task_handler, consumer.update_strategies

            def update_strategies() -> None:
                guard_requests(guard.app)
                update()

            def create_task_handler() -> Any:
                assert self.keeper
                self.receiver = Receiver(guard, self.keeper, consumer, create)
                self.presence = self.presence or self._present(self.keeper.holdings)
                return self.receiver.on_message

            consumer.update_strategies = update_strategies
            consumer.create_task_handler = create_task_handler

        def _present(self, holdings: Holdings) -> Heartbeat:
            serializers = Serializers(guard.app.conf).published()
            presence = Heartbeat(
                holdings,
                holdings.worker_id,
                lambda: self.receiver.queues() if self.receiver else (),
                self.manifest,
                lambda: serializers | (self.receiver.condition() if self.receiver else {}),
                library=support.library,
            )
            presence.start()
            for question in ASKED:
                Panel.data[question] = _referring(Panel.data[question], holdings.worker_id)
            return presence

        def start(self, consumer: Any) -> None:
            """For each new connection to the broker."""
            require_private_names(names_of_worker(consumer))
            self.keeper = self.keeper or Keeper(guard.broker, Holdings(guard.broker, consumer))
            self.ticks = consumer.timer.call_repeatedly(TRY_AGAIN_IN, self._tick, (consumer,))

        def _tick(self, consumer: Any) -> None:
            assert self.keeper
            self.keeper.catch_up()
            if self.keeper.holdings.has_withdrawals:
                self.keeper.holdings.has_withdrawals = False
                drop_withdrawn(consumer)

        def stop(self, consumer: Any) -> None:
            if self.ticks:
                self.ticks.cancel()
            if self.presence and self.receiver and consumer.blueprint.state != bootsteps.RUN:
                self.receiver.stop()
                self.presence.stopping()

        def shutdown(self, consumer: Any) -> None:
            """After the pool's last task has ended."""
            if self.keeper:
                self.keeper.close()
            if self.presence:
                self.presence.leave()

    return JobctlGuard


def _flush_counts(**_: Any) -> None:
    flush_all()


def _referring(native: Callable[..., Any], worker_id: str) -> Callable[..., Any]:
    """Tells `--ask-workers` that the store has this worker's jobs already."""

    @wraps(native)
    def answer(panel: Any, jobctl: bool = False, **arguments: Any) -> Any:
        return {ON_RECORD: worker_id} if jobctl else native(panel, **arguments)

    return answer
