"""Takes one source of evidence away from jobctl, to show that the deploys notice.

This does not reach Oban, for which jobctl runs in another interpreter.
"""

from unittest.mock import patch

from jobctl.operations.recent import RecentTraffic

# What is replaced in jobctl.operations, and what it then returns.
_SOURCES = {
    "recent": ("preflight.read_recent", RecentTraffic((), (), (), ())),
    "published": ("preflight.breaking_changes", {}),
    "stranded": ("check_metrics._add_stranded", None),
    "dropped": ("check_metrics.select_dropped", []),
}
SOURCES = tuple(_SOURCES)


def without(source):
    """Return a context in which jobctl gets nothing from that source."""
    target, nothing = _SOURCES[source]
    return patch(f"jobctl.operations.{target}", return_value=nothing)
