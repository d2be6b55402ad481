"""What the adapters on Redis share.

`RedisServer` runs commands, its `keyspace` finds keys, and `walks` reads large ones. `RedisStore`
is the start of a Store: an adapter reads its own keys, and describes each change as a `Write`.
"""

from jobctl.backends.redis.connection import Command, Word
from jobctl.backends.redis.key_scan import Recent
from jobctl.backends.redis.server import RedisServer, pairs, text
from jobctl.backends.redis.store import RedisStore, prefix_spellings
from jobctl.backends.redis.writes import Write, expect

__all__ = [
    "Command",
    "Recent",
    "RedisServer",
    "RedisStore",
    "Word",
    "Write",
    "expect",
    "pairs",
    "prefix_spellings",
    "text",
]
