"""The guard's Lua scripts, which park, delay or re-enqueue a claimed message atomically."""

from enum import IntEnum
from typing import Any

from dramatiq import Message, common

from jobctl.formats.guard_records import FailureRecord
from jobctl.model import State
from jobctl.systems.dramatiq.dead_letters import score_of
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, READY, Keys

# The most that the records of one queue's dead letters may take. A quarantine is not limited.
DEAD_RECORD_BYTES = 32 << 20

# KEYS: the records, the sizes of those that are limited, and the dead letters' messages.
_FORGET = """
local records, sizes, letters = KEYS[1], KEYS[2], KEYS[3]
local function forget(id)
  redis.call('HDEL', records, id)
  local size = redis.call('HGET', sizes, id)
  if not size then return end
  redis.call('HDEL', sizes, id)
  local total = redis.call('HINCRBY', sizes, 'total', string.format('%d', 0 - size))
  if total <= 0 then redis.call('HDEL', sizes, 'total') end
end
"""

# A nack and the record of its cause. The message leaves the queue last, so an error leaves it
# claimed. It begins with a removal, so it also runs on a Redis that is full. More KEYS: the dead
# letters' index, the worker's claims and the queue's messages. ARGV: Redis id, score, record and
# the limit that applies to it, each '' for none. Returns a `Parked`.
_PARK = (
    _FORGET
    + """
local index, claims, messages = KEYS[4], KEYS[5], KEYS[6]
local id, record, limit = ARGV[1], ARGV[3], tonumber(ARGV[4])
local message = redis.call('SISMEMBER', claims, id) == 1 and redis.call('HGET', messages, id)
if message then
  redis.call('ZCARD', index)
  forget(id)
  if limit and (redis.call('HGET', sizes, 'total') or 0) + #record > limit then record = '' end
  if record ~= '' then redis.call('HSET', records, id, record) end
  if record ~= '' and limit then
    redis.call('HSET', sizes, id, #record)
    redis.call('HINCRBY', sizes, 'total', #record)
  end
  redis.call('HSET', letters, id, message)
  redis.call('ZADD', index, ARGV[2], id)
  redis.call('HDEL', messages, id)
end
redis.call('SREM', claims, id)
if not message then return 2 end
return record == '' and 1 or 0
"""
)

# ARGV: a cursor. Returns the next one, and how many records have gone.
_SWEEP = (
    _FORGET
    + """
local page, gone = redis.call('HSCAN', sizes, ARGV[1], 'COUNT', 100), 0
for at = 1, #page[2], 2 do
  local id = page[2][at]
  if id ~= 'total' and redis.call('HEXISTS', letters, id) == 0 then
    forget(id)
    gone = gone + 1
  end
end
return {page[1], gone}
"""
)

# KEYS: the worker's claims, the queue's messages, and the delay queue's messages and list.
# ARGV: Redis id, the delayed copy.
_PUT_OFF = """
if redis.call('SISMEMBER', KEYS[1], ARGV[1]) == 1 then
  redis.call('LLEN', KEYS[4])
  redis.call('HSET', KEYS[3], ARGV[1], ARGV[2])
  redis.call('RPUSH', KEYS[4], ARGV[1])
  redis.call('HDEL', KEYS[2], ARGV[1])
  redis.call('SREM', KEYS[1], ARGV[1])
end
"""

# KEYS: the worker's claims, the queue's messages, and what jobctl has recalled from the worker.
# ARGV: Redis id, and 1 if the worker has been paused for long.
_IS_TAKEN = """
local is_taken = redis.call('SISMEMBER', KEYS[1], ARGV[1]) == 0 and (ARGV[2] == '1'
  or redis.call('HEXISTS', KEYS[2], ARGV[1]) == 1 or redis.call('SISMEMBER', KEYS[3], ARGV[1]) == 1)
if is_taken then return 1 end
"""

# An enqueue that depends on the claim. More KEYS: the target queue's messages and list. More ARGV:
# the new Redis id and message, and 1 to acknowledge the claimed message too.
_ENQUEUE_UNLESS_TAKEN = (
    _IS_TAKEN
    + """
redis.call('HSET', KEYS[4], ARGV[3], ARGV[4])
redis.call('RPUSH', KEYS[5], ARGV[3])
if ARGV[5] == '1' and redis.call('SREM', KEYS[1], ARGV[1]) == 1 then
  redis.call('HDEL', KEYS[2], ARGV[1])
end
"""
)


