"""RQ, on Redis. Its namespace is the key prefix, `rq` unless RQ_KEY_PREFIX sets another."""

from os import fsdecode

from jobctl.stores.backends.redis import RedisServer, landmark, spellings
from jobctl.stores.base import Options, Store
from jobctl.stores.rq.keys import Keys
from jobctl.stores.rq.store import RqStore
from jobctl.values import known_keys

_QUEUE_SETS = landmark(rb":queues$")


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    if namespace is None:
        prefixes = [fsdecode(key).removesuffix(":queues") for key in server.search(_QUEUE_SETS)]
        return [prefix for prefix in prefixes if _holds_rq(server, Keys(prefix))]
    return [prefix for prefix in spellings(namespace) if _holds_rq(server, Keys(prefix))][:1]


def _holds_rq(server: RedisServer, keys: Keys) -> bool:
    # Other systems have a set of this name too, but only RQ's members are whole keys.
    return any(key.startswith(keys.queue) for page in server.members(keys.queues) for key in page)


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[rq]")
    return RqStore(server, namespace)
