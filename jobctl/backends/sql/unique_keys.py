"""Predicts which jobs of a plan a unique index will refuse."""

from collections.abc import Iterable

from jobctl.common.disk_collections import IdCounter


class PlannedKeys:
    """The keys that a plan will take, over all of its batches."""

    def __init__(self) -> None:
        self._taken = IdCounter()  # each key alone, and with the job that takes it

    def conflicts(self, wanted: Iterable[tuple[str, str, bool]]) -> list[str]:
        """Return the ids of the jobs whose key is taken, and reserve the keys of the others.

        Each of `wanted` is a job's id, the key that it needs, and whether a stored job holds that.
        """
        refused = []
        for job_id, key, is_held in wanted:
            claim = [f":{key}", f"{job_id}:{key}"]
            if is_held or list(self._taken.counts(claim)) == claim[:1]:
                refused.append(job_id)
            else:
                self._taken.add(claim)
        return refused
