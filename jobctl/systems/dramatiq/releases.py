"""The releases of Dramatiq that jobctl works with, and what differs between them."""

import dramatiq

from jobctl.errors import UsageError

OLDEST = (1, 17)


def require_supported() -> None:
    if tuple(map(int, dramatiq.__version__.split(".")[:2])) < OLDEST:
        raise UsageError(
            f"jobctl works with Dramatiq {OLDEST[0]}.{OLDEST[1]} and later, "
            f"and this is Dramatiq {dramatiq.__version__}."
        )
