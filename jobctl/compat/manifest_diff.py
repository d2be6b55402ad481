"""Compares the code with its manifest, and says what each change means for stored jobs."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from jobctl.common.name_patterns import matching
from jobctl.common.program import program
from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.compat import manifest
from jobctl.compat.manifest import Drift, JobRecord, Manifest, Parameters
from jobctl.compat.renames import find_renames, function_paths
from jobctl.compat.schema_diff import NEW_VERSION, Comparison, Difference, renamed
from jobctl.errors import UsageError
from jobctl.formats.text_files import read_text
from jobctl.registry import schemas
from jobctl.registry.checker import Checker
from jobctl.registry.failures import quoted
from jobctl.registry.schema_documents import from_document, to_document
from jobctl.registry.schemas import Schema

READERS_FIRST = "Deploy this to the workers before any producer relies on it."
_SCHEMA_ADVICE = {
    "raise the version and add an upcaster": "put the new schema in a file for the next version",
    "Keep an upcaster from it|Do not lower the version": "Keep its file",
    ", as an alias if need be,": "",
    r"declare retired=(\[.*\])": r'add "x-retired": \1 to the schema,',
}


@dataclass(frozen=True)
class ManifestChange:
    """One change to a wire name, and whether it breaks stored jobs."""

    wire_name: str
    breaking: bool
    detail: str
    fix: str = ""
    field: str | None = None
    # The previous release could not read what this one writes.
    readers_first: bool = False
    # The name, or that `version` of it, is no longer read, so it has to be drained.
    drops: bool = False
    version: int | None = None
    renamed_to: str | None = None  # the new name that seems to replace a dropped one


class ManifestDiff(NamedTuple):
    """The manifest on file, the one for today's code, and the changes between them."""

    recorded: Manifest | None
    updated: Manifest
    changes: list[ManifestChange]

    @property
    def breaking(self) -> bool:
        return any(each.breaking for each in self.changes)

    def unaccepted(self, accepted: Collection[str]) -> list[str]:
        """Return the names with a breaking change that `accepted` does not cover.

        It may have patterns. Accepting a main name accepts its aliases too.
        """
        owners = self.recorded.owners() if self.recorded else {}
        names = {each.wire_name for each in self.changes if each.breaking}
        return sorted(
            name
            for name in names
            if not any(matching(each, [name, owners.get(name, name)]) for each in accepted)
        )


def review(checker: Checker, path: Path, stored_names: Collection[str] = ()) -> ManifestDiff:
    """Compare the code with the file, which need not exist. Nothing is written.

    Those of `stored_names` that the code resolves are recorded, although it does not list them.
    """
    old = None
    if path.exists():
        old = manifest.parse(read_text(path, max_bytes=manifest.MAX_FILE_BYTES), path)
    with stdout_to_stderr():
        new = manifest.describe(checker, [*(old.owners() if old else ()), *stored_names])
    if old is None:
        return ManifestDiff(old, new, compare(Manifest(format=manifest.FORMAT, jobs={}), new))
    try:
        return ManifestDiff(old, new, compare(old, new, checker))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        advice = manifest.how_to_restore()
        raise UsageError(f"{path} holds a schema that is not valid. {advice}") from error


def compare(old: Manifest, new: Manifest, checker: Checker | None = None) -> list[ManifestChange]:
    """Return the changes, breaking ones first, and copy the history in `old` into `new`."""
    was, now = old.owners(), new.owners()
    changes = []
    gone, came = was.keys() - now.keys(), now.keys() - was.keys()
    moved = _renamed_names(old, new, checker)
    for name in sorted(gone):
        kind = "name" if was[name] == name else "alias"
        drain = f"{program()} drain-status {name}"
        fix = f"Keep it, as an alias if need be, until `{drain}` says drained."
        fate = f"looks moved to '{moved[name]}'" if name in moved else "is removed"
        detail = f"the {kind} {fate}, so its stored jobs would have no handler"
        change = ManifestChange(name, True, detail, fix, readers_first=name in moved, drops=True)
        changes.append(replace(change, renamed_to=moved.get(name)))
    for name in sorted(came.difference(moved.values())):
        detail = "new name" if now[name] == name else f"new alias of '{now[name]}'"
        changes.append(ManifestChange(name, False, detail, READERS_FIRST, readers_first=True))
    for before, after in sorted({(was[name], now[name]) for name in was.keys() & now.keys()}):
        changes += _job_changes(after, old.jobs[before], new.jobs[after])
    changes += _narrowed_settings(old, new)
    from_files = {name for name, job in (old.jobs | new.jobs).items() if job.json_schema}
    changes = [_advise_for_schemas(c) if c.wire_name in from_files else c for c in changes]
    if not changes and old != new:
        changes.append(
            ManifestChange(
                "*", False, "the registry's sources, settings or main names have changed"
            )
        )
    return sorted(dict.fromkeys(changes), key=lambda each: (not each.breaking, each.wire_name))


