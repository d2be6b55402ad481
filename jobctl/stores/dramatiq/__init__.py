"""Dramatiq, on its Redis broker. Its namespace is the broker's, `dramatiq` by default."""

from os import fsdecode

from jobctl.formats.dramatiq_keys import Keys
from jobctl.stores.backends.redis import RedisServer, landmark, spellings
from jobctl.stores.base import Options, Store
from jobctl.stores.dramatiq.store import DramatiqStore
from jobctl.values import duration, known_keys

_HEARTBEATS = landmark(rb":__heartbeats__$")


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    if namespace is None:
        return [fsdecode(key).rpartition(":")[0] for key in server.search(_HEARTBEATS)]
    return [each for each in spellings(namespace) if server.call("ZCARD", Keys(each).heartbeats)][
        :1
    ]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    given = known_keys(options.table, ("dead_message_ttl",), "[dramatiq]").get("dead_message_ttl")
    ttl = None if given is None else duration(given, "[dramatiq] dead_message_ttl")
    return DramatiqStore(server, namespace, ttl)
