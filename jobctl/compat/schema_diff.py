"""Compares two schemas: is every payload that the old one took still taken, with its meaning?"""

import re
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from enum import IntEnum
from operator import gt, lt
from typing import NamedTuple, TypeAlias

from jobctl.common.program import program
from jobctl.registry import schemas
from jobctl.registry.failures import listed, quoted
from jobctl.registry.schemas import Schema, join

NEW_VERSION = "raise the version and add an upcaster, or use a new wire name and drain the old one"
_KEEP_TAKING = f"Keep taking the old values, or {NEW_VERSION}."
_MOST_USES = 25  # of one shared type, at which a change to it is reported


class Difference(NamedTuple):
    """One difference between two schemas: where it is, what it is, and how to make it safe."""

    breaking: bool
    path: str
    what: str
    fix: str = ""
    gone: Schema | None = None  # the schema of a field that was removed
    came: Schema | None = None  # or of an optional one that was added


def renamed(old: str, new: list[str]) -> Difference:
    """Return the breaking difference for a field that seems to have one of these new names."""
    return Difference(
        True,
        old,
        f"field '{old}' looks renamed to {quoted(new)}, so its value would be lost",
        f"Keep the old name, or {NEW_VERSION}. If the two are unrelated, "
        f'declare retired=["{old.rpartition(".")[2]}"] or pass --accept.',
    )


class _Pair(NamedTuple):
    """An old and a new schema that are still to be compared, and their place in the payload."""

    old: Schema
    new: Schema
    path: str


# One way to match an old schema to a new one: what differs, and what to compare further down.
_Match: TypeAlias = list[Difference | _Pair]


class _Severity(IntEnum):
    SAME = 0
    SAFE = 1
    BREAKING = 2


class _Summary(NamedTuple):
    """A match without its paths: how many differences it has itself, and the keys of its pairs."""

    breaking: int
    total: int
    below: list[Hashable]


