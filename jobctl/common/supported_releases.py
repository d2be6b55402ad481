"""The releases of each queue library that jobctl supports.

What differs between two releases of a library is in that system's `release_differences.py`.
"""

import re
from typing import NamedTuple

from jobctl.errors import UsageError

Release = tuple[int, int]  # major, minor


def parse_release(version: str) -> Release | None:
    """Return the major and minor numbers of a version, or None if it does not start with them."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return (int(found[1]), int(found[2])) if found else None


def format_release(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


class Library(NamedTuple):
    """A queue library, and the range of its releases that jobctl supports."""

    name: str
    oldest: Release
    oldest_for_guard: Release
    newest_tested: Release

    def require(self, version: str, oldest: Release | None = None, who: str = "jobctl") -> None:
        """Raise UsageError if `version` is older than `oldest`, by default the commands' oldest."""
        oldest, release = oldest or self.oldest, parse_release(version)
        if release and release < oldest:
            raise UsageError(
                f"{who} works with {self.name} {format_release(oldest)} and later, "
                f"and this is {self.name} {version}."
            )

    def is_untested(self, version: str) -> bool:
        release = parse_release(version)
        return release is not None and release > self.newest_tested

    def is_newer_major(self, version: str) -> bool:
        release = parse_release(version)
        return release is not None and release[0] > self.newest_tested[0]


CELERY = Library("Celery", oldest=(5, 3), oldest_for_guard=(5, 3), newest_tested=(5, 7))
DRAMATIQ = Library("Dramatiq", oldest=(1, 17), oldest_for_guard=(1, 17), newest_tested=(2, 2))
PROCRASTINATE = Library(
    "Procrastinate", oldest=(2, 15), oldest_for_guard=(3, 2), newest_tested=(3, 10)
)
RQ = Library("RQ", oldest=(1, 16), oldest_for_guard=(2, 3), newest_tested=(3, 1))

LIBRARIES = {each.name: each for each in (CELERY, DRAMATIQ, PROCRASTINATE, RQ)}
