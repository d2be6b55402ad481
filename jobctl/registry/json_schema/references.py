"""Reads JSON Schema files, and replaces each `$ref` by the schema that it names.

The result is a linked schema: draft 2020-12 without annotations, in which a `$ref` holds its
target and not a URI. Nothing outside the folder is ever read or fetched.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import jsonschema_rs

from jobctl.errors import RegistryError
from jobctl.formats.payload import MAX_DEPTH, TOO_DEEP, load_json
from jobctl.formats.text_files import read_text
from jobctl.model import Unreadable
from jobctl.registry import schemas

Linked: TypeAlias = dict[str, Any]

RETIRED = "x-retired"
_DRAFT_7 = "http://json-schema.org/draft-07/schema#"
_DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
_DRAFTS = {
    "json-schema.org/draft-07/schema": _DRAFT_7,
    "json-schema.org/draft/2019-09/schema": "https://json-schema.org/draft/2019-09/schema",
    "json-schema.org/draft/2020-12/schema": _DRAFT_2020,
}
# The keywords that hold one schema, a list of schemas, schemas by name, and no schema.
_ONE = {
    *("$ref", "not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas"}
_VALUES = {
    *("type", "enum", "const", "required", "dependentRequired", "format", "pattern", "multipleOf"),
    *("uniqueItems", "minContains", "maxContains", *schemas.LOWER_BOUNDS, *schemas.UPPER_BOUNDS),
}
_KEYWORDS = _ONE | _LIST | _BY_NAME | _VALUES
_EXPORT_AGAIN = "Export it again, or move it out of the folder."


class _Source(NamedTuple):
    """A schema as its file has it, with the URI that its references start from."""

    schema: Any
    base: str
    file: Path
    draft: str


class Linker:
    """Links the schema files of one folder, which may refer to each other."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(os.path.abspath(folder))
        self._by_uri: dict[str, _Source] = {}
        self._by_place: dict[int, _Source] = {}  # by the id of a schema in its file
        self._files: dict[Path, _Source] = {}
        self._in_own_file: dict[tuple[Path, str], _Source] = {}
        self._linked: dict[int, Linked] = {}
        self._pending: list[tuple[_Source, Linked]] = []

    def read(self, path: Path) -> Any:
        """Read and check a file, note the names that it defines, and return its JSON."""
        path = Path(os.path.abspath(path))
        if path not in self._files:
            document = _parse(path)
            root = _Source(document, path.as_uri(), path, _check_schema(document, path))
            self._index(root)
            self._files[path] = self._by_place.get(id(document), root)
        return self._files[path].schema

    def link(self, path: Path) -> Linked:
        """Return the linked schema of a file."""
        self.read(path)
        root = self._node(self._files[Path(os.path.abspath(path))])
        while self._pending:
            self._fill(*self._pending.pop())
        return root

    def _index(self, root: _Source) -> None:
        """Record the base URI of each schema in a file, and each `$id` and `$anchor`."""
        pending = [root]
        while pending:
            source = pending.pop()
            if isinstance(source.schema, list):
                pending += [source._replace(schema=each) for each in source.schema]
            elif isinstance(source.schema, dict):
                source = self._register(source)
                pending += [source._replace(schema=each) for each in source.schema.values()]

    def _register(self, source: _Source) -> _Source:
        """Record one schema under the URIs that name it, and return it with its own base."""
        uris = []
        if isinstance(own := source.schema.get("$id"), str):
            base, anchor = urldefrag(_join(source.base, own))
            source = source._replace(base=base)
            uris.append(f"{base}#{anchor}" if anchor else base)
        if isinstance(anchor := source.schema.get("$anchor"), str):
            uris.append(f"{source.base}#{anchor}")
        for uri in uris:
            self._by_uri.setdefault(uri, source)
            self._in_own_file[source.file, uri] = source
        self._by_place[id(source.schema)] = source
        return source

    def _node(self, source: _Source) -> Linked:
        """Return the one linked node of a schema. It is filled in later."""
        if isinstance(source.schema, bool):
            return {} if source.schema else {"enum": []}
        key = id(source.schema)
        if key not in self._linked:
            self._linked[key] = {}
            # Recording it also keeps it alive, so that its id is not used again.
            self._pending.append((self._by_place.setdefault(key, source), self._linked[key]))
        return self._linked[key]

    def _fill(self, source: _Source, node: Linked) -> None:
        keywords = _as_draft_2020(source)
        reference = keywords.pop("$ref", None)
        node |= map_subschemas(keywords, lambda each: self._node(source._replace(schema=each)))
        if reference is not None:
            node["$ref"] = self._node(self._resolve(source, reference))

    def _resolve(self, source: _Source, reference: str) -> _Source:
        """Return the schema that a `$ref` names."""
        uri, fragment = urldefrag(_join(source.base, reference))
        found = self._named(source, uri) or self._file(source, urldefrag(reference).url)
        fragment = unquote(fragment)
        target = None
        if fragment and not fragment.startswith("/"):
            target = self._named(found, f"{found.base}#{fragment}")
        elif isinstance(schema := _follow_pointer(found.schema, fragment), dict | bool):
            target = found._replace(schema=schema)
        if target is None:
            raise RegistryError(
                f"{source.file} refers to '{reference}', which does not exist. {_EXPORT_AGAIN}"
            )
        return target

    def _named(self, source: _Source, uri: str) -> _Source | None:
        # Two versions of a type often have the same `$id`, so a file's own comes first.
        return self._in_own_file.get((source.file, uri)) or self._by_uri.get(uri)

    def _file(self, source: _Source, name: str) -> _Source:
        """Return the file that a reference names by its path, which must be in the folder."""
        if not name:
            return self._files[source.file]
        if not urlsplit(name).scheme:
            for spelling in (unquote(name), name):
                path = Path(os.path.abspath(source.file.parent / spelling))
                if path.is_relative_to(self._folder) and os.path.isfile(path):
                    self.read(path)
                    return self._files[path]
        raise RegistryError(
            f"{source.file} refers to '{name}', which is not in {self._folder}. jobctl fetches "
            "nothing: put that schema in a subfolder, and refer to it by its path."
        )