def _narrowed_settings(old: Manifest, new: Manifest) -> Iterator[ManifestChange]:
    """Yield a breaking change for each value, such as a serializer, that is no longer taken."""
    for system in old.settings.keys() & new.settings.keys():
        for key, before in old.settings[system].items():
            for word in _no_longer_taken(key, before, new.settings[system].get(key)):
                detail = f"the {system} settings take less, so a job that names it may not load"
                yield ManifestChange(
                    word, True, detail, "Keep it until no job or producer uses it."
                )


def _no_longer_taken(key: str, before: list[str], after: list[str] | None) -> set[str]:
    """Return the words that a setting has stopped taking, or its key if none can be named.

    An empty list takes every word.
    """
    if after is None:
        return {key}
    if not after:
        return set()
    return set(before) - set(after) if before else {key}


def _renamed_names(old: Manifest, new: Manifest, checker: Checker | None) -> dict[str, str]:
    """Map each removed name to the new name that seems to replace it."""
    was, now = old.owners(), new.owners()
    gone, came = sorted(was.keys() - now.keys()), sorted(now.keys() - was.keys())

    def fits(before: str, after: str) -> bool:
        differences = _differences(old.jobs[was[before]], new.jobs[now[after]])
        return not any(each.breaking for each in differences)

    paths = function_paths(checker, came) if checker and gone else {}
    return find_renames(gone, came, fits, paths)


def _job_changes(name: str, old: JobRecord, new: JobRecord) -> list[ManifestChange]:
    """Return the changes to one wire name, and bring the history in `new` up to date."""
    _copy_history(old, new)
    if old == new:
        return []
    changes = list(_version_changes(name, old, new))
    differences = list(_differences(old, new))
    _update_removed_fields(new, differences)
    # With a new version, it is the upcaster that has to bridge them.
    if old.version == new.version:
        differences += _renames_in_two_steps(new, differences)
        changes += _field_changes(name, old, new, differences)
    if new.json_schema:
        changes += _older_schema_changes(name, old, new)
    if not changes and old.model_copy(update={"aliases": new.aliases}) != new:
        changes.append(
            ManifestChange(name, False, "its record has changed, and stored jobs still fit")
        )
    return changes


def _older_schema_changes(name: str, old: JobRecord, new: JobRecord) -> Iterator[ManifestChange]:
    """Yield the changes to each schema file but that of a version which was and is current."""
    for version in sorted(old.versions.keys() & new.versions.keys()):
        if old.versions[version] is None or old.version == version == new.version:
            continue
        was = JobRecord.model_construct(versions={version: old.versions[version]})
        now = JobRecord.model_construct(
            versions={version: new.versions[version]}, retired=new.retired
        )
        for each in _field_changes(name, was, now, list(_differences(was, now))):
            yield replace(each, detail=f"in version {version}, {each.detail}", version=version)


def _advise_for_schemas(change: ManifestChange) -> ManifestChange:
    """Return a change with its advice reworded for schema files, which have no Python to edit."""
    fix = change.fix
    for python, files in _SCHEMA_ADVICE.items():
        fix = re.sub(python, files, fix)
    return replace(change, fix=fix)


def _copy_history(old: JobRecord, new: JobRecord) -> None:
    """Give `new` what only the file knows: older schemas, and fields that came or went."""
    for version, document in old.versions.items():
        if version in new.versions and new.versions[version] is None:
            new.versions[version] = document
    new.removed = old.removed | new.removed
    new.drift = list(old.drift) if old.version == new.version else []


