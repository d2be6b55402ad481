"""One Redis database, on whichever nodes: bulk reads and scripted moves.

Keys and replies are bytes, as RESP2 gives them. A read of a key that has another type gives None.
Reads need no more than the ACL category @read, plus SELECT or CLUSTER SLOTS where those apply.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from jobctl.backends.address import Address
from jobctl.backends.redis.link import Command, Denied, Link, Word, pack
from jobctl.backends.redis.nodes import Nodes
from jobctl.backends.redis.scans import Recent, follow_cursor, landmarks
from jobctl.backends.redis.url import parse_route
from jobctl.backends.store import BATCH, LAGGING, BlindSpot
from jobctl.batches import batched
from jobctl.errors import StoreDown, StoreError
from jobctl.model import Skip

# Jobs per script call. Redis serves nobody else meanwhile, and this many take a few milliseconds.
SCRIPT_BATCH = 250
_REPLY_BYTES = 4 << 20
_FIRST_READ = 16

# Redis does not undo a script that fails, so a script calls these before its first write.
_PRELUDE = """
local function permit(...)
  if redis.acl_check_cmd and not redis.acl_check_cmd(...) then
    local name = string.lower((...))
    error({err = "NOPERM no permission to run the '" .. name .. "' command on the queue's keys"})
  end
end
local function holds(key, kind)
  local found = redis.call('TYPE', key).ok
  return found == kind or found == 'none'
