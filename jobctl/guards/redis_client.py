"""A guard's own Redis client, which holds one connection however its calls are interrupted."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import redis
from redis.client import Pipeline

from jobctl.guards.signal_safe_locks import TimedLock

# Seconds that a thread waits for the connection, and then for its turn on a second one.
_FIRST_WAIT, _SECOND_WAIT = 2.0, 3.0


class GuardClient(redis.Redis):
    """A client that connects as `pool` does, but takes no connection from it.

    A blocking pool of one would not do: a signal handler that calls Redis would wait for the call
    that it interrupted, and an exception at the wrong moment would lose the connection for good.
    WATCH and pub/sub are not supported.
    """

    def __init__(self, pool: Any) -> None:
        self._connection_class, self._settings = pool.connection_class, pool.connection_kwargs
        super().__init__(connection_pool=self._new_pool())
        self._reset()

    def _new_pool(self) -> redis.ConnectionPool:
        return redis.ConnectionPool(connection_class=self._connection_class, **self._settings)

    def _reset(self) -> None:
        self._lock, self._second_lock = TimedLock(_FIRST_WAIT), TimedLock(_SECOND_WAIT)
        # A call takes the client out, so one that is interrupted has nothing to give back.
        self._idle: list[redis.Redis] = []
        self._pid = os.getpid()

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return self._call(lambda client: client.execute_command(*args, **options))

    def pipeline(self, transaction: Any = True, shard_hint: Any = None) -> Pipeline:
        return _Pipeline(self, transaction, shard_hint)

    def _call(self, work: Callable[[Any], Any]) -> Any:
        """Run `work` on the connection, or on a temporary second one if the first stays busy.

        A signal handler may sleep inside an interrupted call, and the heartbeat has to go on
        meanwhile. Threads take turns on the second connection too.
        """
        if self._pid != os.getpid():
            self._reset()
        call = partial(self._call_with_client, work)
        return self._lock.run(call, lambda: self._second_lock.run(call, _give_up))

    def _call_with_client(self, work: Callable[[Any], Any]) -> Any:
        """Run `work` with the idle client, or with a new one if there is none."""
        try:
            client = self._idle.pop()
        except IndexError:
            client = redis.Redis(connection_pool=self._new_pool())
        try:
            reply = work(client)
        except redis.ResponseError:
            self._keep(client)
            raise
        except BaseException:
            client.connection_pool.disconnect()  # a reply may be left unread
            raise
        self._keep(client)
        return reply

    def _keep(self, client: redis.Redis) -> None:
        """Keep a client for the next call, or disconnect it if one is kept already."""
        if self._idle:
            client.connection_pool.disconnect()
        else:
            self.connection_pool = client.connection_pool
            self._idle.append(client)


class _Pipeline(Pipeline):
    """A pipeline that runs on its GuardClient's connection."""

    def __init__(self, owner: GuardClient, transaction: Any, shard_hint: Any) -> None:
        super().__init__(owner.connection_pool, owner.response_callbacks, transaction, shard_hint)
        self._owner = owner

    def execute(self, raise_on_error: bool = True) -> Any:
        def execute_on(client: redis.Redis) -> Any:
            self.connection_pool = client.connection_pool
            return Pipeline.execute(self, raise_on_error)

        return self._owner._call(execute_on)


def _give_up() -> NoReturn:
    raise redis.ConnectionError("The guard's connection is busy.")
