"""The releases of Celery that jobctl works with, and what differs between them."""

import celery

from jobctl.errors import UsageError

OLDEST = (5, 3)


def require_supported() -> None:
    if celery.VERSION[:2] < OLDEST:
        raise UsageError(
            f"jobctl works with Celery {OLDEST[0]}.{OLDEST[1]} and later, "
            f"and this is Celery {celery.__version__}."
        )
