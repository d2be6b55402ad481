"""What a change will do to a batch of jobs in a table. A dry run and the write share it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jobctl.model import Edit, Job, Skip, SkipReason


@dataclass
class WritePlan:
    """A batch of jobs, those of them that are skipped, and the notes that the user should see."""

    jobs: Sequence[Job]
    edit: Edit
    # A dry run takes no locks. It alone needs notes, and has to predict what a unique index will
    # refuse. Nor does the write repeat a check whose answer cannot change while the token holds.
    is_dry_run: bool
    is_locked: bool = False  # already, because this transaction has just inserted the rows
    skips: dict[str, Skip] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def remaining(self) -> list[Job]:
        """The jobs that have not been skipped."""
        return [job for job in self.jobs if job.id not in self.skips]

    def skip(
        self,
        ids: Iterable[str],
        reason: SkipReason,
        detail: str | None = None,
        next_step: str | None = None,
    ) -> None:
        """Leave these jobs as they are. The reason replaces any earlier one.

        The write ignores `unsafe`, since such a job reaches it only under --force.
        """
        if self.is_dry_run or reason is not SkipReason.UNSAFE:
            self.skips.update(dict.fromkeys(ids, Skip(reason, detail, next_step)))
