"""What `jobctl doctor` says of any Redis server."""

from collections.abc import Sequence

from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.server import RedisServer, text
from jobctl.backends.redis.server_info import read_config, read_info
from jobctl.backends.store import Finding

# ARGV: command names. Returns those that the user may not run on KEYS[1]. Runs none of them.
_DENIED = """
local denied = {}
for _, name in ipairs(ARGV) do
  local words, known, allowed = {name, KEYS[1]}, false, false
  -- The check raises until the command has as many words as it takes.
  while not known and #words < 8 do
    known, allowed = pcall(redis.acl_check_cmd, unpack(words))
    words[#words + 1] = KEYS[1]
  end
  if known and not allowed then denied[#denied + 1] = name end
end
return denied
"""


def examine_server(
    server: RedisServer, key: bytes, requeue_commands: Sequence[str], refusal: str | None
) -> list[Finding]:
    """Return findings on the server's role, its eviction policy and this user's privileges.

    `key` is one of the queue's keys, and `refusal` is the store's Traits.refuses_writes.
    """
    nodes = server.nodes
    role = "a replica" if server.is_replica else "a primary"
    if nodes.is_cluster:
        role = f"a Cluster of {len(nodes.links)} primaries"
    return [
        Finding("server", "ok", f"{nodes.first.product}, {role}."),
        _eviction(server, key),
        _privileges(server, key, requeue_commands, refusal),
    ]


def memory_in_use(server: RedisServer, key: bytes, *, adding: int = 0) -> float:
    """Return the share of maxmemory in use, or 0 if none is set or this user may not ask.

    `adding` is a number of bytes that are counted as if they were stored.
    """
    facts = _memory_info(server, key)
    limit = int(facts.get("maxmemory", 0))
    return (int(facts.get("used-memory", 0)) + adding) / limit if limit else 0


def may_evict(server: RedisServer, key: bytes, *, jobs_expire: bool) -> bool | None:
    """Return whether Redis would delete jobs when it is full, or None if it does not say."""
    if not (settings := _memory_settings(server, key)):
        return None
    # A volatile policy takes only keys that have an expiry.
    threats = ("allkeys", "volatile") if jobs_expire else "allkeys"
    is_bounded = settings.get("maxmemory") != "0"
    return is_bounded and settings.get("maxmemory-policy", "").startswith(threats)


def _memory_info(server: RedisServer, key: bytes) -> dict[str, str]:
    """Return INFO's memory section, with its names spelt as CONFIG spells them."""
    info = read_info(server.nodes.owner(key), "memory") or {}
    return {name.replace("_", "-"): value for name, value in info.items()}


def _memory_settings(server: RedisServer, key: bytes) -> dict[str, str] | None:
    return _memory_info(server, key) or read_config(server.nodes.owner(key), "maxmemory*")


def _eviction(server: RedisServer, key: bytes) -> Finding:
    settings = _memory_settings(server, key)
    if not settings:
        unknown = "The eviction policy cannot be read without CONFIG GET or INFO."
        return Finding("eviction", "note", unknown, "Check that it is noeviction.")
    policy = settings.get("maxmemory-policy", "unknown")
    if policy == "noeviction":
        return Finding("eviction", "ok", "maxmemory-policy is noeviction.")
    fix = "CONFIG SET maxmemory-policy noeviction"
    if settings.get("maxmemory") == "0":
        return Finding(
            "eviction", "note", f"{policy} will drop jobs if maxmemory is ever set.", fix
        )
    return Finding("eviction", "problem", f"{policy} drops jobs when memory is full.", fix)


def _privileges(
    server: RedisServer, key: bytes, commands: Sequence[str], refusal: str | None
) -> Finding:
    if refusal:
        return Finding("privileges", "note", f"Can read, but not requeue: {refusal}.")
    if server.nodes.first.version < (7,):
        return Finding("privileges", "note", "Can read. Only Redis 7 tells if a user can requeue.")
    if not (denied := denied_commands(server, key, commands)):
        return Finding("privileges", "ok", "Can read and requeue.")
    grants = " ".join(f"+{name.lower()}" for name in denied)
    fix = f"To requeue, grant {grants} on the queue's keys."
    return Finding("privileges", "note", "Can read, but not requeue.", fix)


def denied_commands(server: RedisServer, key: bytes, commands: Sequence[str]) -> list[str]:
    """Return the commands that this user may not run on a key in a script. Redis 7 tells."""
    try:
        return [text(name) for name in server.script(_DENIED, key, commands)]
    except Denied:
        return list(dict.fromkeys(["EVAL", *commands]))
