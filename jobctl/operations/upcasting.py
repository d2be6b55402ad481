"""Tells which stored payloads a worker will upcast before its handler gets them."""

from functools import cache

from jobctl.backends.store import Store
from jobctl.model import Selection
from jobctl.operations.deployed import Deployed
from jobctl.operations.select import select_counts
from jobctl.registry.judge import Judge


class OldVersions:
    def __init__(self, store: Store, judge: Judge | None) -> None:
        self._store = store
        self._judges = [judge] if judge else []
        if isinstance(judge, Deployed):
            self._judges = judge.judges
        self.upcast_to = cache(self._upcast_to)

    def _upcast_to(self, name: str, version: int | None) -> int | None:
        """Return the version that such a payload is upcast to, or None if it stays as it is."""
        for judge in self._judges:
            contract = judge.parts(name)[1]
            if contract and version in contract.upcasters:
                return contract.version
            # An `exec:` decoder does not tell of its upcasters, but a newer stored job implies one.
            if judge.decoder and version and not contract:
                counts = select_counts(self._store, Selection(names=frozenset([name])))
                newest = max((each.version or 0 for each in counts), default=0)
                if newest > version:
                    return newest
        return None
