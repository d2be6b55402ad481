"""Works out whether jobs have come and gone unseen in the queues of Bull, which keeps no events."""

from datetime import datetime
from itertools import chain
from typing import NamedTuple

from jobctl.backends.redis import Command
from jobctl.formats.guard_records import from_milliseconds
from jobctl.systems.bullmq.job_format import read_number
from jobctl.systems.bullmq.keys import BULL_INDEXES, ID_COUNTER, LISTS, Namespace

_SAMPLED = 500  # of the jobs that joined each index last


class BullHistory(NamedTuple):
    """What the jobs that a Bull queue keeps show of its past."""

    issued: int  # how many jobs have ever been added
    is_whole: bool  # every one of them is still there
    whole_since: datetime | None  # otherwise, every job that was added since then is
    newest: datetime | None


def read_histories(space: Namespace) -> dict[bytes, BullHistory]:
    """Return the history of each Bull queue, by its base."""
    bases = [base for base, queue in space.queues.items() if queue.is_bull]
    replies = iter(space.server.pipeline([read for base in bases for read in _reads(base)]))
    issued, sizes, members = {}, {}, {}
    for base in bases:
        issued[base] = int(read_number(next(replies)))
        sizes[base] = sum(next(replies) or 0 for _ in BULL_INDEXES)
        members[base] = {member for _ in BULL_INDEXES for member in next(replies) or ()}
    keys = (base + member for base in bases for member in members[base])
    stamps = chain.from_iterable(rows for _, rows in space.server.stream("HGET", keys, "timestamp"))
    found = {}
    for base in bases:
        jobs = [(read_number(next(stamps)), len(member), member) for member in members[base]]
        added = [(stamp, member) for stamp, _, member in sorted(jobs, reverse=True) if stamp]
        found[base] = BullHistory(
            issued[base],
            sizes[base] >= issued[base],
            _whole_since(added, issued[base]),
            from_milliseconds(added[0][0]) if added else None,
        )
    return found


def _reads(base: bytes) -> list[Command]:
    """Return the reads of a queue's counter, then its indexes' sizes, then their newest members."""
    reads: list[Command] = [("GET", base + ID_COUNTER)]
    reads += [("LLEN" if index in LISTS else "ZCARD", base + index) for index in BULL_INDEXES]
    for index in BULL_INDEXES:
        reads.append(("LRANGE" if index in LISTS else "ZREVRANGE", base + index, 0, _SAMPLED - 1))
    return reads


def _whole_since(newest_first: list[tuple[float, bytes]], issued: int) -> datetime | None:
    """Return when the oldest job was added after which none is missing.

    Every job takes a number, even one with an id of its own. So none is missing after a job if as
    many later ones are kept as numbers were issued after its own.
    """
    since, later = None, 0
    for stamp, member in newest_first:
        number = read_number(member) if member.isdigit() else None
        if number and number > issued:  # it was added after the counter was read
            continue
        if number and issued - number == later:
            since = from_milliseconds(stamp)
        later += 1
    return since
