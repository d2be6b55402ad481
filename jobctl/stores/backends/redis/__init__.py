"""What the adapters on Redis share."""

from jobctl.stores.backends.redis.link import Command, Word
from jobctl.stores.backends.redis.scans import Recent, glob_escape, landmark
from jobctl.stores.backends.redis.server import SCRIPT_BATCH, RedisServer, pairs, text

__all__ = [
    "SCRIPT_BATCH",
    "Command",
    "Recent",
    "RedisServer",
    "Word",
    "glob_escape",
    "landmark",
    "pairs",
    "text",
]