class Comparison:
    """Finds the differences between an old schema and a new one.

    A changed rule counts as breaking unless it is plainly looser.

    Types that share or contain each other are reached by exponentially many paths. So a first
    pass rates each pair of types once, and a second reports the pairs that differ, under their
    shortest paths.
    """

    def __init__(
        self,
        *,
        retired: frozenset[str] = frozenset(),
        removed: Mapping[str, Schema] | None = None,
        as_hints: bool = False,
    ) -> None:
        """`removed` has the fields that earlier changes took away, by path.

        With `as_hints`, the schemas are a handler's type hints, and adding one changes nothing.
        """
        self._retired = retired
        self._removed = removed or {}
        self._as_hints = as_hints
        self._above_retired = _parent_paths(retired)
        self._above_removed = _parent_paths(self._removed)
        self._severities: dict[Hashable, _Severity] = {}
        # For each pair, its breaking and its total differences, less those further down.
        self._own_counts: dict[Hashable, tuple[int, int]] = {}
        self._key_schemas: dict[int, Schema] = {}
        self._rated: list[_Pair] = []  # keeps them alive, since keys are made of their ids

    def between(self, old: Schema, new: Schema) -> list[Difference]:
        """Return the differences, in the order of the fields."""
        found: dict[tuple[int, ...], Difference] = {}
        reports: Counter[Hashable] = Counter()
        # Each entry is a pair, its position in the result, and the pairs that it is inside.
        level: list[tuple[_Pair, tuple[int, ...], frozenset[Hashable]]]
        level = [(_Pair(old, new, ""), (), frozenset())]
        while level:
            next_level = []
            for pair, position, outer in sorted(level, key=lambda entry: entry[0].path):
                key, ids = self._key(pair), (_identity(pair.old), _identity(pair.new))
                is_cycle = ids in outer and pair.path not in self._above_removed
                if is_cycle or reports[key] >= _MOST_USES or self._rate(pair) is _Severity.SAME:
                    continue
                reports[key] += 1
                for index, step in enumerate(self._best_matches(pair)):
                    if isinstance(step, Difference):
                        found[*position, index] = step
                    else:
                        next_level.append((step, (*position, index), outer | {ids}))
            level = next_level
        return [found[position] for position in sorted(found)]

    def _key(self, pair: _Pair) -> Hashable:
        """Return a key that is equal for pairs whose differences are the same but for the path.

        The path is part of it only where a retired or a removed field lies below.
        """
        fields_only = schemas.fields_only(pair.path)
        return (
            _identity(pair.old),
            _identity(pair.new),
            pair.path if pair.path in self._above_removed else None,
            fields_only if fields_only in self._above_retired else None,
        )

    def _rate(self, start: _Pair) -> _Severity:
        """Return the worst difference at or below a pair, with each union matched at its best."""
        unrated = self._summarize_all(start)
        # Ratings start at SAME and only rise, so a cycle by itself is no difference.
        self._severities |= dict.fromkeys(unrated, _Severity.SAME)
        has_risen = True
        while has_risen:
            has_risen = False
            for key, choices in reversed(unrated.items()):
                best = (min(map(self._severity, matches)) for matches in choices)
                severity = max(best, default=_Severity.SAME)
                if severity > self._severities[key]:
                    self._severities[key], has_risen = severity, True
        return self._severities[self._key(start)]

    def _summarize_all(self, start: _Pair) -> dict[Hashable, list[list[_Summary]]]:
        """Summarize the choices of each pair that `start` leads to, unless it is rated already."""
        found: dict[Hashable, list[list[_Summary]]] = {}
        pending = deque([start])
        while pending:
            pair = pending.popleft()
            key = self._key(pair)
            if key in found or key in self._severities:
                continue
            self._rated.append(pair)
            found[key] = []
            for matches in self._choices(pair):
                found[key].append([self._summarize(match) for match in matches])
                pending += [step for match in matches for step in match if isinstance(step, _Pair)]
            fewest = [min((each.breaking, each.total) for each in own) for own in found[key]]
            self._own_counts[key] = _add_counts(fewest)
        return found

    def _summarize(self, match: _Match) -> _Summary:
        differences = [step for step in match if isinstance(step, Difference)]
        below = [self._key(step) for step in match if isinstance(step, _Pair)]
        return _Summary(sum(each.breaking for each in differences), len(differences), below)

    def _severity(self, match: _Summary) -> _Severity:
        if match.breaking:
            return _Severity.BREAKING
        own = _Severity.SAFE if match.total else _Severity.SAME
        return max([own, *(self._severities[key] for key in match.below)])

    def _best_matches(self, pair: _Pair) -> _Match:
        """Join the best match of each choice: the least severe, and then the most alike."""

        def rank(match: _Match) -> tuple[_Severity, tuple[int, int], int]:
            for step in match:
                if isinstance(step, _Pair):
                    self._rate(step)
            summary = self._summarize(match)
            counts = [self._own_counts[key] for key in summary.below]
            counts.append((summary.breaking, summary.total))
            return self._severity(summary), _add_counts(counts), summary.total

        return [step for matches in self._choices(pair) for step in min(matches, key=rank)]

    def _choices(self, pair: _Pair) -> Iterator[list[_Match]]:
        """Yield, for each thing that the old schema took, the ways to match it to the new one."""
        old, new, path = pair
        if self._as_hints and not old:
            return
        if "anyOf" in new:
            yield [list(_validator_changes(old, new, path))]
        is_union = len(schemas.branches(new)) > 1
        for member in schemas.branches(old):
            if tag := _missing_tag(old, member, new):
                what = f"field '{join(path, tag)}' is now required, to choose a type"
                yield [[Difference(True, join(path, tag), what, _KEEP_TAKING)]]
            if is_union and len(member.get("enum", ())) > 1:
                # Its values may now be spread over the members.
                for value in member["enum"]:
                    yield self._matches({**member, "enum": [value]}, pair)
            else:
                yield self._matches(member, pair)

    def _matches(self, member: Schema, pair: _Pair) -> list[_Match]:
        """Match one member of the old schema to each new member of the same JSON type."""
        old, new, path = pair
        kinds = {schemas.json_type(type(value)) for value in member.get("enum", ())}
        if member.get("enum") == []:
            return [[]]  # it took no value
        kinds = kinds or {member.get("type", "any")}
        with_union = member | old
        matches: list[_Match] = [
            [*_validator_changes(with_union, each, path), *self._compare(member, each, path)]
            for each in schemas.branches(new)
            if all(schemas.admits(each, kind) for kind in kinds)
        ]
        if matches:
            return matches
        what = f"{_subject(path)} changes from {schemas.type_name(old)} to {schemas.type_name(new)}"
        return [[Difference(True, path, what, _KEEP_TAKING)]]

    def _compare(self, old: Schema, new: Schema, path: str) -> Iterator[Difference | _Pair]:
        """Compare two schemas, of which neither is a union."""
        for what in _narrowings(old, new):
            yield Difference(True, path, f"{_subject(path)} {what}", _KEEP_TAKING)
        yield from _unclassified_changes(old, new, path)
        if new.get("type") == "array":
            longest = max(len(each.get("prefixItems", ())) for each in (old, new))
            for index in range(min(longest + 1, old.get("maxItems", longest + 1))):
                yield _Pair(schemas.item(old, index), schemas.item(new, index), path + "[]")
        elif "properties" in old and "properties" in new:
            yield from self._compare_fields(old, new, path)
            if schemas.part(new, "additionalProperties"):
                yield from self._compare_entries({**old, "properties": {}}, new, path)
        elif "properties" in new:
            what = f"{_subject(path)} changes from a mapping with any keys to one with set fields"
            yield Difference(True, path, what, _KEEP_TAKING)
        elif new.get("type") == "object":
            yield from self._compare_entries(old, new, path)

    def _compare_entries(self, old: Schema, new: Schema, path: str) -> Iterator[_Pair]:
        """Compare what an old object held with the keys and values of a new mapping."""
        values = schemas.part(new, "additionalProperties")
        for name, field in old.get("properties", {}).items():
            yield _Pair(field, values, join(path, name))
        if old.get("additionalProperties", "properties" not in old):
            yield _Pair(schemas.part(old, "additionalProperties"), values, join(path, "*"))
        if "propertyNames" in new:
            yield _Pair(self._key_schema(old), self._key_schema(new), f"{path} (keys)")

    def _key_schema(self, mapping: Schema) -> Schema:
        """Return the schema of a mapping's keys, as the same object each time."""
        names = schemas.part(mapping, "propertyNames")
        return self._key_schemas.setdefault(_identity(names), {"type": "string", **names})

    def _compare_fields(self, old: Schema, new: Schema, path: str) -> Iterator[Difference | _Pair]:
        """Compare two objects that have set fields."""
        was, now = schemas.fields(old), schemas.fields(new)
        added = []
        for name in new["properties"]:
            kept_keys = [key for key in schemas.spellings(new, name) if key in was]
            for key in kept_keys:
                yield _Pair(was[key], now[key], join(path, key))
            yield from _presence_changes(old, new, name, kept_keys, path)
            if not kept_keys:
                added.append(join(path, name))
                yield from self._returning_field(join(path, name), now[name])
        for key in was:
            if key not in now:
                yield self._removed_key(old, new, key, added, path)
        if self._refuses_stored_keys(old, new, path):
            yield Difference(True, path, f"{_subject(path)} now refuses unknown keys", _KEEP_TAKING)

    def _removed_key(
        self, old: Schema, new: Schema, key: str, added: list[str], path: str
    ) -> Difference:
        """Describe a key that is no longer read. `added` has the paths of the new fields."""
        place, field, now = join(path, key), schemas.fields(old)[key], schemas.fields(new)
        is_retired = schemas.is_retired(self._retired, path, key)
        if kept := [each for each in _keys_of_field(old, key) if each in now]:
            what = f"field '{join(path, kept[0])}' is no longer read from the key '{key}'"
            fix = "Keep that alias until the jobs that use it have drained."
            return Difference(True, place, what, fix)
        if added and not is_retired:
            return renamed(place, added)._replace(gone=field)
        if new.get("additionalProperties") is False and (path or not is_retired):
            what = f"field '{place}' is removed, and a job that has it is now refused"
            fix = "Keep taking it, with a default, until those jobs have drained."
            return Difference(True, place, what, fix, field)
        return Difference(False, place, f"field '{place}' is removed", gone=field)

    def _refuses_stored_keys(self, old: Schema, new: Schema, path: str) -> bool:
        """Whether an object has begun to refuse unknown keys, which stored payloads may have."""
        before = old.get("additionalProperties")
        if new.get("additionalProperties") is not False or before is False:
            return False
        return bool(before) or any(each.rpartition(".")[0] == path for each in self._removed)

    def _returning_field(self, path: str, field: Schema) -> Iterator[Difference]:
        """Yield a difference if a new field once existed, with a type that it no longer takes."""
        before = self._removed.get(path)
        if before is not None and self._rate(_Pair(before, field, path)) is _Severity.BREAKING:
            was = schemas.type_name(before)
            what = f"field '{path}' returns with another type, and jobs may hold the old ({was})"
            yield Difference(True, path, what, f"Give it another name, or {NEW_VERSION}.")


