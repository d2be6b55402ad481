"""Marks for the tests of what some supported release of Procrastinate lacks."""

import pytest

from jobctl.common.supported_releases import PROCRASTINATE, parse_release
from jobctl.systems.procrastinate.release_differences import installed_version

RELEASE = parse_release(installed_version())


def since(major, minor, what):
    reason = f"{what} came with Procrastinate {major}.{minor}"
    return pytest.mark.skipif((major, minor) > RELEASE, reason=reason)


needs_guard = since(*PROCRASTINATE.oldest_for_guard, "What the guard builds on")