def _field_changes(
    name: str, old: JobRecord, new: JobRecord, differences: list[Difference]
) -> Iterator[ManifestChange]:
    """Yield a change for each difference, marked where workers have to be deployed first."""
    # The paths at which the previous release could not read what this one writes.
    unreadable = {each.path for each in _differences(new, old, remembering=False) if each.breaking}
    for each in _join_renames(old, new, differences):
        is_widened = not each.breaking and each.path in unreadable
        is_rename = each not in differences  # the previous release lacks the new name
        fix = READERS_FIRST if is_widened else each.fix
        yield ManifestChange(
            name, each.breaking, each.what, fix, each.path or None, is_widened or is_rename
        )
    if any(each.breaking for each in differences):
        return
    for path in sorted(unreadable - {each.path for each in differences}):
        subject = f"field '{path}'" if path else "the payload"
        detail = f"{subject} takes values that the previous release refuses"
        yield ManifestChange(name, False, detail, READERS_FIRST, path or None, readers_first=True)


def _join_renames(
    old: JobRecord, new: JobRecord, differences: list[Difference]
) -> list[Difference]:
    """Replace the removal, addition and change of position of a renamed argument by one rename."""
    for before, after in _likely_renames(old, new):
        own = [each for each in differences if each.path in (before, after)]
        if len(own) > 1 and any(each.breaking for each in own):
            differences = [each for each in differences if each not in own]
            differences.append(renamed(before, [after]))
    return differences


def _likely_renames(old: JobRecord, new: JobRecord) -> list[tuple[str, str]]:
    """Pair a removed name with an added one, if they are the only two or share a position."""
    was, now = _field_names(old), _field_names(new)
    gone = [name for name in was if name not in now]
    came = [name for name in now if name not in was]
    if len(gone) == len(came) == 1:
        return [(gone[0], came[0])]
    if not (old.handler and new.handler):
        return []
    positions = zip(old.handler.positional, new.handler.positional, strict=False)
    return [(before, after) for before, after in positions if before in gone and after in came]


def _field_names(job: JobRecord) -> list[str]:
    """Return the names of a payload's fields, or else of its handler's arguments."""
    return list((job.payload or {}).get("properties", job.handler.types if job.handler else {}))


def _version_changes(name: str, old: JobRecord, new: JobRecord) -> Iterator[ManifestChange]:
    """Yield the versions that are no longer read, and those that are new."""
    was, now = set(old.versions or [1]), set(new.versions or [1])
    for version in sorted(was - now):
        drain = f"`{program()} drain-status {name} --version {version}` says drained"
        keep = "Do not lower the version" if version > new.version else "Keep an upcaster from it"
        detail = f"version {version} can no longer be read"
        yield ManifestChange(
            name, True, detail, f"{keep} until {drain}.", drops=True, version=version
        )
    for version in sorted(now - was):
        if version > old.version:
            yield ManifestChange(
                name, False, f"new version {version}", READERS_FIRST, readers_first=True
            )
        else:
            yield ManifestChange(name, False, f"version {version} is now read")
    if old.payload is not None and new.payload is None:
        fix = "Give every --registry that the manifest was written from."
        yield ManifestChange(name, True, "its payload type is no longer declared", fix)


def _differences(
    old: JobRecord, new: JobRecord, *, remembering: bool = True
) -> Iterator[Difference]:
    """Yield the differences in the payload type and in the handler's parameters.

    With `remembering`, fields that were removed earlier count too.
    """
    removed = {path: from_document(each) for path, each in old.removed.items() if remembering}
    retired = frozenset(new.retired)
    if new.payload is not None:
        now = from_document(new.payload)
        comparison = Comparison(retired=retired, removed=removed, as_hints=old.payload is None)
        if old.payload is not None:
            yield from comparison.between(from_document(old.payload), now)
        elif old.handler and old.handler.types.keys() & schemas.fields(now).keys():
            yield from comparison.between(_as_object(old.handler), now)
    if old.handler and new.handler:
        yield from _position_changes(old.handler, new.handler)
        if new.payload is None:
            comparison = Comparison(removed=removed, as_hints=True)
            yield from comparison.between(_as_object(old.handler), _as_object(new.handler))
            for name in sorted(set(new.handler.enforced) - set(old.handler.enforced)):
                if name in old.handler.types:
                    fix = f"If stored payloads pass (`{program()} decode` tells), pass --accept."
                    yield Difference(True, name, f"argument '{name}' is now validated", fix)
        else:
            yield from _handler_mismatches(old, new, old.handler, new.handler)


def _as_object(handler: Parameters) -> Schema:
    """Return a handler's parameters as an object's schema, with `#N` for a positional-only one."""
    by_position = handler.positional[: handler.positional_only]
    names = {name: f"#{index + 1}" for index, name in enumerate(by_position)}
    return {
        "type": "object",
        "properties": {names.get(k, k): from_document(v) for k, v in handler.types.items()},
        "required": [names.get(name, name) for name in handler.required],
        "additionalProperties": handler.more_keywords,
    }


