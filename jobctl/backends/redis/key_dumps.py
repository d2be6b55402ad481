"""Dumps whole Redis keys as JSON values, and gives the commands that restore them."""

import base64
from collections.abc import Sequence
from typing import Any

from jobctl.backends.redis.connection import Command
from jobctl.backends.redis.server import RedisServer
from jobctl.model import Record

_READS: dict[bytes, Command] = {
    b"string": ("GET",),
    b"hash": ("HGETALL",),
    b"list": ("LRANGE", 0, -1),
    b"set": ("SMEMBERS",),
    b"zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    b"stream": ("XRANGE", "-", "+"),
}
_ADDS = {"string": "SET", "hash": "HSET", "list": "RPUSH", "set": "SADD", "zset": "ZADD"}
_WORDS_PER_COMMAND = 1000  # Lua unpacks only so many


def to_plain(value: Any) -> Any:
    """Return a reply as JSON values: text where it is UTF-8, and else {"base64": ...}."""
    if isinstance(value, list):
        return [v.decode() if type(v) is bytes and v.isascii() else to_plain(v) for v in value]
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def from_plain(value: Any) -> bytes:
    """Return the bytes that `to_plain` made a value from."""
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])


def dump_keys(server: RedisServer, keys: Sequence[bytes]) -> dict[bytes, Record]:
    """Return a record of each key that exists.

    Each is read in one call, so none may be queue-sized.
    """
    kinds = {
        k: kind for k, kind in zip(keys, server.each("TYPE", keys), strict=True) if kind in _READS
    }
    expiries = server.ask_expiries(list(kinds))
    values = server.pipeline(
        [(_READS[kind][0], key, *_READS[kind][1:]) for key, kind in kinds.items()]
    )
    return {
        key: {"type": kind.decode(), "value": to_plain(value), "expires_ms": at if at > 0 else None}
        for (key, kind), value, at in zip(kinds.items(), values, expiries(), strict=True)
        if value not in (None, [])
    }


def key_commands(key: bytes, record: Record) -> list[Command]:
    """Return the commands that recreate `key` from its record of `dump_keys`.

    A damaged record raises ValueError, TypeError or KeyError here, not halfway through a script.
    """
    kind, value = record["type"], record["value"]
    commands: list[Command] = [("DEL", key)]
    if kind == "stream":
        newest = [0, 0]
        for entry_id, fields in value:
            earlier, newest = newest, [int(part) for part in str(entry_id).split("-")]
            if len(newest) != 2 or newest <= earlier or not fields or len(fields) % 2:
                raise ValueError(entry_id)
            commands.append(("XADD", key, entry_id, *map(from_plain, fields)))
    else:
        words: list[Any] = [from_plain(each) for each in ([value] if kind == "string" else value)]
        if kind in ("hash", "zset") and len(words) % 2:
            raise ValueError(kind)
        if kind == "zset":
            words[::2], words[1::2] = map(float, words[1::2]), words[::2]
        for start in range(0, len(words), _WORDS_PER_COMMAND):
            commands.append((_ADDS[kind], key, *words[start : start + _WORDS_PER_COMMAND]))
    if record["expires_ms"] is not None:
        commands.append(("PEXPIREAT", key, int(record["expires_ms"])))
    return commands
