"""The guard for Dramatiq on Redis: `install(broker, registry)`, in workers and producers."""

from functools import partial

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker

from jobctl.common.supported_releases import DRAMATIQ
from jobctl.errors import UsageError
from jobctl.guards.admission import Gate
from jobctl.guards.redis_stats import GuardStats, NoGuardStats
from jobctl.guards.startup_checks import check_support
from jobctl.registry.registry import Registry
from jobctl.systems.dramatiq.guard.actor_lookup import Actors
from jobctl.systems.dramatiq.guard.delivery import Admission, StartupCheck
from jobctl.systems.dramatiq.guard.heartbeat import WorkerHeartbeat
from jobctl.systems.dramatiq.guard.private_names import private_names
from jobctl.systems.dramatiq.guard.producer import Sender
from jobctl.systems.dramatiq.guard.revoked_messages import RevocationCheck
from jobctl.systems.dramatiq.guard.worker import GuardedConsumer


def install(broker: dramatiq.Broker, registry: Registry | None = None) -> None:
    """Guard a RedisBroker, or the StubBroker of a test. Call it once, before it is used."""
    if not isinstance(broker, RedisBroker | StubBroker):
        raise UsageError(f"jobctl's guard needs a RedisBroker, not a {type(broker).__name__}.")
    if any(isinstance(each, StartupCheck) for each in broker.middleware):
        raise UsageError("jobctl's guard is already installed on this broker. Install it once.")
    support = check_support(DRAMATIQ, dramatiq.__version__, private_names(broker))
    gate, patched = Gate(registry), vars(broker)
    actors = Actors(broker, gate)
    stats: GuardStats = NoGuardStats()
    if isinstance(broker, RedisBroker) and support.has_private_names:
        stats = GuardStats(broker.client, f"{broker.namespace}:")
    broker.add_middleware(StartupCheck(gate, support))
    # Middleware cannot refuse a job with an error of its own, or route a name.
    patched["enqueue"] = Sender(actors, gate, stats, broker.enqueue).enqueue
    patched["get_actor"] = actors.get
    patched["jobctl_registry"] = registry
    if not support.has_private_names:
        return  # no worker starts, but a job must still be stamped, or it is read as version 1
    broker.add_middleware(Admission(actors, gate, stats))
    if isinstance(broker, RedisBroker):
        broker.add_middleware(WorkerHeartbeat(broker, stats, registry, support.library))
        broker.add_middleware(revocations := RevocationCheck(broker))
        # Nor can it see a corrupt message, or make one step of a check and a write.
        patched["consume"] = partial(
            GuardedConsumer, broker, actors, stats, revocations, broker.consume
        )
        patched["enqueue"] = partial(revocations.enqueue, broker.enqueue)
        patched["do_enqueue"] = revocations.do_enqueue
