"""Validates payloads against a recorded schema, as the type that it came from would."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from pydantic_core import SchemaValidator
from pydantic_core import core_schema as core

from jobctl.registry import schemas
from jobctl.registry.models import Model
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


class RecordedModel(Model):
    def __init__(self, document: Schema, retired: Collection[str] = ()) -> None:
        self.retired = frozenset(retired)
        self._document = document

    @cached_property
    def schema(self) -> Schema:
        return schemas.resolve(self._document)

    @cached_property
    def is_exact(self) -> bool:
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
        definitions: dict[str, Any] = {}

        def refer(node: Schema) -> Any:
            if not node:
                return core.any_schema()
            if (name := str(id(node))) not in definitions:
                definitions[name] = None
                definitions[name] = {**_core_schema(node, refer), "ref": name}
            return core.definition_reference_schema(name)

        root = refer(self.schema)
        return SchemaValidator(core.definitions_schema(root, list(definitions.values())))

    def plain(self, decoded: Any) -> dict[str, Any]:
        # A manifest records that a field has a default, but not which.
        return super().plain(None)


def _has_text_keys(node: Schema) -> bool:
    return schemas.admits(schemas.part(node, "propertyNames"), "string")


def _has_optional_tag(node: Schema) -> bool:
    members = schemas.branches(node) if "x-tag" in node else ()
    return any(node["x-tag"] not in each.get("required", ()) for each in members)


def _core_schema(node: Schema, refer: Any) -> Any:
    kind = node.get("type")
    rules = {rule: node[key] for key, rule in _RULES.items() if key in node}
    if node.get("x-validator") == "before":
        return core.any_schema()
    if "anyOf" in node:
        members = [each for each in node["anyOf"] if each.get("type") != "null"]
        union = core.union_schema([refer(each) for each in members or node["anyOf"]])
        return core.nullable_schema(union) if len(members) < len(node["anyOf"]) else union
    if "enum" in node:
        return core.literal_schema(node["enum"])
    if "properties" in node:
        return _object(node, refer)
    if kind == "object":
        keys, values = (
            schemas.part(node, key) for key in ("propertyNames", "additionalProperties")
        )
        return core.dict_schema(refer(keys if _has_text_keys(node) else {}), refer(values), **rules)
    if "prefixItems" in node:
        items = [refer(each) for each in node["prefixItems"]]
        least = node.get("minItems", len(items))  # a NamedTuple's last fields may have defaults
        optional = [core.with_default_schema(each, default=None) for each in items[least:]]
        return core.tuple_schema(items[:least] + optional)
    if kind == "array":
        return core.list_schema(refer(schemas.part(node, "items")), **rules)
    if node.get("format") in _FORMATS:
        return {"type": _FORMATS[node["format"]]}
    if "pattern" in rules:
        rules["regex_engine"] = "python-re" if "(?" in rules["pattern"] else "rust-regex"
    return {"type": _TYPES.get(str(kind), "any"), **rules}


def _object(node: Schema, refer: Any) -> Any:
    fields = {
        name: core.typed_dict_field(
            refer(each),
            required=name in node.get("required", ()),
            validation_alias=[list[str | int]([key]) for key in schemas.spellings(node, name)],
        )
        for name, each in node["properties"].items()
    }
    if extras := schemas.part(node, "additionalProperties"):
        return core.typed_dict_schema(fields, extra_behavior="allow", extras_schema=refer(extras))
    closed = node.get("additionalProperties") is False
    return core.typed_dict_schema(fields, extra_behavior="forbid" if closed else "ignore")
