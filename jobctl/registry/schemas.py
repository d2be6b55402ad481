"""Queries on a payload's JSON Schema, which verdicts, manifests and fixtures all use.

In memory a schema is a graph, with each `$ref` replaced by its target and with nothing that a
renamed class or a new docstring would change. The graph has cycles and shared nodes, so code that
follows it must visit each node once, and never each path. Five keywords are added:

    x-validator   code that a schema cannot express runs "before" or "after" the type's own check
    x-names       other keys that a field is read from
    x-tag         the key that chooses the member of a union
    x-limits      rules with no keyword of their own: bounds on a date, a URL's schemes, key types
    x-unclassified   digests of the rules of a JSON Schema file that cannot be compared
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

UNCLASSIFIED = "x-unclassified"
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
EXACT_RULES = ("format", "pattern", "multipleOf", "x-limits")
# The keywords whose value is one schema, and those whose value is a list of schemas.
SCHEMA_KEYWORDS = ("items", "additionalProperties", "propertyNames")
SCHEMA_LIST_KEYWORDS = ("anyOf", "prefixItems")
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
}


def children(node: Schema) -> list[tuple[str, Schema]]:
    """Return the schemas directly inside `node`, each with its keyword or field name.

    The order does not depend on the order in which fields were declared.
    """
    found = [(key, node[key]) for key in SCHEMA_KEYWORDS if isinstance(node.get(key), dict)]
    found += [(key, each) for key in SCHEMA_LIST_KEYWORDS for each in node.get(key, ())]
    properties = node.get("properties", {})
    return found + [(name, properties[name]) for name in sorted(properties)]


def walk(root: Schema) -> Iterator[Schema]:
    """Yield each node of the graph once, those nearest to the root first."""
    seen, nodes = {id(root)}, [root]
    for node in nodes:
        yield node
        for _, child in children(node):
            if id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)


def branches(node: Schema, keep_whole: Callable[[Schema], bool] | None = None) -> list[Schema]:
    """Return the members of a union, each once, or the node alone if it is no union.

    A union within the union is replaced by its own members, unless `keep_whole` is true of it.
    """
    if "anyOf" not in node:
        return [node]
    members, seen, pending = [], {id(node)}, node["anyOf"][::-1]
    while pending:
        member = pending.pop()
        if id(member) in seen:
            continue
        seen.add(id(member))
        if "anyOf" in member and not (keep_whole and keep_whole(member)):
            pending += member["anyOf"][::-1]
        else:
            members.append(member)
    return members


def tag_of(node: Schema) -> str | None:
    """Return the key that chooses the member of a union, also where the union is optional."""
    return next((each["x-tag"] for each in (node, *node.get("anyOf", ())) if "x-tag" in each), None)


def fields(node: Schema) -> dict[str, Schema]:
    """Return an object's fields, under every key that they are read from."""
    own = node.get("properties", {})
    others = {key: own[name] for name, keys in node.get("x-names", {}).items() for key in keys}
    return {**others, **own}


def spellings(node: Schema, name: str) -> list[str]:
    """Return every key that a field is read from, its own name first."""
    return [name, *node.get("x-names", {}).get(name, ())]


def part(node: Schema, key: str) -> Schema:
    """Return the schema under `items` or the like. If none is there, it is the one for anything."""
    return child if isinstance(child := node.get(key), dict) else {}


def item(node: Schema, index: int) -> Schema:
    """Return the schema of the item at an index of a list or tuple."""
    leading: list[Schema] = node.get("prefixItems", [])
    return leading[index] if index < len(leading) else part(node, "items")


def json_type(kind: type) -> str:
    """Return JSON's name for a Python type, or else the type's own name."""
    return _JSON_TYPES.get(kind) or kind.__name__


def admits(node: Schema, kind: str) -> bool:
    """Whether a node that is no union takes some values of a JSON type."""
    wanted = node.get("type", kind)
    return bool(wanted == kind or (wanted, kind) == ("number", "integer"))


def fits(node: Schema, value: object) -> bool:
    """Whether `value` has the type, the required keys and the tags of this member of a union."""
    if not admits(node, json_type(type(value))) or value not in node.get("enum", [value]):
        return False
    if not isinstance(value, dict):
        return True
    return all(
        any(key in value for key in spellings(node, name)) for name in node.get("required", ())
    ) and all(
        value[name] in field["enum"]
        for name, field in node.get("properties", {}).items()
        if name in value and "enum" in field
    )


def type_name(node: Schema) -> str:
    """Return a node's type for a message, such as `string or null`."""
    names = (each.get("format") or each.get("type", "any") for each in branches(node))
    return " or ".join(dict.fromkeys(map(str, names)))


def join(path: str, name: str) -> str:
    """Return the dotted path of a field within `path`."""
    return f"{path}.{name}" if path else name


def fields_only(path: str) -> str:
    """Return a path without its steps into lists and mappings: `a[].b` becomes `a.b`."""
    return path.replace("[]", "").replace(".*", "")


def is_retired(retired: frozenset[str], path: str, key: str) -> bool:
    """Whether `retired` names the key of the object at `path`, alone or by its dotted path."""
    return key in retired or join(fields_only(path), key) in retired
