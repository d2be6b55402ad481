"""The guard's own writes to the broker."""

import hashlib
from dataclasses import replace
from typing import Any, NamedTuple

import redis

from jobctl.formats.guard import Parking, storable
from jobctl.guards.gate import log
from jobctl.guards.ledger import Ledger
from jobctl.systems.celery.parked import FOLLOWED_KEY, PARKED_KEY, parked_record

# In both moves, KEYS are the claimed messages, their index and where the message goes, and ARGV[1]
# is its delivery tag. The claim goes last, so that a script that fails has lost nothing.
_RELEASE = """
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('ZREM', KEYS[2], ARGV[1])
"""
# ARGV[2]: when it was claimed, or ''. ARGV[3]: the message. Once the visibility timeout has given
# it to another worker, it is no longer this one's to move.
_PUT_BACK = f"""
if ARGV[2] ~= '' and tonumber(redis.call('ZSCORE', KEYS[2], ARGV[1])) ~= tonumber(ARGV[2]) then
  return
end
redis.call('LPUSH', KEYS[3], ARGV[3])
{_RELEASE}"""
# KEYS[4]: the followed jobs. ARGV[2]: the record, [3]: the job's id, [4]: its delivery's digest,
# [5]: the id that it is followed by.
_PARK = f"""
local id, earlier = ARGV[3], redis.call('HGET', KEYS[3], ARGV[3])
-- A second delivery replaces the first. Another job with the same id is kept beside it.
if earlier and not string.find(earlier, ARGV[4], 1, true) then id = id .. '~' .. ARGV[4] end
redis.call('HSET', KEYS[3], id, ARGV[2])
{_RELEASE}
redis.call('HDEL', KEYS[4], ARGV[5])
"""
# KEYS[1]: the followed jobs. It is not made again once it has expired.
_RETRYING = """
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], ARGV[1], 'retrying')
end
"""


class Popped(NamedTuple):
    """An entry exactly as it stood in its list. The key has no prefix."""

    key: bytes
    raw: bytes


class Broker:
    def __init__(self, app: Any) -> None:
        # Kept open, since closing it would close the pool. Kombu has dealt with TLS and Sentinel.
        self._connection = app.connection_for_write()
        channel = self._connection.channel()
        self._client = redis.Redis(connection_pool=channel.pool)
        self._prefix = prefix = channel.global_keyprefix
        self._claims = (prefix + channel.unacked_key, prefix + channel.unacked_index_key)
        self._followed = prefix + FOLLOWED_KEY
        self.ledger = Ledger(self._client, prefix)

    def claimed_at(self, tag: str) -> Any:
        """None where Kombu keeps no claims."""
        return self._client.zscore(self._claims[1], tag)

    def put_back(self, popped: Popped, tag: str = "", claimed_at: float | None = None) -> None:
        keys = (*self._claims, self._prefix.encode() + popped.key)
        self._client.eval(_PUT_BACK, len(keys), *keys, tag, claimed_at or "", popped.raw)

    def park(
        self, popped: Popped, parking: Parking, job_id: str, tag: str = "", followed_as: str = ""
    ) -> None:
        """Store the message and give up its claim, in one step."""
        delivery = hashlib.sha256(storable(f"{job_id} {tag}").encode()).hexdigest()[:12]
        parking = replace(parking, native={"list": popped.key.decode(), "delivery": delivery})
        keys = (*self._claims, self._prefix + PARKED_KEY, self._followed)
        words = (parked_record(parking, popped.raw), storable(job_id), delivery, followed_as)
        self._client.eval(_PARK, len(keys), *keys, tag, *words)

    def report(self, followed_as: str, *, is_retrying: bool) -> None:
        """Tell a waiting `jobctl requeue` how the run of a requeued job ended. Never raises."""
        try:
            if is_retrying:
                self._client.eval(_RETRYING, 1, self._followed, followed_as)
            else:
                self._client.hdel(self._followed, followed_as)
        except redis.RedisError as error:
            log.warning("The end of requeued job %s was not recorded: %r", followed_as, error)