def map_subschemas(node: Linked, convert: Callable[[Any], Any]) -> Linked:
    """Copy a schema's validation keywords, with `convert` applied to each schema among them."""
    copy: Linked = {}
    for key in sorted(node.keys() & _KEYWORDS):
        value = node[key]
        if key in _ONE:
            copy[key] = convert(value)
        elif key in _LIST:
            copy[key] = [convert(each) for each in value]
        elif key in _BY_NAME:
            copy[key] = {name: convert(value[name]) for name in sorted(value)}
        else:
            copy[key] = value
    return copy


def flatten(root: Linked) -> dict[str, Any]:
    """Return a linked schema as one self-contained document of draft 2020-12."""
    targets, numbers = [root], {id(root): 0}

    def write(node: Linked) -> Linked:
        copy = map_subschemas({key: node[key] for key in node.keys() - {"$ref"}}, write)
        if "$ref" in node:
            number = numbers.setdefault(id(node["$ref"]), len(targets))
            if number == len(targets):
                targets.append(node["$ref"])
            copy["$ref"] = f"#/$defs/{number}"
        return copy

    # `write` adds to the list while it is read.
    definitions = {str(number): write(each) for number, each in enumerate(targets)}
    return {"$ref": "#/$defs/0", "$defs": definitions}


def _join(base: str, reference: str) -> str:
    # `urljoin` does not know that a URN can have a fragment.
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _follow_pointer(value: Any, pointer: str) -> Any:
    """Return the value at a JSON Pointer, or None."""
    try:
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def _as_draft_2020(source: _Source) -> dict[str, Any]:
    """Return one schema's keywords as draft 2020-12 spells them."""
    node = dict(source.schema)
    if dynamic := node.keys() & {"$dynamicRef", "$recursiveRef"}:
        raise RegistryError(
            f"{source.file} uses {min(dynamic)}, which jobctl does not follow. Use $ref."
        )
    if source.draft == _DRAFT_7 and "$ref" in node:
        return {"$ref": node["$ref"]}  # that draft ignores whatever is beside it
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for name, needs in node.get("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        node[keyword] = {**node.get(keyword, {}), name: needs}
    if node.pop("nullable", None) is True:  # OpenAPI's spelling
        return {"anyOf": [node, {"type": "null"}]}
    return node


def _parse(path: Path) -> Any:
    document = load_json(read_text(path, RegistryError))
    if document is TOO_DEEP:
        raise RegistryError(f"{path} is nested over the limit of {MAX_DEPTH} levels. Use $ref.")
    if isinstance(document, Unreadable):
        raise RegistryError(f"{path} is not valid JSON. {_EXPORT_AGAIN}")
    return document


def _check_schema(document: Any, path: Path) -> str:
    """Return the draft of a schema, or raise RegistryError if the document is no schema."""
    if isinstance(document, bool):
        return _DRAFT_2020
    known = _KEYWORDS | {"$schema", "$defs", "definitions"}
    if not isinstance(document, dict) or (document and known.isdisjoint(document)):
        raise RegistryError(
            f"{path} is not a JSON Schema: it has no keyword such as `type`. {_EXPORT_AGAIN}"
        )
    drafts = [_DRAFT_2020, _DRAFT_7]
    if "$schema" in document:
        address = str(document["$schema"]).partition("://")[2].rstrip("#")
        if address not in _DRAFTS:
            raise RegistryError(
                f"{path} has a $schema that jobctl does not read. "
                "Export it as draft 7, 2019-09 or 2020-12."
            )
        drafts = [_DRAFTS[address]]
    places = []
    for draft in drafts:
        try:
            jsonschema_rs.meta.validate({**document, "$schema": draft})
        except jsonschema_rs.ValidationError as error:
            places.append("/".join(map(str, error.instance_path)))
        else:
            return draft
    raise RegistryError(f"{path} is not a valid JSON Schema (at /{places[0]}). {_EXPORT_AGAIN}")
