"""Predicts which jobs of a plan a unique index will refuse."""

from collections.abc import Iterable

from jobctl.common.disk_collections import IdCounter
from jobctl.model import SkipReason


class PlannedKeys:
    """The keys that a plan will take, over all of its batches."""

    def __init__(self) -> None:
        self._taken = IdCounter()  # each key alone, and with the job that takes it

    def conflicts(self, wanted: Iterable[tuple[str, str, bool]]) -> dict[str, SkipReason]:
        """Each is a job's id, the key that it needs, and whether a stored job holds that."""
        skips = {}
        for job_id, key, is_held in wanted:
            claim = [f":{key}", f"{job_id}:{key}"]
            if is_held or list(self._taken.counts(claim)) == claim[:1]:
                skips[job_id] = SkipReason.CONFLICT
            else:
                self._taken.add(claim)
        return skips
