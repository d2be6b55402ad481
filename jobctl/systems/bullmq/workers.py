"""Finds BullMQ's workers among the connections to Redis."""

from base64 import b64encode
from collections.abc import Sequence

from jobctl.backends.counting import latest
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import server_info, text
from jobctl.model import Worker
from jobctl.systems.bullmq.keys import Namespace

_ON_A_REPLICA = Gap(
    Unseen.WORKERS, "Workers show only as connections to the primary.", "Point --url at it."
)
_NO_CLIENT_LIST = Gap(
    Unseen.WORKERS,
    "Workers show only in CLIENT LIST.",
    "Grant this user +client|list, if the server has it.",
)
_UNNAMED = Gap(
    Unseen.WORKERS, "A worker has lately checked for stalled jobs, and no connection has its name."
)


def fleet(space: Namespace) -> Fleet:
    """Return the connected workers. BullMQ keeps no record of them, but names their connections."""
    server = space.server
    if server.is_replica:
        return Fleet([], _ON_A_REPLICA)
    if (connections := server_info.list_clients(server)) is None:
        return Fleet([], _NO_CLIENT_LIST)
    workers = _workers_among(space, connections)
    served = {queue for worker in workers for queue in worker.queues or ()}
    idle = [base for base, queue in space.queues.items() if queue.name not in served]
    is_any_unnamed = any(server.each("EXISTS", [base + b"stalled-check" for base in idle]))
    return Fleet(workers, _UNNAMED if is_any_unnamed else None)


def _workers_among(space: Namespace, connections: Sequence[server_info.Client]) -> list[Worker]:
    """Return a worker for each connection that is named after one of the queues."""
    # A Node worker spells its queue's name in base64, and a Python worker as it is.
    readers = {}
    for base, queue in space.queues.items():
        readers[text(space.prefix + b64encode(base[len(space.prefix) : -1]))] = (queue.name, True)
        readers[text(base[:-1])] = (queue.name, False)
    now, here = space.server.now(), server_info.own_database(space.server)
    workers: dict[tuple[str, str], Worker] = {}
    for client in connections:
        reader, _, name = client.name.partition(":w:")
        if reader not in readers or client.database != here:
            continue
        read, is_node = readers[reader]
        # A Python worker names every connection of its pools, so those cannot be told apart.
        worker_id = f"{name or read}@{client.address if is_node else client.host}"
        worker = Worker(worker_id, client.host, None, (read,), guarded=False)
        worker.started_at = now - client.age
        worker = workers.setdefault((worker_id, read), worker)
        worker.seen_at = latest(worker.seen_at, now - client.idle)
    return list(workers.values())


def is_listed(found: Fleet) -> bool:
    """Return whether the fleet comes from the primary's list of connections."""
    return found.gap not in (_ON_A_REPLICA, _NO_CLIENT_LIST)
