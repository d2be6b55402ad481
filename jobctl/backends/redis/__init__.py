"""What the adapters on Redis share.

`RedisServer` runs commands and scripts. `RedisStore` is the start of a Store: an adapter reads
its own keys, and writes a script for each change.
"""

from jobctl.backends.redis.link import Command, Word
from jobctl.backends.redis.scans import Recent, glob_escape, landmark
from jobctl.backends.redis.server import SCRIPT_BATCH, RedisServer, pairs, text
from jobctl.backends.redis.store import RedisStore, spellings

__all__ = [
    "SCRIPT_BATCH",
    "Command",
    "Recent",
    "RedisServer",
    "RedisStore",
    "Word",
    "glob_escape",
    "landmark",
    "pairs",
    "spellings",
    "text",
]
