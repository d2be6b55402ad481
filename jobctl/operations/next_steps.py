"""What to do about a job that a change has skipped: one step for each reason."""

from jobctl.common.program import program
from jobctl.model import SkipReason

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
        "Let it run as it is. Or save it with `{jobctl} export --id ID`, discard it, and enqueue it "
        "anew from the application."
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


def for_skip(reason: str, own_step: str | None = None) -> str:
    """Return a skip's own step, or else the usual one for its reason. `ID` stands for the job's."""
    return (own_step or _FOR_REASON.get(reason, "")).replace("{jobctl}", program())
