"""The settings of single wire names, from the `[names."NAME"]` tables."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from jobctl.common.name_patterns import is_pattern, matches
from jobctl.model import Verdict


class Rules(NamedTuple):
    """What the settings say about one wire name."""

    dispatch: tuple[str, ...] | None = None  # the payload path of the name that this task calls
    allow: frozenset[Verdict] = frozenset()  # verdicts that do not count against it
    exact: bool = False  # a drain does not search payloads for it


class NameRules:
    """All the `[names]` tables. Each maps a name or a pattern to some fields of `Rules`."""

    def __init__(self, tables: Mapping[str, Mapping[str, Any]]) -> None:
        self._tables = tables
        # This is asked for each job, and a store may have any number of names.
        self.rules_for = lru_cache(maxsize=4096)(self._merge)

    def names_with(self, key: str) -> frozenset[str]:
        """Return the names and patterns whose table sets `key`."""
        return frozenset(name for name, table in self._tables.items() if table.get(key))

    def _merge(self, name: str | None) -> Rules:
        """Return a name's rules: its own table over the patterns, and a later pattern first."""
        if name is None:
            return Rules()
        fields: dict[str, Any] = {}
        for pattern, table in self._tables.items():
            if is_pattern(pattern) and matches(pattern, name):
                fields |= table
        fields |= self._tables.get(name, {})
        return Rules(**fields)


NO_NAME_RULES = NameRules({})
