"""JSON Schemas: the one description of a payload that verdicts, manifests and fixtures share.

In memory a schema is a graph, with each `$ref` replaced by its target and with nothing that a
renamed class or a new docstring would change. Four keywords are added:

    x-validator   code that a schema cannot express runs "before" or "after" the type's own check
    x-names       other keys that a field is read from
    x-tag         the key that chooses the member of a union
    x-limits      rules with no keyword of their own: bounds on a date, a URL's schemes, key types
"""

import inspect
from collections.abc import Callable, Iterator
from enum import Enum
from functools import reduce
from typing import Any, TypeAlias

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

Schema: TypeAlias = dict[str, Any]

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
EXACT_RULES = ("format", "pattern", "multipleOf", "x-limits")
_PLAIN = {"type", "enum", "required", "x-validator", "x-names", "x-tag"}.union(
    LOWER_BOUNDS, UPPER_BOUNDS, EXACT_RULES
)
_ONE = ("items", "additionalProperties", "propertyNames")
_MANY = ("anyOf", "prefixItems")
_LIMITS = (
    *("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places"),
    *("now_op", "tz_constraint", "allowed_schemes", "host_required"),
)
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
    return resolve(_Generator().generate(adapter.core_schema))


def _rebuilt(node: Schema, convert: Callable[[Schema, str], Schema]) -> Schema:
    made = {key: value for key, value in node.items() if key in _PLAIN}
    for key in _ONE:
        if key in node:
            made[key] = node[key] if isinstance(node[key], bool) else convert(node[key], key)
    for key in _MANY:
        if key in node:
            made[key] = [convert(each, f"{key}/{n}") for n, each in enumerate(node[key])]
    if "properties" in node:
        made["properties"] = {
            name: convert(each, "properties/" + name.replace("~", "~0").replace("/", "~1"))
            for name, each in node["properties"].items()
        }
    return made


def resolve(document: Schema) -> Schema:
    """The graph of a JSON Schema document."""
    made: dict[int, Schema] = {}
    links: dict[int, tuple[Schema, Schema]] = {}

    def step(place: Any, part: str) -> Any:
        key = part.replace("~1", "/").replace("~0", "~")
        return place[int(key) if isinstance(place, list) else key]

    def visit(raw: Schema, _: str = "") -> Schema:
        if id(raw) in made:
            return made[id(raw)]
        target = reduce(step, raw["$ref"].split("/")[1:], document) if "$ref" in raw else None
        if target is not None and _PLAIN.isdisjoint(raw):
            return visit(target)
        node = made[id(raw)] = {}
        node.update(_rebuilt(_one_spelling(raw), visit))
        if target is not None:
            links[id(node)] = (node, visit(target))
        return node

    def link(key: int) -> None:
        if key in links:
            node, target = links.pop(key)
            link(id(target))
            node.update(target | node)

    root = visit(document)
    for key in list(links):
        link(key)
    return root


def _one_spelling(raw: Schema) -> Schema:
    node = dict(raw)
    if "oneOf" in node:
        node["anyOf"] = node["oneOf"]
    if "const" in node:
        node["enum"] = [node["const"]]
    for pattern, values in node.get("patternProperties", {}).items():
        node |= {"additionalProperties": values, "x-limits": {"keys": pattern}}
    return node | {key: sorted(node[key], key=repr) for key in ("enum", "required") if key in node}


def freeze(node: Schema, pointer: str = "#", above: dict[int, str] | None = None) -> Schema:
    """A graph as a document. Only a type that contains itself needs a `$ref`."""
    if above and id(node) in above:
        return {"$ref": above[id(node)]}
    above = {**(above or {}), id(node): pointer}
    return _rebuilt(node, lambda child, step: freeze(child, f"{pointer}/{step}", above))


def walk(root: Schema) -> Iterator[Schema]:
    """Each node once."""
    seen, pending = set(), [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [node.get(key, {}) for key in _ONE if key in node]
            pending += [each for key in _MANY for each in node.get(key, ())]
            pending += node.get("properties", {}).values()


def branches(node: Schema) -> list[Schema]:
    """The members of a union, or the node alone."""
    return (
        [leaf for each in node["anyOf"] for leaf in branches(each)] if "anyOf" in node else [node]
    )


def tag_of(node: Schema) -> str | None:
    """The key that chooses the member of a union, which may be an optional one."""
    return next((each["x-tag"] for each in (node, *node.get("anyOf", ())) if "x-tag" in each), None)


def fields(node: Schema) -> dict[str, Schema]:
    """An object's fields, under every key that they are read from."""
    own = node.get("properties", {})
    others = {key: own[name] for name, keys in node.get("x-names", {}).items() for key in keys}
    return {**others, **own}


def spellings(node: Schema, name: str) -> list[str]:
    return [name, *node.get("x-names", {}).get(name, ())]


def part(node: Schema, key: str) -> Schema:
    """The schema under `items` or the like, where `true` and none mean anything."""
    return child if isinstance(child := node.get(key), dict) else {}


def item(node: Schema, index: int) -> Schema:
    leading: list[Schema] = node.get("prefixItems", [])
    return leading[index] if index < len(leading) else part(node, "items")


def json_type(kind: type) -> str:
    return _JSON_TYPES.get(kind) or kind.__name__


def admits(node: Schema, kind: str) -> bool:
    """Whether a node that is no union takes some values of a JSON type."""
    wanted = node.get("type", kind)
    return bool(wanted == kind or (wanted, kind) == ("number", "integer"))


def fits(node: Schema, value: object) -> bool:
    """Whether `value` is plainly meant for this member of a union."""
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
    names = (each.get("format") or each.get("type", "any") for each in branches(node))
    return " or ".join(dict.fromkeys(map(str, names)))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_retired(retired: frozenset[str], path: str, key: str) -> bool:
    """`retired` holds bare keys, which count at any depth, and dotted paths."""
    return key in retired or join(path.replace("[]", "").replace(".*", ""), key) in retired
