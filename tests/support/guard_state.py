"""Keeps what a guard holds for its whole process from reaching the next test."""

import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_guard_state():
    """Write buffered counts, and then forget those that failed, and every doubt."""
    yield
    if counters := sys.modules.get("jobctl.guards.counters"):
        counters.flush_all()
        counters._forget_the_parent()
    if doubts := sys.modules.get("jobctl.guards.recording_failures"):
        doubts._forget_the_parent()
        doubts._children[:] = bytes(len(doubts._children))
