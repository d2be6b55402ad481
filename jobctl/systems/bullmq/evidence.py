"""What Redis shows of BullMQ's workers, and of jobs that have come and gone."""

from base64 import b64encode
from collections import Counter
from datetime import datetime, timedelta

from jobctl.backends.counting import latest
from jobctl.backends.evidence import Fleet, Gap, Places
from jobctl.backends.redis import pairs, text, walks
from jobctl.errors import StoreDown, StoreError
from jobctl.formats.guard import from_milliseconds
from jobctl.model import Count, State, Worker
from jobctl.spill import IdTally
from jobctl.systems.bullmq.keys import Namespace

_IN_USE_FOR = timedelta(days=1)
_ROUNDING = timedelta(seconds=1)  # of the times in CLIENT LIST
_STALE = Gap(
    "Nothing here shows a queue in use: no worker, and no event in the last day.",
    "Check --url and --namespace, or add --ignore unseen.",
)
_TRIMMED = Gap(
    "A queue's events do not reach back over the quiet period.",
    "Shorten --quiet-for, raise the queue's streams.events.maxLen, or add --ignore unseen.",
)
_COPY = Gap("Whether a worker that lost a stalled job is still running it.")
_FROZEN = Gap(
    "A job was taken from a stalled worker, and one that is still connected has been idle since.",
    "Resume or stop it (see `jobctl workers`), or add --ignore unseen.",
)
_ON_A_REPLICA = Gap("Workers show only as connections to the primary.", "Point --url at it.")
_UNNAMED = Gap("A worker has lately checked for stalled jobs, and no connection has its name.")


def fleet(space: Namespace) -> Fleet:
    """BullMQ keeps no record of a worker, but names its connection after its queue."""
    server, readers = space.server, {}
    if server.is_replica:
        return Fleet([], _ON_A_REPLICA)
    try:
        lines = b"".join(link.call("CLIENT", "LIST") for link in server.nodes.links).splitlines()
    except StoreDown:
        raise
    except StoreError as error:  # hosted services remove CLIENT
        return Fleet([], Gap("Workers show only in CLIENT LIST.", str(error)))
    for base, queue in space.queues.items():
        readers[text(space.prefix + b64encode(base[len(space.prefix) : -1]))] = (queue.name, True)
        readers[text(base[:-1])] = (queue.name, False)
    now, here = server.now(), str(server.nodes.first.endpoint.database)
    workers: dict[tuple[str, str], Worker] = {}
    for line in lines:
        client = dict(each.partition("=")[::2] for each in text(line).split())
        reader, _, name = client.get("name", "").partition(":w:")
        if reader in readers and client.get("db") == here:
            (read, is_node), address = readers[reader], client["addr"]
            host = address.rpartition(":")[0]
            # A Python worker names every connection of its pools, so those cannot be told apart.
            worker_id = f"{name or read}@{address if is_node else host}"
            started, seen = (now - timedelta(seconds=int(client[each])) for each in ("age", "idle"))
            worker = Worker(worker_id, host, None, (read,), started_at=started, guarded=False)
            worker = workers.setdefault((worker_id, read), worker)
            worker.seen_at = latest(worker.seen_at, seen)
    served = {read for _, read in workers}
    idle = [base for base, queue in space.queues.items() if queue.name not in served]
    is_any_unnamed = any(server.each("EXISTS", [base + b"stalled-check" for base in idle]))
    return Fleet(list(workers.values()), _UNNAMED if is_any_unnamed else None)


def read_events(
    space: Namespace, names: frozenset[str], stored: list[Count], met: IdTally
) -> tuple[list[Count], Places]:
    """The last enqueue of each name among the jobs that are gone, and what events do not show."""
    server, bases = space.server, {base + b"events": base for base in space.queues}
    issued = server.each("GET", [base + b"id" for base in space.queues])
    enqueues: Counter[bytes] = Counter()
    oldest: dict[bytes, datetime | None] = {}
    last: dict[str, datetime | None] = {}
    stalls: dict[str, datetime | None] = {}
    newest, homes = None, {each.queue for each in stored}
    for pages in walks.streams(server, bases):
        added = []
        for key, page in pages.items():
            oldest.setdefault(key, _time(page[0][0]))
            newest = latest(newest, _time(page[-1][0]))
            queue = space.queues[bases[key]].name
            for stamp, flat in page:
                if flat[1] == b"stalled":
                    stalls[queue] = _time(stamp)
                elif flat[1] == b"added":
                    enqueues[key] += 1
                    event = pairs(flat)
                    if (name := text(event.get(b"name", b""))) in names:
                        job_id = space.job_id(bases[key] + event.get(b"jobId", b""))
                        added.append((job_id, name, stamp))
                        homes.add(queue)
        kept = met.counts([job_id for job_id, _, _ in added])
        for job_id, name, stamp in added:
            if job_id not in kept:
                last[name] = latest(last.get(name), _time(stamp))
    # Every job counts in the key `id`, so a stream with fewer has lost its start.
    cut = [
        oldest.get(key)
        for key, number in zip(bases, issued, strict=True)
        if number and number.isdigit() and int(number) > enqueues[key]
    ]
    is_in_use = (newest and server.now() - newest < _IN_USE_FOR) or fleet(space).workers
    # An event has no version, so it counts against every version.
    counts = [Count(name, None, State.FINISHED, last_enqueued_at=at) for name, at in last.items()]
    return counts, Places(
        queues=[] if is_in_use else [_STALE],
        workers=_copies(space, {q: at for q, at in stalls.items() if at and q in homes}),
        other_jobs=[],
        schedules=[],
        producers=[_TRIMMED._replace(until=latest(*cut) if all(cut) else None)] if cut else [],
    )


def _copies(space: Namespace, stalls: dict[str, datetime]) -> list[Gap]:
    """A worker is not stopped when it loses a job. `stalls` has the last one of each queue."""
    if not stalls:
        return []
    is_any_frozen = any(
        worker.seen_at and worker.seen_at - _ROUNDING <= stalls[queue]
        for worker in fleet(space).workers
        for queue in stalls.keys() & (worker.queues or ())
    )
    return [_FROZEN if is_any_frozen else _COPY]


def _time(stamp: bytes) -> datetime | None:
    return from_milliseconds(stamp.partition(b"-")[0])
