"""Finds the queues of Bull and of BullMQ 4 or earlier, whose workers count and wake differently."""

import re

from jobctl.backends.redis import Command
from jobctl.systems.bullmq.keys import ACTIVE, COMPLETED, FAILED, WAIT, Namespace

_OLD_RELEASE = re.compile(r"bullmq:[0-4]\.")
_OLD_MARKER = re.compile(rb"0:\d+")  # which stood in `wait`, in place of a job's id


def old_queues(space: Namespace) -> set[bytes]:
    """Return the key prefix of each queue that Bull, or BullMQ 4 or earlier, uses."""
    stated = {base for base, queue in space.queues.items() if _OLD_RELEASE.match(queue.release)}
    stated |= {base for base, queue in space.queues.items() if queue.is_bull}
    unstated = [b for b, queue in space.queues.items() if not (queue.release or queue.is_bull)]
    return stated | _old_by_their_jobs(space, unstated)


def _old_by_their_jobs(space: Namespace, bases: list[bytes]) -> set[bytes]:
    """Judge queues that record no release by the jobs that their workers have started last."""
    if not bases:
        return set()
    reads: list[tuple[bytes, Command]] = []
    for base in bases:
        reads += [(base, ("ZRANGE", base + index, -1, -1)) for index in (FAILED, COMPLETED)]
        reads += [(base, ("LRANGE", base + index, 0, 0)) for index in (ACTIVE, WAIT)]
    replies = space.server.pipeline([command for _, command in reads])
    latest = [(base, found[0]) for (base, _), found in zip(reads, replies, strict=True) if found]
    keys = [base + member for base, member in latest]
    # Release 5 has replaced the counter `attemptsMade` by `atm` and `ats`.
    rows = space.server.each("HMGET", keys, "attemptsMade", "ats")
    old, new = set(), set()
    for (base, member), row in zip(latest, rows, strict=True):
        old_counter, new_counter = row or (None, None)
        if new_counter:
            new.add(base)
        elif old_counter or _OLD_MARKER.fullmatch(member):
            old.add(base)
    return old - new
