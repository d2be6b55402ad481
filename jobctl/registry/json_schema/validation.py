"""Validates payloads against a JSON Schema, and says what is wrong without quoting a value."""

from collections.abc import Callable, Collection, Iterator
from datetime import date, datetime
from functools import cache, cached_property
from itertools import islice
from typing import Any
from uuid import UUID

import jsonschema_rs

from jobctl.formats.payload import VERSION_KEY
from jobctl.registry import schemas
from jobctl.registry.failures import PayloadError, Undecodable, label, listed
from jobctl.registry.json_schema.graph import integer_range
from jobctl.registry.json_schema.references import map_subschemas
from jobctl.registry.lossy_renames import LossFinder
from jobctl.registry.payload_validation import Model
from jobctl.registry.schema_documents import from_document, to_document
from jobctl.registry.schemas import UNCLASSIFIED, Schema, join

MAX_BACKTRACKS = 100_000
MAX_BACKTRACKING_TEXT = 1024  # characters
_BACKTRACKING_PATTERN = "x-backtracking-pattern"
_MOST_PROBLEMS = 50
_SCALAR_RULES = (*schemas.LOWER_BOUNDS, *schemas.UPPER_BOUNDS, "multipleOf", "pattern", "format")


def _parses(parse: Callable[[str], object]) -> Callable[[str], bool]:
    def check(text: str) -> bool:
        try:
            parse(text)
        except ValueError:
            return False
        return True

    return check


# The formats that workers parse into a type of their own. The checks are as lenient as the most
# lenient worker: .NET, for one, writes a date-time with no offset. Other formats are only labels.
_FORMATS = {
    "date-time": _parses(datetime.fromisoformat),
    "date": _parses(date.fromisoformat),
    "uuid": _parses(UUID),
}


