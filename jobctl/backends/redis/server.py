"""One Redis database, on whichever nodes: single calls, pipelines and scripts.

Keys and replies are bytes, as RESP2 gives them. A read of a key that has another type gives None.
Reads need no more than the ACL category @read, plus SELECT or CLUSTER SLOTS where those apply.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any

from jobctl.backends.address import Address
from jobctl.backends.gaps import LAGGING_REPLICA, Gap
from jobctl.backends.redis.connection import Command, Connection, Denied, Word
from jobctl.backends.redis.key_scan import Keyspace
from jobctl.backends.redis.topology import Nodes
from jobctl.backends.redis.url import parse_route
from jobctl.common.batches import BATCH, BATCH_BYTES, next_batch_size
from jobctl.errors import StoreDown, StoreError

_FIRST_READ = 4
_MOST_READ = 2 * BATCH


def text(raw: bytes) -> str:
    """Decode UTF-8, escaping any byte that is not valid."""
    return raw.decode("utf-8", "backslashreplace")


def pairs(flat: Sequence[Any] | None) -> dict[bytes, Any]:
    """Return a reply of alternating names and values as a dict."""
    return dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}


class RedisServer:
    """Sends each command to the node that holds its key."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self.scripts_run = 0
        self._route = parse_route(address)
        self._nodes = Nodes(self._route, timeout)
        self.keyspace = Keyspace(lambda: self.nodes)

    def close(self) -> None:
        self._nodes.close()

    @property
    def nodes(self) -> Nodes:
        """The open connections. They reconnect only between commands, so none is repeated."""
        if not all(link.is_usable() for link in self._nodes.links):
            self._nodes.close()
            self._nodes = Nodes(self._route, self.timeout)
            # It may have restarted, and no longer be the replica that was found to be current.
            if self.is_replica and LAGGING_REPLICA in self._nodes.replica_gaps():
                raise StoreDown(str(LAGGING_REPLICA))
        return self._nodes

    @property
    def is_replica(self) -> bool:
        return self._nodes.links[0].is_replica

    def replica_gaps(self) -> list[Gap]:
        return self.nodes.replica_gaps() if self.is_replica else []

    def refuses_writes(self, prefix: str, *, runs_on_cluster: bool) -> str | None:
        """Return why the keys under `prefix` can only be read here, or None."""
        if self.is_replica:
            return "This Redis server is a replica. Point --url at its primary."
        if self._nodes.is_cluster and not runs_on_cluster:
            return "This is a Redis Cluster, which this queue system does not run on."
        tag, closed, _ = prefix.partition("{")[2].partition("}")
        if self._nodes.is_cluster and not (tag and closed):
            return "This is a Redis Cluster, and no move is atomic without a {hash tag} prefix."
        return None

    def now(self) -> datetime:
        """Return the server's time, or the local time if this user is denied TIME."""
        try:
            seconds, microseconds = self.nodes.links[0].call("TIME")
        except Denied:  # TIME is not among @read
            return datetime.now(UTC)
        return datetime.fromtimestamp(int(seconds), UTC).replace(microsecond=int(microseconds))

    def call(self, name: str, key: bytes, *arguments: Word) -> Any:
        return self.nodes.owner(key).call(name, key, *arguments)

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Return the replies, in one round trip. Each command has its key as its second word."""
        return self.ask_pipeline(commands)()[0]

    def ask_pipeline(
        self, commands: Sequence[Command], most_bytes: int | None = None
    ) -> Callable[[], tuple[list[Any], int]]:
        """Send a pipeline now, and return a function that reads its replies and their bytes.

        The caller can work in between. With `most_bytes`, only the first replies that fit are kept.
        """
        keys: list[Any] = [command[1] for command in commands]
        label = "/".join(sorted({str(command[0]) for command in commands}))
        return self._send(keys, list(map(self._nodes.first.pack, commands)), label, most_bytes)

    def each(self, name: str, keys: Sequence[bytes], *arguments: Word) -> list[Any]:
        """Return the reply to `name KEY arguments` for each key, in one round trip."""
        return self.ask_each(name, keys, *arguments)()

    def ask_each(
        self, name: str, keys: Sequence[bytes], *arguments: Word
    ) -> Callable[[], list[Any]]:
        """Send the commands of `each` now, and return a function that reads their replies."""
        collect = self._send(keys, self._pack_each(name, keys, arguments), name, None)
        return lambda: collect()[0]

    def each_at_once(self, name: str, keys: Sequence[bytes]) -> list[Any]:
        """Run `each` in one transaction, except on a Cluster or if MULTI is denied."""
        if keys and not self.nodes.is_cluster:
            link = self.nodes.first
            commands = [*self._pack_each(name, keys, ()), link.pack(["EXEC"])]
            try:
                link.call("MULTI")
                if replies := link.send(commands, "EXEC").result()[-1]:
                    return [None if isinstance(each, Exception) else each for each in replies]
            except StoreDown:
                raise
            except StoreError:
                pass
        # Redis runs commands that arrive together without a pause, though it does not promise to.
        return self.each(name, keys)

    def stream(
        self, name: str, keys: Iterable[bytes], *arguments: Word
    ) -> Iterator[tuple[list[bytes], list[Any]]]:
        """Run `each` on any number of keys, and yield (keys, replies) in batches of bounded size.

        The server reads one batch while the caller works on the one before.
        """

        def ask(size: int) -> tuple[list[bytes], Callable[[], tuple[list[Any], int]]]:
            some = list(islice(unread, size))
            return some, self._send(some, self._pack_each(name, some, arguments), name, BATCH_BYTES)

        unread = iter(keys)
        asked, collect = ask(_FIRST_READ)
        while asked:
            replies, weight = collect()
            answered = asked[: len(replies)]
            if len(replies) < len(asked):
                unread = chain(asked[len(replies) :], unread)
            asked, collect = ask(next_batch_size(len(replies), weight, _MOST_READ))
            yield answered, replies

    def _pack_each(
        self, name: str, keys: Sequence[bytes], arguments: Sequence[Word]
    ) -> list[bytes]:
        head, _, tail = self._nodes.first.pack((name, b"", *arguments)).partition(b"$0\r\n\r\n")
        template = head + b"$%d\r\n%b\r\n" + tail.replace(b"%", b"%%")
        return [template % (len(key), key) for key in keys]

    def _send(
        self, keys: Sequence[bytes], packed: list[bytes], label: str, most_bytes: int | None
    ) -> Callable[[], tuple[list[Any], int]]:
        """Send each command to its key's node."""
        if not keys:
            return lambda: ([], 0)
        nodes = self.nodes
        if not nodes.is_cluster:
            batch = nodes.first.send(packed, label, most_bytes)
            return lambda: (batch.result(), batch.weight)
        owners = [nodes.owner(key) for key in keys]
        shares: dict[Connection, list[bytes]] = defaultdict(list)
        for owner, command in zip(owners, packed, strict=True):
            shares[owner].append(command)
        sent = [link.send(share, label, most_bytes) for link, share in shares.items()]

        def collect() -> tuple[list[Any], int]:
            replies = {batch.link: iter(batch.result()) for batch in sent}
            # `map` ends at the first command whose reply did not fit.
            in_order = list(map(next, (replies[owner] for owner in owners)))
            return in_order, sum(batch.weight for batch in sent)

        return collect

    def ask_expiries(self, keys: Sequence[bytes]) -> Callable[[], list[int]]:
        """Return a function that gives each key's expiry in Unix ms, negative for never."""
        if self._nodes.first.version >= (7,):
            return self.ask_each("PEXPIRETIME", keys)
        now = int(self.now().timestamp() * 1000)
        spans = self.ask_each("PTTL", keys)
        return lambda: [span if span < 0 else now + span for span in spans()]

    def script(self, source: str, key: bytes, words: Iterable[Word]) -> Any:
        """Run Lua on the node of `key`, which is KEYS[1]. It is not retried after a lost reply."""
        reply = self.nodes.owner(key).call("EVAL", source, 1, key, *words)
        self.scripts_run += 1
        return reply
