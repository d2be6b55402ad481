"""Generates the schema of a Python type, with the rules that pydantic's own schema leaves out."""

import inspect
from enum import Enum
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from jobctl.registry.schema_documents import from_document
from jobctl.registry.schemas import Schema

_LIMITS = (
    *("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places"),
    *("now_op", "tz_constraint", "allowed_schemes", "host_required"),
)


class _SchemaGenerator(GenerateJsonSchema):
    """pydantic's generator, with jobctl's `x-` keywords added and default values left out."""

    ignored_warning_kinds = {"skipped-choice", "skipped-discriminator", "non-serializable-default"}  # noqa: RUF012

    _strips_whitespace = False  # the model in hand sets str_strip_whitespace

    def generate_inner(self, schema: Any) -> Schema:
        outer = self._strips_whitespace
        if "config" in schema:
            self._strips_whitespace = schema["config"].get("str_strip_whitespace", False)
        try:
            return super().generate_inner(schema)
        finally:
            self._strips_whitespace = outer

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        # A default can be a secret, or differ from run to run.
        return self.generate_inner(schema["schema"])

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {"x-validator": "before"}

    def function_before_schema(self, schema: Any) -> Schema:
        return {**self.generate_inner(schema["schema"]), "x-validator": "before"}

    def function_wrap_schema(self, schema: Any) -> Schema:
        is_built_in = schema["schema"]["type"] in ("url", "multi-host-url")
        result = self.generate_inner(schema["schema"])
        return result if is_built_in else {**result, "x-validator": "before"}

    def function_after_schema(self, schema: Any) -> Schema:
        return {"x-validator": "after", **self.generate_inner(schema["schema"])}

    def function_plain_schema(self, schema: Any) -> Schema:
        return {"x-validator": "before"}

    def enum_schema(self, schema: Any) -> Schema:
        converts = schema["cls"]._missing_.__func__ is not vars(Enum)["_missing_"].__func__
        return super().enum_schema(schema) | ({"x-validator": "before"} if converts else {})

    def tagged_union_schema(self, schema: Any) -> Schema:
        result, tag = super().tagged_union_schema(schema), schema["discriminator"]
        if callable(tag):
            return result | {"x-validator": "after"}
        # The tag has to be stored, even where each member has a default for it.
        return result | {"x-tag": tag if isinstance(tag, str) else tag[-1][0]}

    def dataclass_schema(self, schema: Any) -> Schema:
        result = _after_validator_if(schema.get("post_init")) | super().dataclass_schema(schema)
        return _add_field_keys(result, schema["schema"], schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _add_field_keys(super().typed_dict_schema(schema), schema, schema)

    def model_schema(self, schema: Any) -> Schema:
        # pydantic sets up private attributes through the same hook.
        hook = schema.get("post_init") and getattr(schema["cls"], schema["post_init"])
        is_own = hook and not inspect.unwrap(hook).__module__.startswith("pydantic.")
        result = _after_validator_if(is_own or schema.get("custom_init")) | super().model_schema(
            schema
        )
        return (
            result
            if schema.get("root_model")
            else _add_field_keys(result, schema["schema"], schema)
        )

    def dict_schema(self, schema: Any) -> Schema:
        result, keys = super().dict_schema(schema), schema.get("keys_schema", {}).get("type", "any")
        if "patternProperties" not in result:
            result.setdefault("additionalProperties", True)  # which pydantic 2.10 leaves unsaid
        # JSON's keys are all strings, so pydantic says nothing of those that it reads as numbers.
        is_described = keys in ("any", "str") or "propertyNames" in result
        return result if is_described else result | {"x-limits": {"keys": keys}}

    def str_schema(self, schema: Any) -> Schema:
        result = super().str_schema(schema)
        strips = schema.get("strip_whitespace", self._strips_whitespace)
        measured = {"min_length", "max_length", "pattern"} & schema.keys()
        return result | {"x-validator": "before"} if strips and measured else result

    def json_schema(self, schema: Any) -> Schema:
        return _after_validator_if(True) | super().json_schema(schema)

    def date_schema(self, schema: Any) -> Schema:
        return super().date_schema(schema) | _limits(schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return super().datetime_schema(schema) | _limits(schema)

    def time_schema(self, schema: Any) -> Schema:
        return super().time_schema(schema) | _limits(schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        return super().timedelta_schema(schema) | _limits(schema)

    def url_schema(self, schema: Any) -> Schema:
        return super().url_schema(schema) | _limits(schema)

    def decimal_schema(self, schema: Any) -> Schema:
        forms = [{"type": "number"}, {"type": "string", "format": "decimal"}]
        return {"anyOf": [form | _limits(schema) for form in forms]}


def _add_field_keys(result: Schema, inner: Any, owner: Any) -> Schema:
    """Add the keys that pydantic reads an object's fields from, but leaves out of its schema."""
    config = owner.get("config", {})
    reads_names = config.get("validate_by_name") or config.get("populate_by_name")
    for name, field in _declared_fields(inner).items():
        paths = _alias_paths(field.get("validation_alias") or name)
        keys = [path[0] for path in paths]
        if reads_names:
            keys.append(name)
        main = next((key for key in [*keys, name] if key in result.get("properties", ())), None)
        if main is None:
            # A field that is hidden from schemas is still a field.
            main = keys[0]
            result.setdefault("properties", {})[main] = {"x-validator": "before"}
            if field.get("required", field["schema"]["type"] != "default"):
                result.setdefault("required", []).append(main)
        if others := sorted(set(keys) - {main}):
            result.setdefault("x-names", {})[main] = others
        if any(len(path) > 1 for path in paths):
            result["x-validator"] = "before"
    return result


def _declared_fields(schema: Any) -> dict[str, Any]:
    """Return the fields in the core schema of a model, dataclass or TypedDict, by name."""
    while "fields" not in schema:
        schema = schema["schema"]
    if isinstance(schema["fields"], list):
        return {each["name"]: each for each in schema["fields"] if each.get("init", True)}
    return dict(schema["fields"])


def _alias_paths(alias: Any) -> list[list[Any]]:
    """Return an alias, which is a key, a path or a list of paths, as a list of paths."""
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _after_validator_if(runs: object) -> Schema:
    return {"x-validator": "after"} if runs else {}


def _limits(schema: Any) -> Schema:
    """Return the `x-limits` keyword for the rules that JSON Schema has no keyword for."""
    limits = {key: str(schema[key]) for key in _LIMITS if schema.get(key) is not None}
    return {"x-limits": limits} if limits else {}


def schema_of(adapter: TypeAdapter[Any]) -> Schema:
    """Return the schema graph of an adapter's type."""
    return from_document(_SchemaGenerator().generate(adapter.core_schema))
