"""The guard for Dramatiq on Redis: `install(broker, registry)`, in workers and producers."""

from functools import partial

import dramatiq
from dramatiq import Message, MessageProxy
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker

from jobctl.errors import UsageError
from jobctl.guards.gate import Gate, require_hooks
from jobctl.guards.ledger import Ledger, NoLedger
from jobctl.registry.registry import Registry
from jobctl.systems.dramatiq.guard.actors import Actors
from jobctl.systems.dramatiq.guard.attendance import Attendance
from jobctl.systems.dramatiq.guard.consumer import Consumer
from jobctl.systems.dramatiq.guard.delivery import Delivery
from jobctl.systems.dramatiq.guard.fence import Fence
from jobctl.systems.dramatiq.guard.sending import Sender
from jobctl.systems.dramatiq.releases import require_supported


def install(broker: dramatiq.Broker, registry: Registry | None = None) -> None:
    """Guard a RedisBroker, or the StubBroker of a test. Call it once, before it is used."""
    require_supported()
    if not isinstance(broker, RedisBroker | StubBroker):
        raise UsageError(f"jobctl's guard needs a RedisBroker, not a {type(broker).__name__}.")
    if any(isinstance(each, Delivery) for each in broker.middleware):
        raise UsageError("jobctl's guard is already installed on this broker. Install it once.")
    require_hooks("Dramatiq", MessageProxy(Message("", "", (), {}, {})), "_message", "_exception")
    gate, patched = Gate(registry), vars(broker)
    actors = Actors(broker, gate)
    ledger: Ledger = NoLedger()
    if isinstance(broker, RedisBroker):
        require_hooks("Dramatiq", broker, "broker_id", "namespace", "client", "consumer_class")
        hooks = ("queued_message_ids", "queue_name", "message_cache", "prefetch")
        require_hooks("Dramatiq", broker.consume("default"), *hooks)
        ledger = Ledger(broker.client, f"{broker.namespace}:")
    broker.add_middleware(Delivery(actors, gate, ledger))
    # Middleware cannot refuse a job with an error of its own, or route a name.
    patched["enqueue"] = Sender(actors, gate, ledger, broker.enqueue).enqueue
    patched["get_actor"] = actors.get
    patched["jobctl_registry"] = registry
    if isinstance(broker, RedisBroker):
        broker.add_middleware(Attendance(broker, ledger, registry))
        broker.add_middleware(fence := Fence(broker))
        # Nor can it see a corrupt message, or make one step of a check and a write.
        patched["consume"] = partial(Consumer, broker, actors, ledger, fence, broker.consume)
        patched["enqueue"] = partial(fence.enqueue, broker.enqueue)
        patched["do_enqueue"] = fence.do_enqueue
