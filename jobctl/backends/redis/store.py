"""What a Store on Redis does whatever its system."""

from collections.abc import Sequence
from datetime import datetime

from jobctl.backends.redis.doctor import examine_server
from jobctl.backends.redis.server import RedisServer
from jobctl.backends.store import BlindSpot, Finding, Store, Traits
from jobctl.model import Count, Selection


class RedisStore(Store):
    """An adapter supplies `jobs` and the changes, and adds to `blind_spots` and `examine`."""

    def __init__(
        self, server: RedisServer, traits: Traits, key: bytes, requeue_commands: Sequence[str]
    ) -> None:
        """`doctor` asks if this user may run `requeue_commands` on `key`, one of the queue's."""
        self.server = server
        self.traits = traits
        self._key, self._requeue_commands = key, requeue_commands

    def now(self) -> datetime:
        return self.server.now()

    def counts(self, selection: Selection, *, timed: bool = False) -> list[Count]:
        self.server.catch_up()
        return self.count(selection, timed=timed)

    def count(self, selection: Selection, *, timed: bool) -> list[Count]:
        """Replace this and not `counts`, which first learns whether a replica can be trusted."""
        return super().counts(selection, timed=timed)

    def blind_spots(self) -> list[BlindSpot]:
        return self.server.blind_spots()

    def examine(self) -> list[Finding]:
        refusal = self.traits.refuses_writes
        return examine_server(self.server, self._key, self._requeue_commands, refusal)


def spellings(prefix: str) -> tuple[str, str]:
    """People also type a key prefix with the colon that follows it."""
    return prefix, prefix.removesuffix(":")
