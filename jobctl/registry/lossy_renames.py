"""Finds the rename that loses data: a stored key is dropped while a field takes its default."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

from jobctl.registry import schemas
from jobctl.registry.failures import label, quoted
from jobctl.registry.schemas import Schema, join

# What has been found in one payload, by the ids of a union and of a value.
_Results: TypeAlias = dict[tuple[int, int], str | None]


class LossFinder:
    """Searches the valid payloads of one schema for keys whose values would be lost."""

    def __init__(
        self, root: Schema, retired: frozenset[str], reads: Callable[[Any, Any, Any], bool]
    ) -> None:
        """`reads(payload, mapping, key)` says whether a validator reads a key that is no field."""
        self._root, self._retired, self._reads = root, retired, reads
        risky = _nodes_that_can_lose(root)
        self._known_keys = {key: retired.union(schemas.fields(node)) for key, node in risky.items()}
        self._risky_fields = {
            key: [(name, each) for name, each in schemas.fields(node).items() if id(each) in risky]
            for key, node in risky.items()
        }
        self.can_lose = bool(risky)

    def find(self, payload: Any, path: str) -> str | None:
        """Describe the first loss in a valid payload, which is itself at `path`, if it has one."""
        return self._search(self._root, payload, path, payload, {})

    def _search(
        self, node: Schema, value: Any, path: str, payload: Any, results: _Results
    ) -> str | None:
        """Describe the first loss in `value`, which is a part of `payload`."""
        if (known_keys := self._known_keys.get(id(node))) is None:
            return None
        if "anyOf" in node:
            # Several members of a union can lead to the same union and value, at every level.
            seen = (id(node), id(value))
            if seen not in results:
                results[seen] = self._search_union(node, value, path, payload, results)
            return results[seen]
        if not isinstance(value, dict):
            return self._search_list(node, value, path, payload, results)
        has_unknown_keys = not known_keys.issuperset(value)
        if has_unknown_keys and (loss := self._dropped_keys(node, value, path, payload)):
            return loss
        for key, field in self._risky_fields[id(node)]:
            if loss := self._search(field, value.get(key), join(path, key), payload, results):
                return loss
        if "additionalProperties" in node:
            return self._search_other_keys(node, value, path, payload, results)
        return None

    def _search_union(
        self, node: Schema, value: Any, path: str, payload: Any, results: _Results
    ) -> str | None:
        first_loss = None
        for member in schemas.branches(node):
            if schemas.fits(member, value):
                loss = self._search(member, value, path, payload, results)
                if not loss:
                    # pydantic prefers the member that uses the most keys, so this one is enough.
                    return None
                first_loss = first_loss or loss
        return first_loss

    def _search_other_keys(
        self, node: Schema, value: dict[Any, Any], path: str, payload: Any, results: _Results
    ) -> str | None:
        """Describe the first loss under the keys of an object that are not its fields."""
        fields, others = schemas.fields(node), schemas.part(node, "additionalProperties")
        path = join(path, "*")
        for key, each in value.items():
            if key not in fields and (loss := self._search(others, each, path, payload, results)):
                return loss
        return None

    def _search_list(
        self, node: Schema, value: Any, path: str, payload: Any, results: _Results
    ) -> str | None:
        if not isinstance(value, (list, tuple)):
            return None
        path += "[]"
        for index, each in enumerate(value):
            if loss := self._search(schemas.item(node, index), each, path, payload, results):
                return loss
        return None

    def _dropped_keys(
        self, node: Schema, value: dict[Any, Any], path: str, payload: Any
    ) -> str | None:
        """Describe the unknown keys of this one object, if a field beside them is absent."""
        absent = [
            name
            for name in _fields_with_defaults(node)
            if value.keys().isdisjoint(schemas.spellings(node, name))
        ]
        if not absent:
            return None
        dropped = sorted(
            join(path, label(key))
            for key in value.keys() - self._known_keys[id(node)]
            if not schemas.is_retired(self._retired, path, str(key))
            if not self._reads(payload, value, key)
        )
        if not dropped:
            return None
        defaulted = quoted(join(path, name) for name in absent)
        return f"stored key {quoted(dropped)} is dropped while {defaulted} takes its default"


def _nodes_that_can_lose(root: Schema) -> dict[int, Schema]:
    """Return, by id, the objects that have a field with a default, and all nodes above them."""
    parents: defaultdict[int, list[Schema]] = defaultdict(list)
    pending = []
    for node in schemas.walk(root):
        for _, child in schemas.children(node):
            parents[id(child)].append(node)
        if _fields_with_defaults(node):
            pending.append(node)
    found: dict[int, Schema] = {}
    while pending:
        node = pending.pop()
        if id(node) not in found:
            found[id(node)] = node
            pending += parents[id(node)]
    return found


def _fields_with_defaults(node: Schema) -> list[str]:
    """Return an object's optional fields, or none if it keeps unknown keys and so loses nothing."""
    if node.get("additionalProperties", False) is not False:
        return []
    return [name for name in node.get("properties", ()) if name not in node.get("required", ())]
