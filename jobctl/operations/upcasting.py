"""Tells which stored payloads a worker will upcast before its handler gets them."""

from functools import cache

from jobctl.backends.store import Store
from jobctl.model import Selection
from jobctl.operations.filters import select_counts
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker


class OldVersions:
    """Looks up, and caches, the version that each name and version is upcast to."""

    def __init__(self, store: Store, checker: Checker | None) -> None:
        self._store = store
        self._checkers = [checker] if checker else []
        if isinstance(checker, WorkersChecker):
            self._checkers = checker.checkers
        self.upcast_to = cache(self._upcast_to)

    def _upcast_to(self, name: str, version: int | None) -> int | None:
        """Return the version that such a payload is upcast to, or None if it stays as it is."""
        for checker in self._checkers:
            contract = checker.handler_and_contract(name)[1]
            if contract and version in contract.upcasters:
                return contract.version
            # An `exec:` decoder does not tell of its upcasters, but a newer stored job implies one.
            if checker.decoder and version and not contract:
                counts = select_counts(self._store, Selection(names=frozenset([name])))
                newest = max((each.version or 0 for each in counts), default=0)
                if newest > version:
                    return newest
        return None