class Parked(IntEnum):
    """What `QueueScripts.park` did with a message."""

    WITH_RECORD = 0
    WITHOUT_RECORD = 1  # a plain dead letter
    NOT_CLAIMED = 2  # nothing, since this worker no longer has it


class QueueScripts:
    """Reads and moves this worker's messages. `consumed` names a queue or its delay queue."""

    def __init__(self, broker: Any, consumed: str) -> None:
        self._client, self._delay_queue = broker.client, common.dq_name(consumed)
        encode = broker.client.get_encoder().encode
        keys, queue = Keys(encode(broker.namespace)), encode(common.q_name(consumed))
        part = encode(consumed).removeprefix(queue)
        self._claims = keys.claims(encode(broker.broker_id), queue, part)
        self._messages = keys.messages(queue, part)
        self._dead = (
            keys.failure_records(queue),
            keys.record_sizes(queue),
            keys.messages(queue, DEAD),
        )
        self._index = keys.index(queue, DEAD)
        self._delayed = (keys.messages(queue, DELAYED), keys.index(queue, DELAYED))
        self._claim = (self._claims, self._messages, keys.recalled(encode(broker.broker_id)))
        self._keys, self._encode, self._cursor = keys, encode, 0
        # By digest, as Dramatiq runs its own, so that a delayed job needs no further privilege.
        self._enqueue = broker.client.register_script(_ENQUEUE_UNLESS_TAKEN)

    def count_claimed(self) -> int:
        """Return how many messages of the queue this worker holds."""
        return int(self._client.scard(self._claims))

    def is_taken(self, redis_id: Any, was_paused: bool) -> bool:
        """Return whether the message has been taken from this worker."""
        return bool(self._client.eval(_IS_TAKEN, 3, *self._claim, redis_id, int(was_paused)))

    def enqueue_unless_taken(
        self, redis_id: Any, new: tuple[str, str, bytes], *, was_paused: bool, acknowledge: bool
    ) -> bool:
        """Enqueue `new` (queue, Redis id, message), or return False if `redis_id` is taken."""
        queue, new_id, stored = new
        target = self._encode(queue), READY
        keys = (*self._claim, self._keys.messages(*target), self._keys.index(*target))
        words = (redis_id, int(was_paused), new_id, stored, int(acknowledge))
        return not self._enqueue(keys, words)

    def claimed(self) -> dict[Any, bytes]:
        """Return this worker's messages, by Redis id."""
        ids = list(self._client.smembers(self._claims))
        stored = self._client.hmget(self._messages, ids) if ids else []
        return {each: raw for each, raw in zip(ids, stored, strict=True) if raw is not None}

    def park(self, redis_id: Any, record: FailureRecord, *, is_plain: bool) -> Parked:
        """Dead-letter a claimed message, with its record unless `is_plain` or there is no room."""
        limit = DEAD_RECORD_BYTES if record.state is State.DEAD else ""
        mark = (record.at, "") if is_plain else (score_of(record), record.dump())
        keys = (*self._dead, self._index, self._claims, self._messages)
        return Parked(self._client.eval(_PARK, len(keys), *keys, redis_id, *mark, limit))

    def put_off(self, redis_id: Any, eta: int) -> None:
        """Replace a claimed message by a delayed copy, in one step so that it never runs twice."""
        # Middleware may have changed the arguments in memory.
        if (raw := self._client.hget(self._messages, redis_id)) is not None:
            copy = Message.decode(raw).copy(queue_name=self._delay_queue, options={"eta": eta})
            keys = (self._claims, self._messages, *self._delayed)
            self._client.eval(_PUT_OFF, len(keys), *keys, redis_id, copy.encode())

    def sweep(self) -> int:
        """Remove those of the next few records whose letter has gone, and return how many."""
        self._cursor, gone = self._client.eval(_SWEEP, len(self._dead), *self._dead, self._cursor)
        return int(gone)
