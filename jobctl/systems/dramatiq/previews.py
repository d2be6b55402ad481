"""What a plan must know of a change beforehand."""

from collections.abc import Sequence

from jobctl.backends.store import Preview
from jobctl.model import PARKED, Action, Edit, Job, SkipReason
from jobctl.systems.dramatiq.namespace import Namespace

_HELD = "a worker without this jobctl's guard holds it in memory; stop that worker, and try again"
_STALLED = "a silent worker holds it; free it with `jobctl requeue --stalled`"
_IN_GROUP = "the completion callbacks of its group would never run"
_FENCED = (
    "A guarded worker that was only paused will not start these jobs. It finishes one that it had "
    "started, but sends no retry, next step or callback."
)
_UNFENCED = "A worker without this jobctl's guard cannot be shut out. If it wakes, it runs them."
_RESULTS = "Dramatiq files results by name and queue, so a caller that awaits one will miss it."
_STEPS = "Any later pipeline steps and callbacks go with their job, which leaves no result."


def preview(space: Namespace, jobs: Sequence[Job], edit: Edit) -> Preview:
    if edit.to is Action.RESTORE:
        return Preview({})
    holders = {job.holder for job in jobs if job.holder}
    guarded = {each.id for each in space.ledger.workers()} if holders else set()
    skips, details, taken = {}, {}, []
    cancels = edit.to is Action.DELETE
    for job in jobs:
        if cancels and job.state not in PARKED and job.native.is_in_group:
            skips[job.id], details[job.id] = SkipReason.UNSUPPORTED, _IN_GROUP
        elif job.holder and job.holder not in guarded and not edit.takes_back:
            skips[job.id], details[job.id] = SkipReason.CLAIMED, _STALLED if job.stalled else _HELD
        else:
            taken.append(job)
    notes = {
        _FENCED: edit.takes_back and any(job.holder in guarded for job in taken),
        _UNFENCED: edit.takes_back and any(job.holder not in guarded for job in taken),
        _STEPS: cancels and any(job.state not in PARKED for job in taken),
        _RESULTS: taken and (edit.name or edit.queue),
    }
    return Preview(skips, [note for note, applies in notes.items() if applies], details)
