"""What a broker declares and the store does not show."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

CALLBACKS = ("on_success", "on_failure", "on_retry_exhausted")
Callbacks = Mapping[str, Sequence[str]]  # those that are set on an actor, by its wire name


class Declared(NamedTuple):
    callbacks: Callbacks
    heartbeat_timeout: timedelta


def leading_to(name: str, callbacks: Callbacks) -> set[str]:
    """The actors whose jobs may end in one of this name, through any number of callbacks."""
    found: set[str] = set()
    targets = {name}
    while targets := {host for host, own in callbacks.items() if targets & {*own}} - found:
        found |= targets
    return found
