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


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "skipped-discriminator", "non-serializable-default"}  # noqa: RUF012

    _strips = False  # the model in hand sets str_strip_whitespace

    def generate_inner(self, schema: Any) -> Schema:
        outer = self._strips
        if "config" in schema:
            self._strips = schema["config"].get("str_strip_whitespace", False)
        try:
            return super().generate_inner(schema)
        finally:
            self._strips = outer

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
        is_pydantic_s_own = schema["schema"]["type"] in ("url", "multi-host-url")
        made = self.generate_inner(schema["schema"])
        return made if is_pydantic_s_own else {**made, "x-validator": "before"}

    def function_after_schema(self, schema: Any) -> Schema:
        return {"x-validator": "after", **self.generate_inner(schema["schema"])}

    def function_plain_schema(self, schema: Any) -> Schema:
        return {"x-validator": "before"}

    def enum_schema(self, schema: Any) -> Schema:
        converts = schema["cls"]._missing_.__func__ is not vars(Enum)["_missing_"].__func__
        return super().enum_schema(schema) | ({"x-validator": "before"} if converts else {})

    def tagged_union_schema(self, schema: Any) -> Schema:
        made, tag = super().tagged_union_schema(schema), schema["discriminator"]
        if callable(tag):
            return made | {"x-validator": "after"}
        # The tag has to be stored, even where each member has a default for it.
        return made | {"x-tag": tag if isinstance(tag, str) else tag[-1][0]}

    def dataclass_schema(self, schema: Any) -> Schema:
        made = _after(schema.get("post_init")) | super().dataclass_schema(schema)
        return _with_names(made, schema["schema"], schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _with_names(super().typed_dict_schema(schema), schema, schema)

    def model_schema(self, schema: Any) -> Schema:
        # pydantic sets up private attributes through the same hook.
        hook = schema.get("post_init") and getattr(schema["cls"], schema["post_init"])
        is_own = hook and not inspect.unwrap(hook).__module__.startswith("pydantic.")
        made = _after(is_own or schema.get("custom_init")) | super().model_schema(schema)
        return made if schema.get("root_model") else _with_names(made, schema["schema"], schema)

    def dict_schema(self, schema: Any) -> Schema:
        made, keys = super().dict_schema(schema), schema.get("keys_schema", {}).get("type", "any")
        if "patternProperties" not in made:
            made.setdefault("additionalProperties", True)  # which pydantic 2.10 leaves unsaid
        # JSON's keys are all strings, so pydantic says nothing of those that it reads as numbers.
        is_described = keys in ("any", "str") or "propertyNames" in made
        return made if is_described else made | {"x-limits": {"keys": keys}}

    def str_schema(self, schema: Any) -> Schema:
        made = super().str_schema(schema)
        strips = schema.get("strip_whitespace", self._strips)
        measured = {"min_length", "max_length", "pattern"} & schema.keys()
        return made | {"x-validator": "before"} if strips and measured else made

    def json_schema(self, schema: Any) -> Schema:
        return _after(True) | super().json_schema(schema)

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


def _with_names(made: Schema, inner: Any, owner: Any) -> Schema:
    """Adds the keys that pydantic reads an object's fields from, but leaves out of its schema."""
    while "fields" not in inner:
        inner = inner["schema"]
    declared = inner["fields"]
    if isinstance(declared, list):
        declared = {each["name"]: each for each in declared if each.get("init", True)}
    for name, field in declared.items():
        alias = field.get("validation_alias") or name
        paths = [[alias]] if isinstance(alias, str) else alias
        paths = paths if isinstance(paths[0], list) else [paths]
        keys = [path[0] for path in paths]
        if any(map(owner.get("config", {}).get, ("validate_by_name", "populate_by_name"))):
            keys.append(name)
        main = next((key for key in [*keys, name] if key in made.get("properties", ())), None)
        if main is None:
            # A field that is hidden from schemas is still a field.
            made.setdefault("properties", {})[main := keys[0]] = {"x-validator": "before"}
            if field.get("required", field["schema"]["type"] != "default"):
                made.setdefault("required", []).append(main)
        if others := sorted(set(keys) - {main}):
            made.setdefault("x-names", {})[main] = others
        if any(len(path) > 1 for path in paths):
            made["x-validator"] = "before"
    return made


def _after(runs: object) -> Schema:
    return {"x-validator": "after"} if runs else {}


def _limits(schema: Any) -> Schema:
    limits = {key: str(schema[key]) for key in _LIMITS if schema.get(key) is not None}
    return {"x-limits": limits} if limits else {}


def schema_of(adapter: TypeAdapter[Any]) -> Schema:
    return from_document(_Generator().generate(adapter.core_schema))
