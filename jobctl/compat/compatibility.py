"""Whether every payload that an old schema took is still taken, and means the same."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jobctl.registry import schemas
from jobctl.registry.failures import listed, quoted
from jobctl.registry.schemas import Schema, join

NEW_VERSION = "raise the version and add an upcaster, or use a new wire name and drain the old one"
_KEEP_TAKING = f"Keep taking the old values, or {NEW_VERSION}."


class Difference(NamedTuple):
    breaking: bool
    path: str
    what: str
    fix: str = ""
    gone: Schema | None = None  # the schema of a field that was removed
    came: Schema | None = None  # or of an optional one that was added


def renamed(old: str, new: list[str]) -> Difference:
    return Difference(
        True,
        old,
        f"field '{old}' looks renamed to {quoted(new)}, so its value would be lost",
        f"Keep the old name, or {NEW_VERSION}. If the two are unrelated, "
        f'declare retired=["{old.rpartition(".")[2]}"] or pass --accept.',
    )


class Comparison:
    """Errs towards breaking: a rule that changes counts as tighter unless it plainly is not."""

    def __init__(
        self,
        *,
        retired: frozenset[str] = frozenset(),
        removed: Mapping[str, Schema] | None = None,
        as_hints: bool = False,
    ) -> None:
        self._retired = retired
        self._removed = removed or {}
        # A handler's hints. One that is added only writes down what the handler always expected.
        self._as_hints = as_hints
        self._under_way: set[tuple[int, int]] = set()

    def between(self, old: Schema, new: Schema, path: str = "") -> list[Difference]:
        pair = (id(old), id(new))
        if pair in self._under_way or (self._as_hints and not old):
            return []
        self._under_way.add(pair)
        found = list(_validators(old, new, path)) if "anyOf" in new else []
        for member in schemas.branches(old):
            if tag := _missing_tag(old, member, new):
                what = f"field '{join(path, tag)}' is now required, to choose a type"
                found.append(Difference(True, join(path, tag), what, _KEEP_TAKING))
            found += self._best_match(member, new, path, "anyOf" in old and old)
        self._under_way.remove(pair)
        return found

    def _best_match(self, old: Schema, new: Schema, path: str, union: Any) -> list[Difference]:
        members = schemas.branches(new)
        if len(old.get("enum", ())) > 1 and len(members) > 1:
            # Its values may now be spread over the members.
            singles = ({**old, "enum": [value]} for value in old["enum"])
            return [each for one in singles for each in self._best_match(one, new, path, union)]
        kinds = {schemas.json_type(type(value)) for value in old.get("enum", ())}
        kinds = kinds or {old.get("type", "any")}
        attempts = [
            [*_validators(old | (union or {}), each, path), *self._member(old, each, path)]
            for each in members
            if all(schemas.admits(each, kind) for kind in kinds)
        ]
        if not attempts:
            was, now = schemas.type_name(union or old), schemas.type_name(new)
            return [
                Difference(True, path, f"{_it(path)} changes from {was} to {now}", _KEEP_TAKING)
            ]
        return min(attempts, key=lambda found: (sum(each.breaking for each in found), len(found)))

    def _member(self, old: Schema, new: Schema, path: str) -> Iterator[Difference]:
        for what in _narrowings(old, new):
            yield Difference(True, path, f"{_it(path)} {what}", _KEEP_TAKING)
        if new.get("type") == "array":
            longest = max(len(each.get("prefixItems", ())) for each in (old, new))
            for index in range(min(longest + 1, old.get("maxItems", longest + 1))):
                was, now = schemas.item(old, index), schemas.item(new, index)
                yield from self.between(was, now, path + "[]")
        elif "properties" in old and "properties" in new:
            yield from self._fields(old, new, path)
            if schemas.part(new, "additionalProperties"):
                yield from self._entries({**old, "properties": {}}, new, path)
        elif "properties" in new:
            what = f"{_it(path)} changes from a mapping with any keys to one with set fields"
            yield Difference(True, path, what, _KEEP_TAKING)
        elif new.get("type") == "object":
            yield from self._entries(old, new, path)

    def _entries(self, old: Schema, new: Schema, path: str) -> Iterator[Difference]:
        values = schemas.part(new, "additionalProperties")
        for name, field in old.get("properties", {}).items():
            yield from self.between(field, values, join(path, name))
        if old.get("additionalProperties", "properties" not in old):
            yield from self.between(
                schemas.part(old, "additionalProperties"), values, join(path, "*")
            )
        if "propertyNames" in new:
            keys = (
                {"type": "string", **schemas.part(each, "propertyNames")} for each in (old, new)
            )
            yield from self.between(next(keys), next(keys), f"{path} (keys)")

    def _fields(self, old: Schema, new: Schema, path: str) -> Iterator[Difference]:
        was, now = schemas.fields(old), schemas.fields(new)
        closed = new.get("additionalProperties") is False
        added = []
        for name, field in new["properties"].items():
            place, keys = join(path, name), schemas.spellings(new, name)
            sources = [key for key in keys if key in was]
            for key in sources:
                yield from self.between(was[key], now[key], join(path, key))
            always_stored = any(key in old.get("required", ()) for key in sources)
            if name in new.get("required", ()) and not always_stored:
                what = f"field '{place}' " + ("is now" if sources else "is new and")
                yield Difference(
                    True, place, f"{what} required", f"Give it a default, or {NEW_VERSION}."
                )
            elif not sources:
                yield Difference(False, place, f"field '{place}' is new and optional", came=field)
            if not sources:
                added.append(place)
                yield from self._returning(place, field)
        for key in [key for key in was if key not in now]:
            place = join(path, key)
            retired = schemas.is_retired(self._retired, path, key)
            if kept := [each for each in _other_keys(old, key) if each in now]:
                what = f"field '{join(path, kept[0])}' is no longer read from the key '{key}'"
                fix = "Keep that alias until the jobs that use it have drained."
                yield Difference(True, place, what, fix)
            elif added and not retired:
                yield renamed(place, added)._replace(gone=was[key])
            elif closed and (path or not retired):
                what = f"field '{place}' is removed, and a job that has it is now refused"
                fix = "Keep taking it, with a default, until those jobs have drained."
                yield Difference(True, place, what, fix, was[key])
            else:
                yield Difference(False, place, f"field '{place}' is removed", gone=was[key])
        stale = [each for each in self._removed if each.rpartition(".")[0] == path]
        could_hold_more = stale or old.get("additionalProperties")
        if closed and old.get("additionalProperties") is not False and could_hold_more:
            yield Difference(True, path, f"{_it(path)} now refuses unknown keys", _KEEP_TAKING)

    def _returning(self, path: str, field: Schema) -> Iterator[Difference]:
        if (before := self._removed.get(path)) is None:
            return
        if any(each.breaking for each in self.between(before, field, path)):
            was = schemas.type_name(before)
            what = f"field '{path}' returns with another type, and jobs may hold the old ({was})"
            yield Difference(True, path, what, f"Give it another name, or {NEW_VERSION}.")


def _it(path: str) -> str:
    return f"field '{path}'" if path else "the payload"


def _other_keys(node: Schema, key: str) -> list[str]:
    """All the keys of the field that is read from `key`."""
    groups = (schemas.spellings(node, name) for name in node.get("x-names", ()))
    return next((keys for keys in groups if key in keys), [])


def _missing_tag(old: Schema, member: Schema, new: Schema) -> str | None:
    was, now = schemas.tag_of(old), schemas.tag_of(new)
    is_stored = now == was or now in member.get("required", ())
    return None if is_stored or not schemas.admits(member, "object") else now


def _validators(old: Schema, new: Schema, path: str) -> Iterator[Difference]:
    was, now = old.get("x-validator"), new.get("x-validator")
    fix = f"If stored payloads pass (`jobctl decode` tells), pass --accept. If not, {NEW_VERSION}."
    if now and not was:
        yield Difference(True, path, f"{_it(path)} gains a validator that may refuse values", fix)
    elif was == "before" != now and "anyOf" not in old:
        yield Difference(True, path, f"{_it(path)} loses a validator that converted values", fix)


def _narrowings(old: Schema, new: Schema) -> Iterator[str]:
    if "enum" in new:
        if "enum" not in old:
            yield "now takes only listed values"
        elif gone := [
            repr(each) for each in old["enum"] if repr(each) not in map(repr, new["enum"])
        ]:
            yield f"no longer takes {listed(gone)}"
    for bounds, sign in ((schemas.LOWER_BOUNDS, 1), (schemas.UPPER_BOUNDS, -1)):
        for key in bounds:
            # An exclusive bound is at least as tight as the inclusive one that replaces it.
            before = old.get(key, old.get(f"exclusive{key.capitalize()}"))
            if key in new and (before is None or sign * new[key] > sign * before):
                yield f"is narrowed to {key} {new[key]}"
    for key in schemas.EXACT_RULES:
        # A secret takes any string.
        if key in new and new[key] not in (old.get(key), "password"):
            yield f"is narrowed to {key.removeprefix('x-')} {new[key]}"