def _identity(node: Schema) -> int:
    """Return a node's id. All empty schemas share one, since they are made as they are needed."""
    return id(node) if node else 0


def _add_counts(counts: list[tuple[int, int]]) -> tuple[int, int]:
    return sum(breaking for breaking, _ in counts), sum(total for _, total in counts)


def _parent_paths(paths: Iterable[str]) -> set[str]:
    """Return every path that leads to one of these, including the empty path of the payload."""
    return {""} | {path[: step.start()] for path in paths for step in re.finditer(r"[.\[]", path)}


def _presence_changes(
    old: Schema, new: Schema, name: str, kept_keys: list[str], path: str
) -> Iterator[Difference]:
    """Yield a difference if a field is new, or has become required.

    `kept_keys` are those of its keys that the old object read too.
    """
    place = join(path, name)
    was_required = any(key in old.get("required", ()) for key in kept_keys)
    if name in new.get("required", ()) and not was_required:
        what = f"field '{place}' " + ("is now required" if kept_keys else "is new and required")
        yield Difference(True, place, what, f"Give it a default, or {NEW_VERSION}.")
    elif not kept_keys:
        what = f"field '{place}' is new and optional"
        yield Difference(False, place, what, came=new["properties"][name])


def _subject(path: str) -> str:
    """Return how a message names the value at a path."""
    return f"field '{path}'" if path else "the payload"


