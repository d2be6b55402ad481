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
from jobctl.systems.celery.guard.app_guard import GUARDS, AppGuard
from jobctl.systems.celery.guard.dead_letters import TRY_AGAIN_IN, DeadLetters
from jobctl.systems.celery.guard.delivery import Receiver
from jobctl.systems.celery.guard.inflight_tracker import InflightTracker
from jobctl.systems.celery.guard.private_names import names_of_worker
from jobctl.systems.celery.guard.request_hooks import (
    drop_withdrawn,
    patch_pool,
    patch_request_classes,
)
from jobctl.systems.celery.guard.task_wrappers import patch_tasks
from jobctl.systems.celery.inflight_records import INSPECT_COMMANDS, WORKER_ID_FIELD
from jobctl.systems.celery.serializers import Serializers


def consumer_step(guard: AppGuard, support: Support) -> type:
    """Return the bootstep that guards a worker of this app."""
    return type("JobctlGuard", (_GuardStep,), {"guard": guard, "support": support})


class _GuardStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """The bootstep that patches a worker, and starts and stops the guard with it."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    guard: AppGuard
    support: Support
    dead_letters: DeadLetters | None = None
    heartbeat: Heartbeat | None = None
    receiver: Receiver | None = None
    ticks: Any = None

    def __init__(self, consumer: Any, **options: Any) -> None:
        """Check and patch the worker. Celery calls this before the pool forks."""
        super().__init__(consumer, **options)
        self.support.require_for_worker()
        self.guard.gate.check_registries()
        self.enabled = not self.guard.is_in_memory
        if not self.enabled:
            return
        self.guard.require_redis()
        GUARDS[self.guard.app.main] = self.guard
        self.manifest = manifest_of(lambda: handlers_of(self.guard.app), [self.guard.registry])
        self.guard.patch_argument_checks()
        patch_tasks(self.guard)
        patch_pool(consumer.pool, self.guard.returns, lambda: self.dead_letters)
        signals.worker_process_shutdown.connect(_flush_counts)
        self._patch_consumer(consumer)

    def _patch_consumer(self, consumer: Any) -> None:
        """Patch `update_strategies` and `create_task_handler`, which run for each connection."""
        create, update = consumer.create_task_handler, consumer.update_strategies

        def update_strategies() -> None:
            patch_request_classes(self.guard.app)
            update()

        def create_task_handler() -> Any:
            assert self.dead_letters
            self.receiver = Receiver(self.guard, self.dead_letters, consumer, create)
            self.heartbeat = self.heartbeat or self._start_heartbeat(self.dead_letters.tracker)
            return self.receiver.on_message

        consumer.update_strategies = update_strategies
        consumer.create_task_handler = create_task_handler

    def _start_heartbeat(self, tracker: InflightTracker) -> Heartbeat:
        serializers = Serializers(self.guard.app.conf).published()
        heartbeat = Heartbeat(
            tracker,
            tracker.worker_id,
            lambda: self.receiver.queues() if self.receiver else (),
            self.manifest,
            lambda: serializers | (self.receiver.connection_state() if self.receiver else {}),
            library=self.support.library,
        )
        heartbeat.start()
        _patch_inspect_commands(tracker.worker_id)
        return heartbeat

    def start(self, consumer: Any) -> None:
        """Start the guard's timer. Celery calls this for each new connection to the broker."""
        require_private_names(names_of_worker(consumer))
        self.dead_letters = self.dead_letters or DeadLetters(
            self.guard.broker, InflightTracker(self.guard.broker, consumer)
        )
        self.ticks = consumer.timer.call_repeatedly(TRY_AGAIN_IN, self._tick, (consumer,))

    def _tick(self, consumer: Any) -> None:
        """Retry pending writes, and drop the delayed jobs that have been withdrawn."""
        assert self.dead_letters
        self.dead_letters.catch_up()
        if self.dead_letters.tracker.has_withdrawals:
            self.dead_letters.tracker.has_withdrawals = False
            drop_withdrawn(consumer)

    def stop(self, consumer: Any) -> None:
        """Stop the timer. If the worker is shutting down, stop consuming and publish that."""
        if self.ticks:
            self.ticks.cancel()
        if self.heartbeat and self.receiver and consumer.blueprint.state != bootsteps.RUN:
            self.receiver.stop()
            self.heartbeat.stopping()

    def shutdown(self, consumer: Any) -> None:
        """Make the last writes and end the heartbeat, after the pool's last task has ended."""
        if self.dead_letters:
            self.dead_letters.close()
        if self.heartbeat:
            self.heartbeat.leave()


def _patch_inspect_commands(worker_id: str) -> None:
    """Patch the remote control commands that `--ask-workers` sends."""
    for command in INSPECT_COMMANDS:
        Panel.data[command] = _with_jobctl_reply(Panel.data[command], worker_id)


def _flush_counts(**_: Any) -> None:
    flush_all()


def _with_jobctl_reply(original: Callable[..., Any], worker_id: str) -> Callable[..., Any]:
    """Wrap an inspect command to tell jobctl that this worker's jobs are already in Redis."""

    @wraps(original)
    def answer(panel: Any, jobctl: bool = False, **arguments: Any) -> Any:
        return {WORKER_ID_FIELD: worker_id} if jobctl else original(panel, **arguments)

    return answer
