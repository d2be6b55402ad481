"""The servers behind a URL: one alone, the primary that Sentinel names, or a Cluster's."""

import time
from contextlib import closing

from jobctl.backends.gaps import LAGGING_REPLICA, Gap, unproven_replica
from jobctl.backends.redis.connection import Connection
from jobctl.backends.redis.url import Endpoint, Route
from jobctl.errors import JobctlError, StoreDown, UsageError

_UNPROVEN = unproven_replica("grant this user +role there and here")
_CATCH_UP_SECONDS = 1.0


class Nodes:
    """Open connections to every server that holds a part of the keyspace."""

    def __init__(self, route: Route, timeout: float) -> None:
        self._timeout = timeout
        self.first = (
            _ask_sentinels(route, timeout) if route.sentinels else Connection(route.server, timeout)
        )
        self.links = [self.first]
        self._owners: list[Connection] = []
        try:
            if self.first.mode == "sentinel":
                raise UsageError(f"{route.server} is a Sentinel. Start the URL with sentinel://.")
            if self.first.mode == "cluster":
                self._join_cluster()
        except BaseException:
            self.close()
            raise

    @property
    def is_cluster(self) -> bool:
        return self.first.mode == "cluster"

    def _slots(self) -> list[tuple[int, int, bytes, int]]:
        ranges = self.first.call("CLUSTER", "SLOTS")
        return sorted((low, high, node[0] or b"", node[1]) for low, high, node, *_ in ranges)

    def _join_cluster(self) -> None:
        from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

        self._slot_of = key_slot
        self._layout = self._slots()
        self.links = []
        primaries: dict[tuple[bytes, int], Connection] = {}
        for low, high, host, port in self._layout:
            if (host, port) not in primaries:
                endpoint = self.first.endpoint.peer("the Cluster node", host, port)
                self.links.append(
                    primaries.setdefault((host, port), Connection(endpoint, self._timeout))
                )
            self._owners += [primaries[host, port]] * (high - low + 1)
        if len(self._owners) != REDIS_CLUSTER_HASH_SLOTS:
            raise StoreDown("Some of the Cluster's slots have no node. Check CLUSTER INFO.")

    def owner(self, key: bytes) -> Connection:
        """Return the connection to the node that holds `key`."""
        return self._owners[self._slot_of(key)] if self._owners else self.first

    def confirm_layout(self) -> None:
        """Raise StoreDown if the Cluster has moved slots, since a scan may then miss keys."""
        if self.is_cluster and self._slots() != self._layout:
            self.close()
            raise StoreDown("The Cluster moved keys between nodes during the read. Try again.")

    def replica_gaps(self) -> list[Gap]:
        """Wait a moment for this replica to catch up, and return a gap unless it does."""
        try:
            _, host, port, state, before = self.first.call("ROLE")
            if state != b"connected":
                return [LAGGING_REPLICA]
            endpoint = self.first.endpoint.peer("the primary", host, port)
            with closing(Connection(endpoint, min(self._timeout, _CATCH_UP_SECONDS))) as primary:
                role, written, replicas, *_ = primary.call("ROLE")
            # From here, the address that the replica uses may lead to some other server.
            if role != b"master" or not replicas or written < before:
                return [_UNPROVEN]
            deadline = time.monotonic() + _CATCH_UP_SECONDS
            while self.first.call("ROLE")[-1] < written:
                if time.monotonic() > deadline:
                    return [LAGGING_REPLICA]
                time.sleep(0.02)
        except JobctlError:
            return [_UNPROVEN]
        return []

    def close(self) -> None:
        for link in (self.first, *self.links):
            link.close()


def _ask_sentinels(route: Route, timeout: float) -> Connection:
    """Connect to the primary that the first Sentinel to answer names."""
    failures = []
    for sentinel in route.sentinels:
        try:
            # One silent Sentinel must leave time to ask the others.
            link = Connection(_primary(route, sentinel, timeout / len(route.sentinels)), timeout)
        except StoreDown as error:
            failures.append(str(error))
            continue
        if not link.is_replica:
            return link
        link.close()
        failures.append(f"Sentinel names {link.endpoint}, which is now a replica. Try again.")
    raise StoreDown(" ".join(dict.fromkeys(failures)))


def _primary(route: Route, sentinel: Endpoint, timeout: float) -> Endpoint:
    """Ask one Sentinel where the primary is."""
    with closing(Connection(sentinel, timeout)) as link:
        if link.mode != "sentinel":
            raise UsageError(
                f"{sentinel.host}:{sentinel.port} is no Sentinel. Use redis:// for it."
            )
        name = route.master_name
        if name and (place := link.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)):
            return route.server.peer("the primary", *place)
        masters = link.call("SENTINEL", "MASTERS")
    watched = [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in masters]
    if not name and len(watched) == 1:
        return route.server.peer("the primary", watched[0][b"ip"], watched[0][b"port"])
    names = ", ".join(sorted(master[b"name"].decode() for master in watched)) or "nothing"
    raise UsageError(f"Name the primary with ?master_name=NAME: {sentinel} watches {names}.")
