"""The releases of RQ that jobctl works with. The command reads this without RQ installed."""

import re

from jobctl.errors import UsageError

OLDEST = (1, 16)


def require_supported(version: str) -> None:
    """`version` is that of the application's RQ, or the one that a worker has recorded."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})[.\d]{0,8}", version)
    if found and (int(found[1]), int(found[2])) < OLDEST:
        raise UsageError(
            f"jobctl works with RQ {OLDEST[0]}.{OLDEST[1]} and later, "
            f"and this queue runs on RQ {found[0]}."
        )