def _keys_of_field(node: Schema, key: str) -> list[str]:
    """Return all keys of the field that is read from `key`, or none if it has no alias."""
    groups = (schemas.spellings(node, name) for name in node.get("x-names", ()))
    return next((keys for keys in groups if key in keys), [])


def _missing_tag(old: Schema, member: Schema, new: Schema) -> str | None:
    """Return the tag that the new union needs, if a payload of the old `member` may lack it."""
    was, now = schemas.tag_of(old), schemas.tag_of(new)
    is_stored = now == was or now in member.get("required", ())
    return None if is_stored or not schemas.admits(member, "object") else now


def _validator_changes(old: Schema, new: Schema, path: str) -> Iterator[Difference]:
    """Yield a difference if a validator is added, or one that converted values is removed."""
    was, now = old.get("x-validator"), new.get("x-validator")
    decode = f"{program()} decode"
    fix = f"If stored payloads pass (`{decode}` tells), pass --accept. If not, {NEW_VERSION}."
    if now and not was:
        yield Difference(
            True, path, f"{_subject(path)} gains a validator that may refuse values", fix
        )
    elif was == "before" != now and "anyOf" not in old:
        yield Difference(
            True, path, f"{_subject(path)} loses a validator that converted values", fix
        )


def _unclassified_changes(old: Schema, new: Schema, path: str) -> Iterator[Difference]:
    """Yield a breaking difference for each changed rule whose effect cannot be worked out."""
    was, now = old.get(schemas.UNCLASSIFIED, {}), new.get(schemas.UNCLASSIFIED, {})
    for keyword in sorted(was.keys() | now.keys()):
        if was.get(keyword) != now.get(keyword):
            what = f"{_subject(path)} has a change to `{keyword}` that jobctl cannot classify"
            fix = f"If stored payloads pass (`{program()} decode` tells), pass --accept."
            yield Difference(True, path, what, fix)


def _narrowings(old: Schema, new: Schema) -> Iterator[str]:
    """Describe each enum, bound or format that is tighter in `new`."""
    if "enum" in new and "enum" not in old:
        yield "now takes only listed values"
    elif "enum" in new:
        kept = set(map(repr, new["enum"]))
        if gone := [each for each in map(repr, old["enum"]) if each not in kept]:
            yield f"no longer takes {listed(gone)}"
    for bounds, is_tighter in ((schemas.LOWER_BOUNDS, gt), (schemas.UPPER_BOUNDS, lt)):
        for key in bounds:
            # An exclusive bound is at least as tight as the inclusive one that replaces it.
            before = old.get(key, old.get(f"exclusive{key.capitalize()}"))
            if key in new and (before is None or is_tighter(new[key], before)):
                yield f"is narrowed to {key} {new[key]}"
    for key in schemas.EXACT_RULES:
        # A secret takes any string.
        if key in new and new[key] not in (old.get(key), "password"):
            yield f"is narrowed to {key.removeprefix('x-')} {new[key]}"
