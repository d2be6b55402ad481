"""The settings of an application's broker that Redis does not show."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

CALLBACKS = ("on_success", "on_failure", "on_retry_exhausted")
Callbacks = Mapping[str, Sequence[str]]  # those that are set on an actor, by its wire name


class BrokerConfig(NamedTuple):
    """What the store needs to know from a broker that is given as the registry."""

    callbacks: Callbacks
    heartbeat_timeout: timedelta


def actors_leading_to(name: str, callbacks: Callbacks) -> set[str]:
    """Return the actors whose jobs may lead to one of this name, through any chain of callbacks."""
    found: set[str] = set()
    targets = {name}
    while targets := {host for host, own in callbacks.items() if targets & {*own}} - found:
        found |= targets
    return found
