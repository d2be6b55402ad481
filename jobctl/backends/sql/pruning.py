"""What a drain cannot see because finished jobs are deleted after a while."""

from datetime import datetime, timedelta

from jobctl.backends.gaps import Gap, Unseen

PRUNED = Gap(
    Unseen.RECENT_ENQUEUES,
    "No completed job is as old as the quiet period, so recent ones may have been pruned.",
    "Keep them for longer, or add --ignore unseen.",
)


def pruning_gaps(
    oldest: datetime | None, now: datetime, usually_kept: timedelta = timedelta()
) -> list[Gap]:
    """Return the gaps of a store whose oldest completed job ended at `oldest`.

    Any job that ended before it may have been pruned. Within `usually_kept`, which is the least
    that the system keeps unless it is told otherwise, that is only mentioned.
    """
    kept_since = oldest or now
    if kept_since <= now - usually_kept:
        return [PRUNED._replace(until=kept_since)]
    unusual = Gap(Unseen.RECENT_ENQUEUES, "Jobs that were pruned unusually soon.", until=kept_since)
    return [PRUNED._replace(until=now - usually_kept), unusual]
