"""Finds out which tasks the workers have, before a change hands them a job."""

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.errors import StoreDown, StoreError
from jobctl.systems.celery.held import node_of
from jobctl.systems.celery.namespace import Namespace
from jobctl.systems.celery.workers import WorkerSnapshot

_DENIED = "This user may not ask the workers. Grant it +lpush +expire +del +publish allchannels."


def asked_fleet(space: Namespace, ledger: RedisGuardRecords) -> Fleet:
    """Return the workers, with the task names of those that have no guard.

    No message is sent where every mailbox and connection belongs to a guarded worker.
    """
    unasked = WorkerSnapshot(space, ledger, asks_workers=False)
    guarded_nodes = {node_of(worker_id) for worker_id in unasked.guarded}
    if space.nodes() <= guarded_nodes and not unasked.may_have_unrecorded_workers():
        return Fleet(list(unasked.guarded.values()))
    try:
        return WorkerSnapshot(space, ledger, asks_workers=True).fleet
    except StoreDown:
        raise
    except StoreError as error:
        reason = _DENIED if isinstance(error, Denied) else f"The workers were not asked. {error}"
    # An application whose workers are all guarded needs no grant to ask them.
    if unasked.fleet.gap or unasked.has_unguarded:
        return Fleet(unasked.fleet.workers, Gap(Unseen.WORKERS, reason))
    return unasked.fleet
