"""Finds the actor of a wire name, and its signature."""

from functools import cache
from typing import Any

from dramatiq.errors import ActorNotFound

from jobctl.guards.admission import Gate
from jobctl.registry.signatures import Signature
from jobctl.systems.dramatiq.signatures import actor_signature, stored_signature


class Actors:
    def __init__(self, broker: Any, gate: Gate) -> None:
        self._declared, self._gate = broker.get_actor, gate
        self._own, self._stored = cache(actor_signature), cache(stored_signature)

    def get(self, actor_name: str) -> Any:
        """Return the actor as the broker does, but follow an alias that has none of its own."""
        try:
            return self._declared(actor_name)
        except ActorNotFound:
            if (main_name := self._gate.main_name(actor_name)) == actor_name:
                raise
        return self._declared(main_name)

    def find(self, name: str) -> Any:
        """Return the actor, or None."""
        try:
            return self.get(name)
        except ActorNotFound:
            return None

    def signature(self, name: str) -> Signature | None:
        """Return the actor's signature, for arguments that middleware has seen."""
        actor = self.find(name)
        return actor and self._own(actor)

    def stored_signature(self, name: str) -> Signature | None:
        """Return the actor's signature, for arguments that middleware may still change."""
        actor = self.find(name)
        return actor and self._stored(actor, *map(type, actor.broker.middleware))
