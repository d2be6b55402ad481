"""What every guard on Redis keeps there: its mark, its counters and how long a job has waited."""

from collections.abc import Sequence
from typing import Any

from jobctl.formats.guard import FORMAT, LEDGER_KEY, storable
from jobctl.guards import gate
from jobctl.guards.counters import Counters, Increment
from jobctl.guards.gate import Refusal, log

_NOW = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
"""

# ARGV: the format, 1 if a worker is writing, and then for each increment VERSION:NAME, its two
# numbers and its two ages in milliseconds ('' for none).
_ADD = (
    _NOW
    + """
local function raise(field, value)
  if value > (tonumber(redis.call('HGET', KEYS[1], field)) or 0) then
    redis.call('HSET', KEYS[1], field, string.format('%d', value))
  end
end
raise('format', tonumber(ARGV[1]))
if ARGV[2] == '1' then raise('worker', now) end
for at = 3, #ARGV, 5 do
  for offset, measure in ipairs({'enqueued', 'dequeued'}) do
    local age = tonumber(ARGV[at + offset + 2])
    redis.call('HINCRBY', KEYS[1], measure .. ':' .. ARGV[at], ARGV[at + offset])
    if age then raise(measure .. '_at:' .. ARGV[at], now - age) end
  end
end
"""
)

# KEYS[1] holds when the job was first put off. ARGV: its life in seconds. Returns milliseconds.
_WAITED = (
    _NOW
    + """
local since = tonumber(redis.call('GET', KEYS[1])) or now
redis.call('SET', KEYS[1], string.format('%d', since), 'EX', ARGV[1])
return now - since
"""
)
_MARK_LIFE = 86400  # seconds; it must outlast a long queue


class Ledger:
    """`client` is a redis-py client that adds no prefix, and `prefix` ends as the queue's does."""

    def __init__(self, client: Any, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        self.counters = Counters(self._add)

    def announce(self) -> None:
        """Call when a worker starts, so that jobctl knows of the guard before the first job."""
        try:
            self._add([])
        except Exception as error:
            log.warning("The guard could not record that it is in use: %r", error)

    def _add(self, increments: Sequence[Increment]) -> None:
        words: list[int | str] = [
            FORMAT,
            int(not increments or any(e.dequeued for e in increments)),
        ]
        for name, version, enqueued, dequeued, *ages in increments:
            words += [f"{version}:{name}", enqueued, dequeued]
            words += ["" if age is None else int(age * 1000) for age in ages]
        self._client.eval(_ADD, 1, self._prefix + LEDGER_KEY, *words)

    def delay(self, job_id: str, refusal: Refusal) -> float | None:
        """Seconds to put a refused job off, or None to quarantine it. Never raises.

        `job_id` must be the same at each delivery. A requeued job gets its whole hour again.
        """
        if not refusal.may_pass:
            return None
        key = f"{self._prefix}jobctl:put-off:{storable(job_id)}"
        try:
            waited = self._client.eval(_WAITED, 1, key, _MARK_LIFE) / 1000
            if waited >= gate.PATIENCE:
                self._client.delete(key)
        except Exception as error:
            log.warning("How long job %s has waited is not known: %r", job_id, error)
            waited = 0
        return refusal.delay(waited)


class NoLedger(Ledger):
    """For the in-memory broker of an application's own tests."""

    def __init__(self) -> None:
        super().__init__(None, "")

    def _add(self, increments: Sequence[Increment]) -> None:
        pass
