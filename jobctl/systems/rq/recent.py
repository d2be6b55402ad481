"""Reads the finished jobs that RQ still keeps, up to a fixed number of them."""

import math
from datetime import datetime

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.recent import Recent, sample_finished
from jobctl.backends.redis import Command, RedisServer
from jobctl.model import Selection, State
from jobctl.systems.rq.keys import Keys
from jobctl.systems.rq.reader import Scan

MOST_READ = 20_000  # jobs, over all queues
_PAGE = 100


def read_recent(server: RedisServer, keys: Keys, since: datetime) -> Recent:
    """Return a sample of each name among the jobs in the finished registries."""
    scan = Scan(server, keys, Selection(states=frozenset({State.FINISHED})), details=True)
    registries = [keys.of(b"finished", queue) for queue in scan.indexes.queues]
    sizes = {k: n for k, n in zip(registries, server.each("ZCARD", registries), strict=True) if n}
    commands: list[Command] = []
    left = MOST_READ
    # The smallest first, so that what it leaves of its share goes to the larger ones.
    for done, key in enumerate(sorted(sizes, key=sizes.__getitem__)):
        share = min(sizes[key], max(1, left // (len(sizes) - done)))
        commands += (("ZREVRANGE", key, *span) for span in _spans(sizes[key], share))
        left -= share
    ids = dict.fromkeys(each for page in server.pipeline(commands) for each in page or ())
    recent = sample_finished(scan.read(keys.job + each for each in ids), since, server.now())
    if (total := sum(sizes.values())) <= MOST_READ:
        return recent
    what = f"A name that is rare among the {total:,} finished jobs: {len(ids):,} were read."
    return recent._replace(gaps=[Gap(Unseen.RECENT_ENQUEUES, what)])


def _spans(size: int, share: int) -> list[tuple[int, int]]:
    """Return the ranges of ranks in which to read about `share` of a registry's `size` entries.

    A registry is in the order of expiry, so jobs with a short `result_ttl` are far from the top
    however new they are. Half of the share is the top, and half is spread down to the bottom.
    """
    top = size if share == size else math.ceil(share / 2)
    spans = [(start, min(start + _PAGE, top) - 1) for start in range(0, top, _PAGE)]
    if rest := share - top:
        width = max(1, rest // _PAGE)
        count = rest // width
        ends = (size - (size - top) * at // count for at in range(count))
        spans += ((end - width, end - 1) for end in ends)
    return spans
