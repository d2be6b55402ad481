"""Finds the rename that loses data: a stored key is dropped while a field takes its default."""

from collections.abc import Callable
from typing import Any

from jobctl.registry import schemas
from jobctl.registry.failures import label, quoted
from jobctl.registry.schemas import Schema, join


class LossFinder:
    def __init__(
        self, root: Schema, retired: frozenset[str], reads: Callable[[Any, Any, Any], bool]
    ) -> None:
        """`reads(payload, mapping, key)` says whether a validator reads a key that is no field."""
        self._root, self._retired, self._reads = root, retired, reads
        # Only the nodes at or below which something can be lost are ever looked at.
        risky = {id(n): n for n in schemas.walk(root) if any(map(_defaults, schemas.walk(n)))}
        self._known = {key: retired.union(schemas.fields(node)) for key, node in risky.items()}
        self._inner = {
            key: [(name, each) for name, each in schemas.fields(node).items() if id(each) in risky]
            for key, node in risky.items()
        }
        self.can_lose = bool(risky)

    def find(self, payload: Any, path: str) -> str | None:
        """What a valid payload loses. `path` is its own."""
        return self._within(self._root, payload, path, payload)

    def _within(self, node: Schema, value: Any, path: str, payload: Any) -> str | None:
        if (known := self._known.get(id(node))) is None:
            return None
        if "anyOf" in node:
            # pydantic prefers the member that uses the most keys, so one clean fit is enough.
            members = [each for each in schemas.branches(node) if schemas.fits(each, value)]
            losses = [self._within(each, value, path, payload) for each in members]
            return losses[0] if losses and all(losses) else None
        if isinstance(value, dict):
            if not known.issuperset(value) and (loss := self._dropped(node, value, path, payload)):
                return loss
            for key, field in self._inner[id(node)]:
                if loss := self._within(field, value.get(key), join(path, key), payload):
                    return loss
            if "additionalProperties" in node:
                others = schemas.part(node, "additionalProperties")
                for each in value.values():
                    if loss := self._within(others, each, join(path, "*"), payload):
                        return loss
        elif isinstance(value, list | tuple):
            for index, each in enumerate(value):
                if loss := self._within(schemas.item(node, index), each, f"{path}[]", payload):
                    return loss
        return None

    def _dropped(self, node: Schema, value: dict[Any, Any], path: str, payload: Any) -> str | None:
        is_absent = value.keys().isdisjoint
        absent = [name for name in _defaults(node) if is_absent(schemas.spellings(node, name))]
        dropped = absent and sorted(
            join(path, label(key))
            for key in value.keys() - self._known[id(node)]
            if not schemas.is_retired(self._retired, path, str(key))
            if not self._reads(payload, value, key)
        )
        if not dropped:
            return None
        taken = quoted(join(path, name) for name in absent)
        return f"stored key {quoted(dropped)} is dropped while {taken} takes its default"


def _defaults(node: Schema) -> list[str]:
    if node.get("additionalProperties", False) is not False:
        return []  # unknown keys are kept
    return [name for name in node.get("properties", ()) if name not in node.get("required", ())]