end
"""


def text(raw: bytes) -> str:
    return raw.decode("utf-8", "backslashreplace")


def pairs(flat: Sequence[Any] | None) -> dict[bytes, Any]:
    """A reply of alternating names and values."""
    return dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}


class RedisServer:
    def __init__(self, address: Address, timeout: float) -> None:
        self._route, self.timeout = parse_route(address), timeout
        self._nodes = Nodes(self._route, timeout)
        self._found: dict[re.Pattern[bytes], set[bytes]] = {}
        self._missed: list[BlindSpot] | None = None  # by the last count

    def close(self) -> None:
        self._nodes.close()

    @property
    def nodes(self) -> Nodes:
        """Connected again if need be. That happens between commands, so none is repeated."""
        if not all(link.is_usable() for link in self._nodes.links):
            self._nodes.close()
            self._nodes = Nodes(self._route, self.timeout)
            self._missed = [LAGGING] if self.is_replica else []
        return self._nodes

    @property
    def is_replica(self) -> bool:
        return self._nodes.links[0].is_replica

    def refuses_writes(self, prefix: str, *, runs_on_cluster: bool) -> str | None:
        """For Traits: why the keys that start with `prefix` can only be read here."""
        if self.is_replica:
            return "This Redis server is a replica. Point --url at its primary."
        if self._nodes.is_cluster and not runs_on_cluster:
            return "This is a Redis Cluster, which this queue system does not run on."
        if self._nodes.is_cluster and not re.match(r"[^{]*\{[^}]+\}", prefix):
            return "This is a Redis Cluster, and no move is atomic without a {hash tag} prefix."
        return None

    def catch_up(self) -> None:
        """Call before a count that may prove a drain, so that a current replica is trusted."""
        self._missed = self.nodes.replica_spots() if self.is_replica else []

    def blind_spots(self) -> list[BlindSpot]:
        if self._missed is None:
            self.catch_up()
        return list(self._missed or ())

    def now(self) -> datetime:
        try:
            seconds, microseconds = self.nodes.links[0].call("TIME")
        except Denied:  # TIME is not among @read
            return datetime.now(UTC)
        return datetime.fromtimestamp(int(seconds), UTC).replace(microsecond=int(microseconds))

    def call(self, name: str, key: bytes, *arguments: Word) -> Any:
        return self.nodes.owner(key).call(name, key, *arguments)

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """The replies to a bounded batch of commands, each with its key as second word."""
        return self.ask_pipeline(commands)()

    def ask_pipeline(self, commands: Sequence[Command]) -> Callable[[], list[Any]]:
        """The same, sent now and read when the result is called, to work in the meantime."""
        keys: list[Any] = [command[1] for command in commands]
        label = "/".join(sorted({str(command[0]) for command in commands}))
        collect = self._send(keys, [pack(command) for command in commands], label)
        return lambda: collect()[0]

    def each(self, name: str, keys: Sequence[bytes], *arguments: Word) -> list[Any]:
        """The reply to `name KEY arguments` for each of a bounded batch of keys."""
        return self.ask_each(name, keys, *arguments)()

    def ask_each(
        self, name: str, keys: Sequence[bytes], *arguments: Word
    ) -> Callable[[], list[Any]]:
        collect = self._send_each(name, keys, arguments)
        return lambda: collect()[0]

    def each_at_once(self, name: str, keys: Sequence[bytes]) -> list[Any]:
        """`each` in one transaction, except on a Cluster or for a user who is denied MULTI."""
        if keys and not self.nodes.is_cluster:
            link = self.nodes.first
            commands = [*(pack((name, key)) for key in keys), pack(("EXEC",))]
            try:
                link.call("MULTI")
                if replies := link.send(b"".join(commands), len(commands), "EXEC").result()[-1]:
                    return list(replies)
            except StoreDown:
                raise
            except StoreError:
                pass
        # Redis runs commands that arrive together without a pause, though it does not promise to.
        return self.each(name, keys)

    def stream(
        self, name: str, pages: Iterable[list[bytes]], *arguments: Word
    ) -> Iterator[tuple[list[bytes], list[Any]]]:
        """`each` over any number of keys, as batches of (keys, replies).

        The server reads one batch while the caller works on the one before, and batches shrink
        where values are large.
        """
        size, earlier = _FIRST_READ, None
        for page in pages:
            while page:
                keys, page = page[:size], page[size:]
                sent = keys, self._send_each(name, keys, arguments)
                if earlier:
                    replies, weight = earlier[1]()
                    size = max(1, min(2 * BATCH, len(replies) * _REPLY_BYTES // (weight + 1)))
                    yield earlier[0], replies
                earlier = sent
        if earlier:
            yield earlier[0], earlier[1]()[0]

    def _send_each(
        self, name: str, keys: Sequence[bytes], arguments: Sequence[Word]
    ) -> Callable[[], tuple[list[Any], int]]:
        head, _, tail = pack((name, b"", *arguments)).partition(b"$0\r\n\r\n")
        template = head + b"$%d\r\n%b\r\n" + tail.replace(b"%", b"%%")
        return self._send(keys, [template % (len(key), key) for key in keys], name)

    def _send(
        self, keys: Sequence[bytes], packed: list[bytes], label: str
    ) -> Callable[[], tuple[list[Any], int]]:
        """Send each command to its key's node. The result gives the replies and their size."""
        if not keys:
            return lambda: ([], 0)
        nodes = self.nodes
        if not nodes.is_cluster:
            batch = nodes.first.send(b"".join(packed), len(packed), label)
            return lambda: (batch.result(), batch.reply_bytes)
        owners = [nodes.owner(key) for key in keys]
        shares: dict[Link, list[bytes]] = defaultdict(list)
        for owner, command in zip(owners, packed, strict=True):
            shares[owner].append(command)
        sent = [link.send(b"".join(share), len(share), label) for link, share in shares.items()]

        def collect() -> tuple[list[Any], int]:
            replies = {batch.link: iter(batch.result()) for batch in sent}
            return [next(replies[owner]) for owner in owners], sum(b.reply_bytes for b in sent)

        return collect

    def absent(self, keys: Sequence[bytes]) -> list[bytes]:
        """Those of a bounded batch of keys that do not exist."""
        if keys and not self._nodes.is_cluster and self.call("EXISTS", *keys) == len(keys):
            return []
        return [
            key for key, found in zip(keys, self.each("EXISTS", keys), strict=True) if not found
        ]

    def ask_expiries(self, keys: Sequence[bytes]) -> Callable[[], list[int]]:
        """When each key expires, in Unix milliseconds. Negative for never."""
        if self._nodes.first.version >= (7,):
            return self.ask_each("PEXPIRETIME", keys)
        now = int(self.now().timestamp() * 1000)
        spans = self.ask_each("PTTL", keys)
        return lambda: [span if span < 0 else now + span for span in spans()]

    def search(self, wanted: re.Pattern[bytes]) -> list[bytes]:
        """The keys, on every node, in which a `landmark` is found."""
        if wanted not in self._found:
            found: dict[re.Pattern[bytes], set[bytes]] = {each: set() for each in landmarks}
            for page in self._pages(b"*"):
                lines = b"\n".join(page)
                for pattern, keys in found.items():
                    if pattern.search(lines):
                        keys.update(filter(pattern.search, page))
            self._found = found
        return sorted(self._found[wanted])

    def scan(self, pattern: bytes, *options: Word) -> Iterator[list[bytes]]:
        """The keys, on every node, that match a glob and SCAN's `options`: each once, batched."""
        seen: Recent[bytes] = Recent()
        for page in self._pages(pattern, *options):
            if keys := seen.fresh(page):
                yield keys

    def _pages(self, pattern: bytes, *options: Word) -> Iterator[list[bytes]]:
        # A cursor means nothing to another server, so a scan never reconnects.
        nodes = self.nodes
        for link in nodes.links:
            yield from follow_cursor(link, ("SCAN",), ("MATCH", pattern, *options))
        nodes.confirm_layout()

    def members(self, key: bytes) -> Iterator[list[bytes]]:
        """The members of a set, each once, in batches."""
        seen: Recent[bytes] = Recent()
        for page in follow_cursor(self.nodes.owner(key), ("SSCAN", key)):
            yield seen.fresh(page)

    def items(self, name: str, key: bytes) -> Iterator[dict[bytes, bytes]]:
        """A hash (HSCAN) or a sorted set (ZSCAN), each field or member once, in batches."""
        seen: Recent[bytes] = Recent()
        for page in follow_cursor(self.nodes.owner(key), (name, key)):
            values = pairs(page)
            yield {field: values[field] for field in seen.fresh(list(values))}

    def elements(self, key: bytes, *, popped_left: bool) -> Iterator[list[bytes]]:
        """A list in batches, from the end that is pushed to the end that is popped.

        No element that stays is missed, but one comes again for each that is pushed meanwhile.
        """
        done = 0
        while True:
            span = (-done - BATCH, -done - 1) if popped_left else (done, done + BATCH - 1)
            page = self.call("LRANGE", key, *span) or []
            yield page
            if len(page) < BATCH:
                return
            done += BATCH

    def run(
        self,
        script: str,
        key: bytes,
        shared: Sequence[Word],
        rows: Sequence[Sequence[Word]],
        *,
        per_call: int = SCRIPT_BATCH,
    ) -> list[Any]:
        """Run Lua over `rows`, a bounded number per call, and join the lists that it returns.

        ARGV is `shared` and then the rows, flat. KEYS[1] is `key`, which picks the node. Before
        its first write, a script checks each command that it will use with
        `permit(command, key, ...)`, which raises, and each key with `holds(key, type)`.
        After a lost reply nothing is sent again.
        """
        results: list[Any] = []
        for batch in batched(rows, per_call):
            words = [word for row in batch for word in row]
            link = self.nodes.owner(key)
            results += link.call("EVAL", _PRELUDE + script, 1, key, *shared, *words)
        return results

    def change(
        self,
        script: str,
        key: bytes,
        shared: Sequence[Word],
        rows: Mapping[str, Sequence[Word]],
        *,
        per_call: int = SCRIPT_BATCH,
    ) -> dict[str, Skip]:
        """`run` with a row for each job id. For each, the script returns a Skip, or '' if done."""
        results = self.run(script, key, shared, list(rows.values()), per_call=per_call)
        return {job_id: Skip(text(why)) for job_id, why in zip(rows, results, strict=True) if why}
