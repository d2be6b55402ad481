"""What a drain of Celery cannot see in messages and schedules. workers.py has the workers' gaps."""

from jobctl.backends.gaps import Gap, Unseen
from jobctl.common.formatting import pluralize
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.reader import Scan

BEAT_IN_CODE = Gap(
    Unseen.SCHEDULES,
    "Beat's schedule is in the application's code.",
    "Give the app as --registry, or add --ignore schedules.",
    is_in_code=True,
)
_UNFOLLOWED_REDBEAT = Gap(
    Unseen.STORED_SCHEDULES,
    "jobctl cannot follow the app's redbeat_redis_url, so RedBeat's entries were not read.",
    "Set redbeat_redis_url under [celery], or add --ignore schedules.",
)
_UNOPENED_BODIES = Gap(
    Unseen.FOLLOW_UP_JOBS,
    "Some messages cannot be opened, and may hold chains.",
    "Give the app as --registry, or add --ignore unseen.",
)
NO_LIVE_QUEUE = Gap(
    Unseen.QUEUES,
    "Nothing here shows a live queue: no job, and no worker.",
    "Check the URL's database number, or add --ignore unseen.",
)
ENQUEUES_NOT_COUNTED = Gap(
    Unseen.RECENT_ENQUEUES,
    "Without the guard, a task that has just run leaves no trace.",
    "Once no code sends it, add --quiet-for 0.",
)
WORKER_DID_NOT_ANSWER = Gap(
    Unseen.RUNNING_JOBS, "A worker did not say what it holds.", "Try again, or add --ignore unseen."
)


def message_gaps(scan: Scan) -> list[Gap]:
    """Return a gap for each kind of message whose chain steps could not be read."""
    gaps = [_UNOPENED_BODIES] if scan.saw_unopened_body else []
    if scan.tasks_with_unknown_steps:
        tasks = pluralize(scan.tasks_with_unknown_steps, "task")
        what = f"Unguarded workers do not tell what follows {tasks}."
        step = "If this name is never a step, add --ignore unseen."
        gaps.append(Gap(Unseen.FOLLOW_UP_JOBS, what, step))
    return gaps


def scheduler_gaps(space: Namespace) -> list[Gap]:
    """Return a gap for each scheduler of the app whose stored entries cannot be read."""
    config, gaps = space.app_config, []
    if config.own_scheduler:
        what = f"The entries of beat's scheduler, {config.own_scheduler}, cannot be read."
        gaps.append(Gap(Unseen.STORED_SCHEDULES, what, "Check them, and add --ignore schedules."))
    if config.has_unfollowed_redbeat and space.settings.redbeat_redis_url is None:
        gaps.append(_UNFOLLOWED_REDBEAT)
    return gaps