class JsonSchemaModel(Model):
    """A payload type that is given as a JSON Schema."""

    def __init__(
        self, graph: Schema, retired: Collection[str] = (), document: Schema | None = None
    ) -> None:
        """`document` is the whole schema. A manifest has only the graph, which may lack a rule."""
        self.retired = frozenset(retired)
        self.schema = graph
        self._document = document
        self._patterns = _BacktrackingPatterns()
        self._rule_checks: dict[tuple[str, Any], Any] = {}

    @cached_property
    def validator(self) -> Any:
        return self._compile(self._document or to_document(self.schema))

    @cached_property
    def is_exact(self) -> bool:
        nodes = schemas.walk(self.schema)
        return bool(self._document) or not any(UNCLASSIFIED in node for node in nodes)

    @cached_property
    def find_loss(self) -> Callable[[Any, str], str | None] | None:
        return self._loss_finder(ignored=())

    @cached_property
    def find_loss_if_lenient(self) -> Callable[[Any, str], str | None] | None:
        """`find_loss`, for a worker that may run a job although a required field is missing."""
        return self._loss_finder(ignored=("required",))

    def _loss_finder(self, ignored: Collection[str]) -> Callable[[Any, str], str | None] | None:
        graph = from_document(to_document(self.schema))
        for node in list(schemas.walk(graph)):
            for keyword in ignored:
                node.pop(keyword, None)
            # A worker that takes unknown keys does not thereby read them.
            if node.get("additionalProperties") is True:
                del node["additionalProperties"]
        finder = LossFinder(graph, self.retired | {VERSION_KEY}, lambda *_: False)
        return finder.find if finder.can_lose else None

    @cached_property
    def declares_version(self) -> bool:
        """Whether `_v` is a field of the payload, and not only jobctl's stamp."""
        return any(VERSION_KEY in schemas.fields(each) for each in schemas.branches(self.schema))

    def validate(self, payload: Any, *, awaited: Collection[str] = ()) -> Any:
        """Return a valid payload. Raise Undecodable, or PayloadError if that cannot be told."""
        self._patterns.gave_up = False
        try:
            is_valid = self.validator.is_valid(payload)
        except ValueError:
            raise PayloadError("payload holds a value that has no JSON form") from None
        if self._patterns.gave_up:
            raise PayloadError("a pattern in the schema takes too long to match this payload")
        if is_valid:
            return payload
        # The library's own list of errors takes exponential time on a union that contains itself.
        problems = islice(self._problems(self.schema, payload, ""), _MOST_PROBLEMS)
        raise Undecodable(listed(problems, "; ") or self._unexplained)

    @cached_property
    def _unexplained(self) -> str:
        """What to say of a payload that fails a rule which the graph does not have."""
        rules = {key for node in schemas.walk(self.schema) for key in node.get(UNCLASSIFIED, ())}
        return f"payload fails the schema's rule {listed(sorted(rules), ' or ')}".rstrip()

    def _compile(self, document: Schema) -> Any:
        """Return a validator that fetches nothing, and whose patterns cannot hang."""

        def prepare(node: Any) -> Any:
            if isinstance(node, bool):
                return node
            copy = map_subschemas({key: node[key] for key in node.keys() - {"$ref"}}, prepare)
            if "$ref" in node:
                copy["$ref"] = node["$ref"]
            if bounds := integer_range(copy):
                copy["allOf"] = [*copy.get("allOf", ()), bounds]
            if copy.get("format") not in _FORMATS:
                copy.pop("format", None)
            if "pattern" in copy and _needs_backtracking(copy["pattern"]):
                copy[_BACKTRACKING_PATTERN] = copy.pop("pattern")
            return copy

        definitions = {name: prepare(each) for name, each in document.get("$defs", {}).items()}
        return jsonschema_rs.Draft202012Validator(
            prepare(document) | {"$defs": definitions},
            formats=dict(_FORMATS),
            validate_formats=True,
            pattern_options=jsonschema_rs.RegexOptions(),
            keywords={_BACKTRACKING_PATTERN: self._patterns.keyword_class()},
            offline=True,
        )

    def _problems(self, node: Schema, value: Any, path: str) -> Iterator[str]:
        """Describe what is wrong with a value, following one member of each union."""
        subject = f"field '{path}'" if path else "payload"
        kind = schemas.json_type(type(value))
        if isinstance(value, float) and value.is_integer():
            kind = "integer"
        members = [each for each in schemas.branches(node) if schemas.admits(each, kind)]
        if not members:
            yield f"{subject} should be {schemas.type_name(node)}, found {kind}"
            return
        members = [each for each in members if value in each.get("enum", [value])]
        if not members:
            yield f"{subject} is not one of the allowed values"
            return
        member = min(members, key=lambda each: self._distance(each, value))
        for keyword in self._failed_rules(member, value):
            yield f"{subject} fails the check {keyword} {member[keyword]}"
        if isinstance(value, dict):
            yield from self._field_problems(member, value, path)
        elif isinstance(value, list) and member:
            for index, each in enumerate(value):
                yield from self._problems(schemas.item(member, index), each, path + "[]")

    def _field_problems(self, node: Schema, value: dict[str, Any], path: str) -> Iterator[str]:
        fields = schemas.fields(node)
        for name in node.get("required", ()):
            if name not in value:
                yield f"field '{join(path, name)}' is missing ({schemas.type_name(fields[name])})"
        for key, each in value.items():
            if key in fields:
                yield from self._problems(fields[key], each, join(path, key))
            elif node.get("additionalProperties") is False:
                yield f"field '{join(path, label(key))}' is not allowed"
            else:
                keys = schemas.part(node, "propertyNames")
                yield from self._problems(keys, key, f"{path} (keys)".lstrip())
                if values := schemas.part(node, "additionalProperties"):
                    yield from self._problems(values, each, join(path, "*"))

    def _distance(self, member: Schema, value: Any) -> tuple[int, int]:
        """Rank a member of a union for a value: by its wrong tags, then by its other faults."""
        if not isinstance(value, dict):
            return 0, len(self._failed_rules(member, value))
        fields = schemas.fields(member)
        wrong_tags = [
            key
            for key in fields.keys() & value.keys()
            if value[key] not in fields[key].get("enum", [value[key]])
        ]
        return len(wrong_tags), len(set(member.get("required", ())) - value.keys())

    def _failed_rules(self, node: Schema, value: Any) -> list[str]:
        """Return the bounds, patterns and formats of a node that a value fails."""
        failed = []
        for keyword in filter(node.__contains__, _SCALAR_RULES):
            rule = keyword, node[keyword]
            if rule not in self._rule_checks:
                self._rule_checks[rule] = self._compile({keyword: node[keyword]})
            if not self._rule_checks[rule].is_valid(value):
                failed.append(keyword)
        return failed


class _BacktrackingPatterns:
    """Matches patterns with look-around or back-references, and notes when it has to give up.

    All other patterns are matched in linear time.
    """

    def __init__(self) -> None:
        self.gave_up = False

    def keyword_class(self) -> Any:
        """Return the class through which the library calls `matches`."""
        matches = self.matches

        class Keyword:
            def __init__(self, _schema: Any, pattern: str, _path: Any) -> None:
                self._pattern = pattern
                _backtracking_validator(pattern)  # a bad pattern is refused at once

            def validate(self, instance: Any) -> None:
                if isinstance(instance, str) and not matches(self._pattern, instance):
                    raise ValueError("no match")

        return Keyword

    def matches(self, pattern: str, text: str) -> bool:
        # One such payload is enough: more of its strings would only add to the wait.
        if self.gave_up or len(text) > MAX_BACKTRACKING_TEXT:
            self.gave_up = True
            return False
        # The library does not say when it reaches its limit. Then both answers are the same.
        is_match = bool(_backtracking_validator(pattern).is_valid(text))
        opposite = rf"^(?![\s\S]*?(?:{pattern}))"
        self.gave_up = is_match == _backtracking_validator(opposite).is_valid(text)
        return is_match


@cache
def _backtracking_validator(pattern: str) -> Any:
    options = jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKS)
    return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=options)


@cache
def _needs_backtracking(pattern: str) -> bool:
    try:
        options = jsonschema_rs.RegexOptions()
        jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=options)
    except ValueError:
        return True
    return False