def _position_changes(old: Parameters, new: Parameters) -> Iterator[Difference]:
    """Yield a difference if a stored positional argument would reach another parameter, or none."""
    fix = f"Keep the order and add new parameters last, or {NEW_VERSION}."
    for index, name in enumerate(old.positional):
        now = new.positional[index] if index < len(new.positional) else None
        if now == name:
            continue
        if name in new.positional or (now and now in old.types):
            what = f"positional arguments are reordered: number {index + 1} was '{name}'"
        elif now is None and not new.more_positional:
            what = f"argument '{name}' is no longer taken by position"
        elif now and index >= old.positional_only:
            what = f"positional argument {index + 1} was '{name}', and is now '{now}'"
        else:
            continue
        yield Difference(True, name, what, fix)
        return
    if old.more_positional and (not new.more_positional or new.positional != old.positional):
        yield Difference(True, "", "what went to *args no longer does", fix)


def _handler_mismatches(
    old: JobRecord, new: JobRecord, was: Parameters, now: Parameters
) -> Iterator[Difference]:
    """Yield the new ways in which a handler cannot take what its payload type decodes."""
    fields = (new.payload or {}).get("properties", {}).keys()
    if needed := set(now.required) - set(was.required) - fields:
        what = f"the handler now needs {quoted(sorted(needed))}, which is not in the payload"
        yield Difference(True, "", what, "Give it a default.")
    if now.more_keywords or not (was.more_keywords or was.types.keys() & fields):
        return
    stored = (old.payload or {}).get("properties", was.types).keys() - set(new.retired)
    for name in sorted((stored | fields) - now.types.keys()):
        what = f"the handler refuses the keyword '{name}'"
        fix = f'Keep taking it. If every worker has a guard, retired=["{name}"] drops it instead.'
        yield Difference(True, name, what, fix)


def _renames_in_two_steps(new: JobRecord, differences: list[Difference]) -> list[Difference]:
    """Return the renames whose halves are in two writes or at two depths. Updates `new.drift`."""
    fresh = _drift_of(differences)
    changed = {each.path for each in differences if (each.came, each.gone) != (None, None)}
    drift = [each for each in new.drift if each.path not in changed] + fresh
    renames = []
    for gone in [each for each in drift if not each.added]:
        parent, _, key = gone.path.rpartition(".")
        if schemas.is_retired(frozenset(new.retired), parent, key):
            continue
        if new_names := _possible_new_names(gone, drift, fresh, earlier=new.drift):
            renames.append(renamed(gone.path, [each.path for each in new_names]))
            # Once that is accepted, it is not asked again.
            drift = [each for each in drift if each != gone and each not in new_names]
    new.drift = drift
    return renames


def _drift_of(differences: list[Difference]) -> list[Drift]:
    """Return the fields that have come or gone without breaking anything."""
    drift = []
    for each in differences:
        node = each.came if each.gone is None else each.gone
        if not each.breaking and node is not None:
            drift.append(Drift(path=each.path, type=_base_type_name(node), added=each.gone is None))
    return drift


def _possible_new_names(
    gone: Drift, drift: list[Drift], fresh: list[Drift], earlier: list[Drift]
) -> list[Drift]:
    """Return the added fields of a removed one's type, in its object or with its key.

    `fresh` is the part of `drift` that this change brings, and `earlier` is what the file had.
    """
    parent, _, key = gone.path.rpartition(".")
    order = {each.path: index for index, each in enumerate(earlier)}
    found = []
    for each in drift:
        own_parent, _, own_key = each.path.rpartition(".")
        is_alike = (
            each.added and each.type == gone.type and (own_parent == parent or own_key == key)
        )
        # What came before a removed field cannot be its new name.
        came_later = order.get(each.path, len(earlier)) > order.get(gone.path, -1)
        if is_alike and came_later and (each in fresh or gone in fresh):
            found.append(each)
    return found


def _base_type_name(node: Schema) -> str:
    """Return a node's type name, without "or null"."""
    return schemas.type_name(node).removesuffix(" or null")


def _update_removed_fields(new: JobRecord, differences: list[Difference]) -> None:
    """Record the schema of each removed field, and forget those of fields that are back."""
    for each in differences:
        if each.gone is not None:
            new.removed[each.path] = to_document(each.gone)
        else:
            new.removed.pop(each.path, None)
