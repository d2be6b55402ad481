"""Marks for the tests of what some supported release of Procrastinate lacks."""

import pytest

from jobctl.systems.procrastinate.releases import OLDEST_GUARDED, installed

RELEASE = installed()


def since(major, minor, what):
    reason = f"{what} came with Procrastinate {major}.{minor}"
    return pytest.mark.skipif((major, minor) > RELEASE, reason=reason)


needs_guard = since(*OLDEST_GUARDED, "What the guard builds on")
