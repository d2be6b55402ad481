"""Converts a linked JSON Schema into the graph that manifests, fixtures and `lossy` work on.

In the graph each node is a union or has one type. So `allOf`, a list of types, and keywords beside
a `$ref` or a union are multiplied out. A rule that the graph cannot express is kept as a digest,
under `x-unclassified`, so that a change to it is still noticed.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from jobctl.registry import schemas
from jobctl.registry.json_schema.references import Linked, flatten
from jobctl.registry.schema_documents import MAX_LEVELS
from jobctl.registry.schemas import UNCLASSIFIED, Schema

MAX_NODES = 50_000
_NUMBER_RULES = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
# The keywords that apply to each type, and that the graph has as they are.
_RULES = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMBER_RULES,
    "integer": _NUMBER_RULES,
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
_STRUCTURE = {
    "array": ("items", "prefixItems"),
    "object": ("properties", "required", "additionalProperties", "propertyNames"),
}
_ALL_TYPES = ("object", "array", "string", "number", "boolean", "null")
# Keywords that are compared only by their digest, in groups that make one rule.
_OPAQUE = (
    ("not",),
    ("oneOf",),
    ("if", "then", "else"),
    ("contains", "minContains", "maxContains"),
    ("dependentRequired",),
    ("dependentSchemas",),
    ("uniqueItems",),
    ("unevaluatedItems",),
)
_NOTHING: Linked = {"enum": []}
# schemars gives the width of an integer only as its format.
_INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}


def graph_of(root: Linked) -> Schema:
    """Return the graph of a linked schema. Raises ValueError if it is over a limit."""
    return _Builder().build(root)


def integer_range(node: Linked) -> dict[str, int]:
    """Return the bounds that a format such as `uint16` stands for, if the node has one."""
    bounds = _INTEGER_RANGES.get(node.get("format", ""), ())
    return dict(zip(("minimum", "maximum"), bounds, strict=False))


class _Builder:
    """Makes one node for each set of schemas that a value must satisfy together."""

    def __init__(self) -> None:
        self._nodes: dict[frozenset[int], Schema] = {}
        # By id. Each entry holds its schema too, so that the id is not used again.
        self._parts: dict[int, tuple[Linked, list[Linked]]] = {}
        self._pending: list[tuple[list[Linked], Schema, int]] = []
        self._overlaps: dict[int, Linked] = {}  # by the id of a `oneOf`: the part for its digest
        self._level = 0

    def build(self, root: Linked) -> Schema:
        graph = self._node([root])
        for parts, node, level in self._pending:
            if level > MAX_LEVELS:
                raise ValueError(f"it is nested over the limit of {MAX_LEVELS} levels")
            if len(self._nodes) > MAX_NODES:
                raise ValueError(f"it describes over the limit of {MAX_NODES:,} types")
            self._level = level
            node.update(self._merge(parts))
        return graph

    def _node(self, required: Iterable[Linked], chosen: Iterable[Linked] = ()) -> Schema:
        """Return the node for these schemas and the parts already `chosen`. It is filled later."""
        parts = {id(part): part for part in [*chosen, *self._expand(required)]}
        key = frozenset(parts)
        if key not in self._nodes:
            self._nodes[key] = {}
            self._pending.append((list(parts.values()), self._nodes[key], self._level + 1))
        return self._nodes[key]

    def _expand(self, required: Iterable[Linked]) -> Iterator[Linked]:
        """Yield the parts of these schemas, and of all that `$ref` and `allOf` add to them."""
        pending, seen = list(required), set()
        for schema in pending:
            if not schema or id(schema) in seen:
                continue
            seen.add(id(schema))
            if id(schema) not in self._parts:
                self._parts[id(schema)] = schema, _split(schema)
            yield from self._parts[id(schema)][1]
            pending += schema.get("allOf", ())
            pending.append(schema.get("$ref", {}))

    def _merge(self, parts: list[Linked]) -> Schema:
        """Return the keywords of the node that takes what all these parts take."""
        if union := next((part for part in parts if "anyOf" in part), None):
            others = [part for part in parts if part is not union]
            if union["is_exclusive"] and self._may_overlap(union["anyOf"]):
                others.append(self._overlaps.setdefault(id(union), {"oneOf": union["anyOf"]}))
            members = [self._node([each], others) for each in union["anyOf"]]
            return {"anyOf": members}
        kinds, values = _types(parts), _enum(parts)
        if kinds is not None and values is not None:
            values = [each for each in values if _has_type(each, kinds)]
            kinds = [kind for kind in kinds if any(_has_type(each, [kind]) for each in values)]
        if kinds == []:
            return {"enum": []}
        if kinds is None:
            return self._of_type(None, parts, values)
        nodes = [self._of_type(kind, parts, values) for kind in kinds]
        return nodes[0] if len(nodes) == 1 else {"anyOf": nodes}

    def _may_overlap(self, members: list[Linked]) -> bool:
        """Whether a value might fit two members of a `oneOf`, which would then refuse it."""
        expanded = [list(self._expand([each])) for each in members]
        return not all(self._are_disjoint(*pair) for pair in combinations(expanded, 2))

    def _are_disjoint(self, first: list[Linked], second: list[Linked]) -> bool:
        """Whether two members plainly share no value: by type, by enum or by a required field."""
        both = first + second
        if _types(both) == [] or _enum(both) == []:
            return True
        for name in {name for part in both for name in part.get("required", ())}:
            field = list(self._expand(_field(part, name) for part in both))
            if _types(field) == [] or _enum(field) == []:
                return True
        return False

    def _of_type(self, kind: str | None, parts: list[Linked], values: list[Any] | None) -> Schema:
        """Return the node for the values of one type, or of any type if `kind` is None."""
        node: Schema = {"type": kind} if kind else {}
        if values is not None:
            node["enum"] = [each for each in values if not kind or _has_type(each, [kind])]
        for part in parts:
            _add_rules(node, part, _RULES.get(kind or "", ()))
            if kind == "integer":
                _add_rules(node, integer_range(part), _NUMBER_RULES)
            for group in _OPAQUE:
                if part.get(group[0], False) is not False:
                    _add_digest(node, part, group)
        if kind == "array":
            self._add_items(node, parts)
        elif kind == "object":
            self._add_fields(node, parts)
        return node

    def _add_items(self, node: Schema, parts: list[Linked]) -> None:
        length = max(len(part.get("prefixItems", ())) for part in parts)
        if length:
            node["prefixItems"] = [
                self._node(_item(part, index) for part in parts) for index in range(length)
            ]
        rest = [part.get("items", {}) for part in parts]
        if any(map(_is_nothing, rest)):
            _add_rules(node, {"maxItems": length}, ["maxItems"])
        elif any(rest):
            node["items"] = self._node(rest)

    def _add_fields(self, node: Schema, parts: list[Linked]) -> None:
        required = {name for part in parts for name in part.get("required", ())}
        names = required.union(*(part.get("properties", ()) for part in parts))
        if required:
            node["required"] = sorted(required)
        others, keys = _other_keys(node, parts, has_fields=bool(names))
        is_closed = any(map(_is_nothing, others))
        declares_fields = any("properties" in part for part in parts) and not any(others)
        if names or is_closed or declares_fields:
            node["properties"] = {
                name: self._node(_field(part, name) for part in parts) for name in sorted(names)
            }
        node["additionalProperties"] = not is_closed
        if any(others) and not is_closed:
            node["additionalProperties"] = self._node(others)
        if keys:
            node["propertyNames"] = self._node(keys)


def _other_keys(
    node: Schema, parts: list[Linked], *, has_fields: bool
) -> tuple[list[Linked], list[Linked]]:
    """Return the schemas for the values, and for the names, of the keys that are not fields.

    Rules for them that the graph cannot express are added to `node` as digests.
    """
    values, keys = [], []
    for part in parts:
        others, patterns = part.get("additionalProperties", {}), part.get("patternProperties", {})
        if len(patterns) == 1 and _is_nothing(others) and not has_fields:
            [(pattern, others)] = patterns.items()
            keys.append({"type": "string", "pattern": pattern})
        elif patterns:
            _add_digest(node, part, ("patternProperties", "additionalProperties", "properties"))
            others = {}
        values.append(others)
        if _is_nothing(unevaluated := part.get("unevaluatedProperties", {})):
            values.append(unevaluated)
        elif unevaluated:
            _add_digest(node, part, ("unevaluatedProperties", "properties"))
        if part.get("propertyNames", {}) not in ({}, {"type": "string"}):
            if has_fields:
                _add_digest(node, part, ("propertyNames",))
            else:
                keys += [{"type": "string"}, part["propertyNames"]]
    return values, keys


def _split(schema: Linked) -> list[Linked]:
    """Split a schema into its unions, each under `anyOf`, and its other keywords."""
    unions = [
        {"anyOf": schema[key], "is_exclusive": key == "oneOf"}
        for key in ("anyOf", "oneOf")
        if key in schema
    ]
    rest = {key: schema[key] for key in schema.keys() - {"anyOf", "oneOf", "allOf", "$ref"}}
    return [rest, *unions] if rest else unions


def _types(parts: list[Linked]) -> list[str] | None:
    """Return the types that all parts take, or None if no part depends on the type."""
    lists = [part["type"] for part in parts if "type" in part]
    lists = [[each] if isinstance(each, str) else each for each in lists]
    if not lists:
        typed = {key for table in (_RULES, _STRUCTURE) for keys in table.values() for key in keys}
        typed |= {"patternProperties", "unevaluatedProperties"}
        if all(typed.isdisjoint(part) for part in parts):
            return None
        lists = [_ALL_TYPES]
    kinds = [
        kind
        for kind in (*_ALL_TYPES[:4], "integer", *_ALL_TYPES[4:])
        if all(any(schemas.admits({"type": each}, kind) for each in own) for own in lists)
    ]
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def _enum(parts: list[Linked]) -> list[Any] | None:
    """Return the values that all parts list, or None if none lists any."""
    lists = [part["enum"] for part in parts if "enum" in part]
    lists += [[part["const"]] for part in parts if "const" in part]
    if not lists:
        return None
    common = set.intersection(*(set(map(repr, each)) for each in lists))
    return sorted((each for each in lists[0] if repr(each) in common), key=repr)


def _has_type(value: Any, kinds: list[str]) -> bool:
    return any(schemas.admits({"type": kind}, schemas.json_type(type(value))) for kind in kinds)


def _is_nothing(schema: Linked) -> bool:
    """Whether a schema is `false`, which no value satisfies."""
    return schema == _NOTHING


def _item(part: Linked, index: int) -> Linked:
    leading: list[Linked] = part.get("prefixItems", [])
    return leading[index] if index < len(leading) else part.get("items", {})


def _field(part: Linked, name: str) -> Linked:
    """Return what one part requires of a key that some part has as a field."""
    other = {} if "patternProperties" in part else part.get("additionalProperties", {})
    field: Linked = part.get("properties", {}).get(name, other)
    return field


def _add_rules(node: Schema, part: Linked, keywords: Iterable[str]) -> None:
    """Copy these keywords of a part into a node. Of two bounds, the tighter one stays."""
    for key in keywords:
        if key not in part or node.setdefault(key, part[key]) == part[key]:
            continue
        if key in schemas.LOWER_BOUNDS:
            node[key] = max(node[key], part[key])
        elif key in schemas.UPPER_BOUNDS:
            node[key] = min(node[key], part[key])
        else:
            _add_digest(node, part, (key,))


def _add_digest(node: Schema, part: Linked, keywords: tuple[str, ...]) -> None:
    """Record a digest of one rule of a part, under the first of the rule's keywords."""
    digests = node.setdefault(UNCLASSIFIED, {})
    rule = flatten({key: part[key] for key in keywords if key in part})
    text = digests.get(keywords[0], "") + json.dumps(rule, sort_keys=True, default=str)
    digests[keywords[0]] = hashlib.sha256(text.encode()).hexdigest()[:16]
