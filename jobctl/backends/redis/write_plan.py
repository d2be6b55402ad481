"""What a change will do to a batch of jobs on Redis. A dry run and the write share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jobctl.backends.redis.server import RedisServer
from jobctl.backends.redis.writes import Write
from jobctl.model import HELD_BACK, Job, Skip, SkipReason


@dataclass
class WritePlan:
    """Each job's write or skip, by its id, and the notes that the user should see."""

    writes: dict[str, Write] = field(default_factory=dict)
    skips: dict[str, Skip] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, job: Job, plan_job: Callable[[Job], Write | Skip]) -> None:
        """Add what `plan_job` decides. A job whose damaged record makes it raise is `corrupt`."""
        try:
            planned = plan_job(job)
        except (ValueError, TypeError, KeyError):
            planned = Skip(SkipReason.CORRUPT)
        if isinstance(planned, Write):
            self.writes[job.id] = planned
        else:
            self.skips[job.id] = planned

    def skip_present(self, server: RedisServer) -> None:
        """Skip each job that its write would find in the store, so that a restore's plan is true.

        A check that gives PRESENT is a plain command, whose reply is 0 or none for an absent job.
        """
        reads = [
            (job_id, tuple(read))
            for job_id, write in self.writes.items()
            for skip, _, *read in write.checks
            if skip == SkipReason.PRESENT
        ]
        replies = server.pipeline([read for _, read in reads])
        for (job_id, _), reply in zip(reads, replies, strict=True):
            if reply:
                self.writes.pop(job_id, None)
                self.skips[job_id] = Skip(SkipReason.PRESENT)

    def keep_bundles_whole(self, jobs: Sequence[Job]) -> None:
        """Make the writes of each bundle go together, and skip them if one of its jobs is skipped.

        The jobs of a bundle must be neighbours, and have been added in the order of their writes.
        """
        broken = {job.bundle for job in jobs if job.id in self.skips}
        for job in jobs:
            if not (job.bundle and job.id in self.writes):
                continue
            if job.bundle in broken:
                del self.writes[job.id]
                self.skips[job.id] = HELD_BACK
            else:
                self.writes[job.id] = self.writes[job.id]._replace(bundle=job.bundle)
