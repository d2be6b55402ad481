"""Finds the rename that loses data: a stored key is dropped while a field takes its default."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jobctl.registry import schemas
from jobctl.registry.failures import label, quoted
from jobctl.registry.schemas import Schema

# Whether the type's own code reads a key of a mapping, though it is no field.
Reads: TypeAlias = Callable[[object, object], bool]
# Given a stored value and its path, says what is lost.
Finder: TypeAlias = Callable[[Any, str, Reads], str | None]

_SEQUENCES = (list, tuple)


def loss_finder(root: Schema, retired: frozenset[str]) -> Finder | None:
    """None where no payload of this schema can be lossy, which spares reading it twice."""
    made: dict[int, Finder] = {}

    def build(node: Schema) -> Finder | None:
        if id(node) in made:
            return made[id(node)]
        if not any(_defaults(each) for each in schemas.walk(node)):
            return None
        # Stands in for the finder while a type that contains itself is built.
        made[id(node)] = lambda *question: made[id(node)](*question)
        if "anyOf" in node:
            finder = _union([(each, build(each)) for each in schemas.branches(node)])
        elif node.get("type") == "array":
            leading = [build(each) for each in node.get("prefixItems", ())]
            finder = _array(leading, build(node["items"]) if schemas.part(node, "items") else None)
        else:
            inner = [(key, build(field)) for key, field in schemas.fields(node).items()]
            is_map = schemas.part(node, "additionalProperties")
            finder = _object(
                node,
                retired,
                [(key, find) for key, find in inner if find],
                build(is_map) if is_map else None,
            )
        made[id(node)] = finder
        return finder

    return build(root)


def _defaults(node: Schema) -> list[str]:
    if node.get("additionalProperties", False) is not False:
        return []  # unknown keys are kept
    return [name for name in node.get("properties", ()) if name not in node.get("required", ())]


def _object(
    node: Schema, retired: frozenset[str], inner: list[tuple[str, Finder]], values: Finder | None
) -> Finder:
    known = retired.union(schemas.fields(node))
    all_known = known.issuperset
    defaults = {name: schemas.spellings(node, name) for name in _defaults(node)}

    def find(value: Any, path: str, reads: Reads) -> str | None:
        if not isinstance(value, dict):
            return None
        if defaults and not all_known(value):
            keys = value.keys()
            absent = [name for name, names in defaults.items() if keys.isdisjoint(names)]
            dropped = absent and sorted(
                schemas.join(path, label(key))
                for key in keys - known
                if not schemas.is_retired(retired, path, str(key)) and not reads(value, key)
            )
            if dropped:
                taken = quoted(schemas.join(path, name) for name in absent)
                return f"stored key {quoted(dropped)} is dropped while {taken} takes its default"
        for key, find_inner in inner:
            if key in value and (loss := find_inner(value[key], schemas.join(path, key), reads)):
                return loss
        if values:
            for each in value.values():
                if loss := values(each, schemas.join(path, "*"), reads):
                    return loss
        return None

    return find


def _array(leading: list[Finder | None], rest: Finder | None) -> Finder:
    def find(value: Any, path: str, reads: Reads) -> str | None:
        if not isinstance(value, _SEQUENCES):
            return None
        path += "[]"
        if leading:
            for finder, each in zip(leading, value, strict=False):
                if finder and (loss := finder(each, path, reads)):
                    return loss
        elif rest:
            for each in value:
                if loss := rest(each, path, reads):
                    return loss
        return None

    return find


def _union(members: list[tuple[Schema, Finder | None]]) -> Finder:
    def find(value: Any, path: str, reads: Reads) -> str | None:
        # pydantic prefers the member that uses the most keys, so one clean fit is enough.
        losses = [
            finder(value, path, reads) if finder else None
            for node, finder in members
            if schemas.fits(node, value)
        ]
        return losses[0] if losses and all(losses) else None

    return find
