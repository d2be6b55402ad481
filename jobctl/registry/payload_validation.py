"""Validates a payload against a type, and says what is wrong without quoting it."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import ErrorDetails, PydanticSerializationError, ValidationError, to_json

from jobctl.formats.payload import VERSION_KEY
from jobctl.registry import schemas
from jobctl.registry.failures import Undecodable, label, listed
from jobctl.registry.lossy_renames import LossFinder
from jobctl.registry.pydantic_schemas import schema_of
from jobctl.registry.schemas import Schema
from jobctl.registry.typeddicts import allow_typeddicts

# Behind a "before" validator, strict pydantic no longer knows that its input was JSON, and asks
# for instances of these types.
_JSON_FORMS = re.compile(
    r"(date|datetime|time|time_delta|uuid|decimal|bytes|tuple|set|frozen_set|dataclass_exact)_type"
    r"|is_instance_of"
)
_UNION_MEMBER = re.compile(r"str|int|float|bool|none|date|datetime|uuid|decimal|[\w-]+\[.*\]")
_BOUNDS = ("gt", "ge", "lt", "le", "min_length", "max_length", "multiple_of")
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_WORDING = {
    **dict.fromkeys(
        ("enum", "literal_error", "union_tag_invalid"), "is not one of the allowed values"
    ),
    **dict.fromkeys(_UNKNOWN_KEY, "is not allowed"),
    **dict.fromkeys(("value_error", "assertion_error"), "is refused by a validator"),
}


class Model:
    """A payload type, with its validator and its schema."""

    def __init__(self, annotation: Any, retired: Collection[str] = ()) -> None:
        self.annotation = annotation
        self.retired = frozenset(retired)

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """The type's pydantic adapter. Raises NameError while it names an undefined type."""
        allow_typeddicts(self.annotation)
        adapter: TypeAdapter[Any] = TypeAdapter(self.annotation)
        adapter.rebuild()
        return adapter

    @cached_property
    def schema(self) -> Schema:
        return schema_of(self.adapter)

    @cached_property
    def validator(self) -> Any:
        return self.adapter.validator

    @cached_property
    def fields(self) -> dict[str, Schema]:
        """The schema of each top-level field, under every key that it is read from."""
        return schemas.fields(self.schema)

    @cached_property
    def find_loss(self) -> Callable[[Any, str], str | None] | None:
        """A function that says what a valid payload at a path loses, or None if none can lose."""
        finder = LossFinder(self.schema, self.retired | {VERSION_KEY}, self._validator_reads)
        return finder.find if finder.can_lose else None

    def _validator_reads(self, payload: Any, holder: object, key: object) -> bool:
        """Whether a validator reads a key that is no field, judged by decoding without it."""
        if not self._has_before_validator:
            return False
        # A result that differs from one run to the next shows nothing.
        decoded, again = self._decode_or_none(payload), self._decode_or_none(payload)
        lacking = self._decode_or_none(_copy_without(payload, holder, key))
        return bool(decoded == again and decoded != lacking)

    def _decode_or_none(self, payload: Any) -> Any:
        with suppress(Undecodable):
            return self.validate(payload)
        return None

    @cached_property
    def _has_before_validator(self) -> bool:
        return any(node.get("x-validator") == "before" for node in schemas.walk(self.schema))

    @cached_property
    def field_names(self) -> set[str]:
        """The names of all fields, at any depth."""
        return {key for node in schemas.walk(self.schema) for key in schemas.fields(node)}

    @cached_property
    def has_secrets(self) -> bool:
        return any(node.get("format") == "password" for node in schemas.walk(self.schema))

    @property
    def is_exact(self) -> bool:
        """Whether what passes here also passes in the worker."""
        return True

    def validate(self, payload: Any, *, awaited: Collection[str] = ()) -> Any:
        """Return the decoded payload, or raise Undecodable.

        Fields in `awaited` may be missing, and the result is then None.
        """
        if self.retired and isinstance(payload, dict):
            kept = self.fields.keys() | (payload.keys() - self.retired)
            payload = {key: value for key, value in payload.items() if key in kept}
        try:
            return self._validate_as_json(payload)
        except ValidationError as error:
            problems = [
                each
                for each in error.errors(include_url=False)
                if each["type"] != "missing"
                or len(each["loc"]) > 1
                or each["loc"][0] not in awaited
            ]
            if problems:
                raise Undecodable(self.explain(problems)) from error
            return None
        except (KeyError, TypeError) as error:
            raise Undecodable(f"a validator raised {type(error).__name__}") from error

    def plain(self, decoded: Any) -> dict[str, Any]:
        """Return a decoded payload as JSON values."""
        options: Any = {"mode": "json", "by_alias": True, "round_trip": True, "warnings": False}
        if decoded is None:
            return dict.fromkeys(self.schema.get("properties", ()))
        return dict(self.adapter.dump_python(decoded, **options))

    def _validate_as_json(self, payload: Any) -> Any:
        """Validate strictly, as JSON where the payload allows.

        Try again laxly if the only errors are the JSON forms of dates, enums and the like.
        """
        try:
            text = to_json(payload)
        except PydanticSerializationError:
            # Binary data, or one of the application's own objects.
            validate, given = self.validator.validate_python, payload
        else:
            validate, given = self.validator.validate_json, text
        try:
            return validate(given, strict=True)
        except ValidationError as error:
            if self._only_json_forms(error.errors(include_url=False), payload):
                return validate(given, strict=False)
            raise

    def _only_json_forms(self, problems: list[ErrorDetails], value: Any, depth: int = 0) -> bool:
        """Whether every problem is only a value in its JSON form, such as a date as text.

        Of a union, one member with no other problem is enough.
        """
        if not any(map(_is_json_form, problems)):
            return False
        below: dict[str | int, list[ErrorDetails]] = {}
        for each in problems:
            if len(each["loc"]) > depth:
                below.setdefault(each["loc"][depth], []).append(each)
            elif not _is_json_form(each):
                return False
        parts = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        parts = parts if isinstance(parts, dict) else {}
        if len(below) > 1 and all(
            isinstance(step, str) and step not in parts and step not in self.field_names
            for step in below
        ):
            return any(self._only_json_forms(each, value, depth + 1) for each in below.values())
        return all(
            self._only_json_forms(each, parts.get(step, value), depth + 1)
            for step, each in below.items()
        )

    def explain(self, problems: list[ErrorDetails], path: str = "") -> str:
        """Put pydantic's errors for the value at `path` into one line, with no payload value."""
        return listed((self._describe_problem(each, path) for each in problems), "; ")

    def _describe_problem(self, problem: ErrorDetails, path: str) -> str:
        """Put one of pydantic's errors into words that quote no payload value."""
        kind, node = problem["type"], self.schema
        for step in problem["loc"]:
            path, node = self._follow_step(step, path, node, kind)
        subject = f"field '{path}'" if path else "payload"
        wanted = schemas.type_name(node) if node else None
        if kind in ("missing", "missing_argument"):
            return f"{subject} is missing" + (f" ({wanted})" if wanted else "")
        if kind in _WORDING:
            return f"{subject} {_WORDING[kind]}"
        if kind.endswith("_type"):
            found = schemas.json_type(type(problem["input"]))
            return f"{subject} should be {wanted or kind.removesuffix('_type')}, found {found}"
        context = problem.get("ctx", {})
        bound = "".join(f" {context[key]}" for key in _BOUNDS if key in context)
        return f"{subject} fails the check {label(kind)}{bound}"

    def _follow_step(
        self, step: str | int, path: str, node: Schema, error_kind: str
    ) -> tuple[str, Schema]:
        """Return the path and the schema after one step of an error's location.

        A step is a field, an index, a mapping's key or pydantic's label for a union's member.
        """
        members = [each for each in schemas.branches(node) if each.get("type") != "null"]
        known = {key: field for each in members for key, field in schemas.fields(each).items()}
        mapping = next((each for each in members if each.get("additionalProperties")), None)
        if isinstance(step, str) and step in known:
            return schemas.join(path, step), known[step]
        if mapping is not None:
            if len(members) > 1 and _UNION_MEMBER.fullmatch(str(step)):
                return path, node
            return schemas.join(path, "*"), schemas.part(mapping, "additionalProperties")
        if isinstance(step, int):
            return path + "[]", schemas.item(members[0], step) if len(members) == 1 else {}
        if len(members) > 1 or step == "[key]":
            return path, node
        is_shown = error_kind in _UNKNOWN_KEY or step in self.field_names
        return schemas.join(path, label(step) if is_shown else "*"), {}


def _copy_without(value: Any, holder: object, key: object) -> Any:
    """Return a copy of `value` in which the mapping `holder` lacks `key`."""
    if isinstance(value, dict):
        kept = [each for each in value if value is not holder or each != key]
        return {each: _copy_without(value[each], holder, key) for each in kept}
    is_sequence = isinstance(value, list | tuple)
    return [_copy_without(each, holder, key) for each in value] if is_sequence else value


def _is_json_form(problem: ErrorDetails) -> bool:
    """Whether strict mode refused a value only because it is in its JSON form."""
    is_form = _JSON_FORMS.fullmatch(problem["type"])
    takes_number = problem["type"] == "is_instance_of"  # an enum or a decimal
    return bool(is_form) and (takes_number or isinstance(problem["input"], str | list | dict))
