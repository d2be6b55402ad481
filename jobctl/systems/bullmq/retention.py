"""When BullMQ will delete a failed job.

Each time that a job fails, its `removeOnFail` trims all the failed jobs of its queue, whatever
their own options say. So the strictest rule in a queue holds for every job in it.
"""

import math
from datetime import datetime, timedelta
from itertools import compress
from typing import Any

from jobctl.formats.guard_records import from_milliseconds
from jobctl.formats.payload import load_json
from jobctl.systems.bullmq.keys import (
    COMPLETED,
    DELAYED,
    FAILED,
    LISTS,
    PARENTS,
    PRIORITIZED,
    Namespace,
)

_SAMPLED = 250  # jobs, at each end of each index
_INDEXES = (*LISTS, PRIORITIZED, DELAYED, PARENTS, FAILED, COMPLETED)


class Retention:
    """The strictest rule seen in each queue. Queues are known by the start of their keys."""

    def __init__(self, space: Namespace, of_workers: timedelta | None) -> None:
        self._space, self._server = space, space.server
        self._of_workers = of_workers.total_seconds() if of_workers else math.inf
        self._ages: dict[bytes, float] = {}  # in seconds
        self._counts: dict[bytes, int] = {}
        # The score of the newest failed job that a rule by count deletes at the next failure.
        self._cutoffs: dict[bytes, float] = {}
        self._sampled_at: datetime | None = None

    def note_rule(self, base: bytes, options: dict[str, Any]) -> None:
        """Take the rule of one job into account."""
        if not (rule := options.get("removeOnFail")):
            return
        age, count = None, rule
        if isinstance(rule, dict):
            age, count = rule.get("age"), rule.get("count")
        if count == 0:  # such a job deletes itself, and no other
            return
        if isinstance(age, int | float) and 0 <= age < 2**40:
            self._ages[base] = min(age, self._ages.get(base, age))
        if type(count) is int and 0 < count < 2**40:
            self._counts[base] = min(count, self._counts.get(base, count))

    def expires_at(self, base: bytes, failed_score: float) -> datetime | None:
        """Return the time from which the next failure in its queue may delete a failed job."""
        if not self._sampled_at:
            self._sample()
        seconds = min(self._ages.get(base, math.inf), self._of_workers)
        times = [] if seconds == math.inf else [from_milliseconds(failed_score + seconds * 1000)]
        if failed_score <= self._cutoffs.get(base, -1):
            times.append(self._sampled_at)
        return min(filter(None, times), default=None)

    def _sample(self) -> None:
        """Read the rules at both ends of each index, in the queues that have failed jobs."""
        server, bases = self._server, list(self._space.queues)
        self._sampled_at = server.now()
        bases = list(compress(bases, server.each("ZCARD", [base + FAILED for base in bases])))
        reads = [
            (base, ("LRANGE" if index in LISTS else "ZRANGE", base + index, *span))
            for base in bases
            for index in _INDEXES
            for span in ((0, _SAMPLED - 1), (-_SAMPLED, -1))
        ]
        base_of: dict[bytes, bytes] = {}
        for (base, _), members in zip(reads, server.pipeline([r for _, r in reads]), strict=True):
            base_of |= {base + member: base for member in members or ()}
        for keys, replies in server.stream("HGET", base_of, "opts"):
            for key, stored in zip(keys, replies, strict=True):
                if b"removeOnFail" in (stored or b"") and type(found := load_json(stored)) is dict:
                    self.note_rule(base_of[key], found)
        self._find_cutoffs()

    def _find_cutoffs(self) -> None:
        """Find the newest failed job that each queue's rule by count would delete."""
        reads = [
            ("ZRANGE", base + FAILED, -count, -count, "WITHSCORES")
            for base, count in self._counts.items()
        ]
        for base, reply in zip(self._counts, self._server.pipeline(reads), strict=True):
            if reply:
                self._cutoffs[base] = float(reply[1])
