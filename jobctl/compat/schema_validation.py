"""Validates payloads against a manifest's schema, as the type that it came from would."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

from pydantic_core import SchemaValidator
from pydantic_core import core_schema as core

from jobctl.registry import schemas
from jobctl.registry.payload_validation import Model
from jobctl.registry.schema_documents import from_document
from jobctl.registry.schemas import Schema

_FORMATS = {
    "date-time": "datetime",
    "date": "date",
    "time": "time",
    "duration": "timedelta",
    "uuid": "uuid",
    "decimal": "decimal",
    "binary": "bytes",
}
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "none"}
_RULES = {
    "minimum": "ge",
    "exclusiveMinimum": "gt",
    "maximum": "le",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
    "pattern": "pattern",
    **dict.fromkeys(("minLength", "minItems", "minProperties"), "min_length"),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), "max_length"),
}


class SchemaModel(Model):
    """A Model that is made from a schema document, and has no Python type."""

    def __init__(self, document: Schema, retired: Collection[str] = ()) -> None:
        self.retired = frozenset(retired)
        self._document = document

    @cached_property
    def schema(self) -> Schema:
        return from_document(self._document)

    @cached_property
    def is_exact(self) -> bool:
        """Whether the schema has no rule that only the original type can check."""
        return not any(
            "x-validator" in node
            or "x-limits" in node
            or node.get("format", "date") not in _FORMATS
            or not _has_text_keys(node)
            or _has_optional_tag(node)
            for node in schemas.walk(self.schema)
        )

    @cached_property
    def validator(self) -> Any:
        # pydantic names a validator after those inside it that it has built already. With the
        # outer ones built first, no name doubles in length at each level.
        definitions: list[Any] = [
            {**_core_schema(node), "ref": str(id(node))} for node in _outermost_first(self.schema)
        ]
        return SchemaValidator(core.definitions_schema(_refer(self.schema), definitions))

    def plain(self, decoded: Any) -> dict[str, Any]:
        # A manifest records that a field has a default, but not which.
        return super().plain(None)


def _has_text_keys(node: Schema) -> bool:
    return schemas.admits(schemas.part(node, "propertyNames"), "string")


def _has_optional_tag(node: Schema) -> bool:
    """Whether a tagged union has a member that does not require the tag."""
    members = schemas.branches(node) if "x-tag" in node else ()
    return any(node["x-tag"] not in each.get("required", ()) for each in members)


def _outermost_first(root: Schema) -> list[Schema]:
    """Return the nodes that validation reaches, each before those inside it but for cycles."""
    finished, seen = [], {id(root)}
    stack = [(root, schemas.children(root))]
    while stack:
        node, remaining = stack[-1]
        if not remaining or _is_converted_first(node):
            finished.append(node)
            stack.pop()
            continue
        _, child = remaining.pop()
        if id(child) not in seen:
            seen.add(id(child))
            stack.append((child, schemas.children(child)))
    return finished[::-1]


def _refer(node: Schema) -> Any:
    """Return a pydantic-core reference to the definition of a node."""
    return core.definition_reference_schema(str(id(node))) if node else core.any_schema()


def _core_schema(node: Schema) -> Any:
    """Translate one node into a pydantic-core schema."""
    kind = node.get("type")
    rules = {rule: node[key] for key, rule in _RULES.items() if key in node}
    if _is_converted_first(node):
        return core.any_schema()
    if "anyOf" in node:
        return _union_schema(node)
    if "enum" in node:
        return core.literal_schema(node["enum"])
    if "properties" in node:
        return _object_schema(node)
    if kind == "object":
        keys = schemas.part(node, "propertyNames") if _has_text_keys(node) else {}
        values = schemas.part(node, "additionalProperties")
        return core.dict_schema(_refer(keys), _refer(values), **rules)
    if "prefixItems" in node:
        return _tuple_schema(node)
    if kind == "array":
        return core.list_schema(_refer(schemas.part(node, "items")), **rules)
    if node.get("format") in _FORMATS:
        return {"type": _FORMATS[node["format"]]}
    if "pattern" in rules:
        rules["regex_engine"] = "python-re" if "(?" in rules["pattern"] else "rust-regex"
    return {"type": _TYPES.get(str(kind), "any"), **rules}


def _is_converted_first(node: Schema) -> bool:
    """Whether a custom validator gets the value first, so that any value may be valid."""
    return node.get("x-validator") == "before"


def _union_schema(node: Schema) -> Any:
    members = schemas.branches(node, keep_whole=_is_converted_first)
    not_null = [each for each in members if each.get("type") != "null"]
    union: Any = _any_of(not_null or members)
    if len(not_null) > 1 and (tag := schemas.tag_of(node) or _implied_tag(not_null)):
        union = _choose_by_tag(tag, not_null, union)
    return core.nullable_schema(union) if len(not_null) < len(members) else union


def _implied_tag(members: list[Schema]) -> str | None:
    """Return a field whose listed values differ between the members of a union with no tag."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    for member in members:
        for name, field in member.get("properties", {}).items():
            if "enum" in field:
                values[name].add(repr(field["enum"]))
    return next((name for name, lists in values.items() if len(lists) > 1), None)


def _any_of(members: list[Schema]) -> Any:
    # Only validity matters here, so the first member that fits ends the search.
    return core.union_schema([_refer(each) for each in members], mode="left_to_right")


def _choose_by_tag(tag: str, members: list[Schema], whole_union: Any) -> Any:
    """Return a schema that tries only the members which take the value's tag.

    Trying them all would multiply the work at each level of a payload whose type contains itself.
    A value with no known tag is left to `whole_union`.
    """
    by_tag: defaultdict[str, list[Schema]] = defaultdict(list)
    untagged = []
    for member in members:
        field = member.get("properties", {}).get(tag, {})
        if "enum" not in field or _is_converted_first(member) or _is_converted_first(field):
            untagged.append(member)
        else:
            for value in field["enum"]:
                by_tag[repr(value)].append(member)
    # These labels appear in the location of an error, where they must not look like a field.
    choices = {f"tag[{value}]": _any_of(own + untagged) for value, own in by_tag.items()}

    def choose(value: Any) -> str:
        label = f"tag[{value[tag]!r}]" if isinstance(value, dict) and tag in value else ""
        return label if label in choices else "tag[]"

    return core.tagged_union_schema({**choices, "tag[]": whole_union}, choose)


def _tuple_schema(node: Schema) -> Any:
    items = [_refer(each) for each in node["prefixItems"]]
    least = node.get("minItems", len(items))  # a NamedTuple's last fields may have defaults
    optional = [core.with_default_schema(each, default=None) for each in items[least:]]
    return core.tuple_schema(items[:least] + optional)


def _object_schema(node: Schema) -> Any:
    fields = {
        name: core.typed_dict_field(
            _refer(each),
            required=name in node.get("required", ()),
            validation_alias=[list[str | int]([key]) for key in schemas.spellings(node, name)],
        )
        for name, each in node["properties"].items()
    }
    if extras := schemas.part(node, "additionalProperties"):
        return core.typed_dict_schema(fields, extra_behavior="allow", extras_schema=_refer(extras))
    closed = node.get("additionalProperties") is False
    return core.typed_dict_schema(fields, extra_behavior="forbid" if closed else "ignore")
