"""What to do about a job that a change has skipped, or about a repair that is refused."""

from jobctl.backends.shared_messages import RECLAIMED
from jobctl.backends.store import Traits
from jobctl.common.program import program
from jobctl.model import Action, Repair, SkipReason

_FOR_REASON: dict[str, str] = {
    SkipReason.CHANGED: "Run this again, to plan it as it is now.",
    SkipReason.CONFLICT: (
        "Run this again once the other job has finished, or discard the one that is not wanted."
    ),
    SkipReason.EXPIRED: (
        "A worker would drop it. Save it with `{jobctl} export --id ID`, enqueue it anew from the "
        "application, and run `{jobctl} discard --id ID`."
    ),
    SkipReason.MISSING: "Nothing is left to run. Clear its entry with `{jobctl} discard --id ID`.",
    SkipReason.CORRUPT: (
        "See what is left with `{jobctl} show ID --payload`, and remove it with "
        "`{jobctl} discard --id ID`."
    ),
    SkipReason.PROTECTED: "See what holds it with `{jobctl} show ID`.",
    SkipReason.PRESENT: "It is in the store, so nothing is left to do.",
    SkipReason.RESTORED: "Nothing is left to do. `{jobctl} history` says who restored it.",
    SkipReason.CLAIMED: (
        "Run this again once its worker has let it go. See that worker with `{jobctl} workers`."
    ),
    SkipReason.UNSAFE: "If you accept that, add --force.",
    SkipReason.REFUSED: "Run `{jobctl} doctor`, fix what it finds, and run this again.",
    SkipReason.UNSUPPORTED: (
        "Let it run as it is. Or save it with `{jobctl} export --id ID`, discard it, and enqueue "
        "it anew from the application."
    ),
    SkipReason.NOT_PARKED: "See its state with `{jobctl} show ID`.",
    SkipReason.NOT_FOUND: "See its state with `{jobctl} show ID`, or the ids with `{jobctl} list`.",
    SkipReason.KEEPS_FAILING: "See its error with `{jobctl} show ID`. --tries allows more.",
    SkipReason.HELD_BACK: "Settle the other job's skip, and run this again.",
    SkipReason.OLD_WORKER: (
        "Run this again once every worker has the new code, or add --allow old-worker."
    ),
    SkipReason.NO_WORKER: "Start a worker for its queue, and run this again.",
    SkipReason.OUTCOME_UNKNOWN: "See where it is with `{jobctl} show ID`.",
    SkipReason.LOSSY: (
        "Fix its payload with `{jobctl} edit`, or add --allow lossy to go on without those fields."
    ),
    SkipReason.NO_HANDLER: (
        "Deploy its handler, rename it with `{jobctl} edit --id ID --set-name NAME`, or discard it."
    ),
    SkipReason.UNDECODABLE: (
        "Deploy code that takes its payload, or fix that with `{jobctl} edit`. "
        "`{jobctl} show ID --payload` has it."
    ),
    SkipReason.FUTURE_VERSION: "Deploy the code that has its version, and give that as --registry.",
    SkipReason.UNCHECKED: "To take it without a verdict, add --allow unchecked.",
    # No SkipReason: the jobs that a run did not reach.
    "stopped": "Run this again for the rest.",
}
# Where the usual step needs the job to be in the store, or is the very change that was skipped.
_FROM_THE_ARCHIVE = "Enqueue it anew from the application. The archive has its payload."
FOR_ACTION = {
    (Action.RESTORE, SkipReason.EXPIRED): _FROM_THE_ARCHIVE,
    (Action.RESTORE, SkipReason.CORRUPT): "Try another copy of the archive, or enqueue it anew.",
    (Action.RESTORE, SkipReason.UNSUPPORTED): _FROM_THE_ARCHIVE,
    (Action.DELETE, SkipReason.CORRUPT): "Delete it with the store's own client.",
    (Action.DELETE, SkipReason.UNSUPPORTED): "Cancel it in the system itself, or let it run.",
}
_ENQUEUE_ANEW = "Save the jobs with `{jobctl} export`, and enqueue them anew from the application."
_FOR_REFUSED_REPAIR = {
    Repair.NAME: "Keep the old name as an alias of the handler until its jobs have run.",
    Repair.QUEUE: "Run a worker for the old queue until its jobs have run.",
    Repair.DUE: _ENQUEUE_ANEW,
    Repair.PAYLOAD: "Have the handler take the old payload, as with an upcaster.",
    Repair.CANCEL: "Cancel it in the system itself, or let it run.",
    Repair.TAKE_BACK: "Let the system's own rescue of stalled jobs free it.",
}


def for_refusal(repair: Repair, traits: Traits) -> str:
    """Return what to do instead of a repair that a system does not allow."""
    if repair is Repair.TAKE_BACK and traits.reclaims:
        return RECLAIMED
    return _FOR_REFUSED_REPAIR[repair].replace("{jobctl}", program())


def for_skip(reason: str, own_step: str | None = None) -> str:
    """Return a skip's own step, or else the usual one for its reason. `ID` stands for the job's."""
    return (own_step or _FOR_REASON.get(reason, "")).replace("{jobctl}", program())
