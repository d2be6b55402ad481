"""Converts between a JSON Schema document, which has `$ref`s, and the graph that jobctl uses."""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from jobctl.registry import schemas
from jobctl.registry.schemas import Schema

MAX_LEVELS = 250
# A schema of up to this many nodes and enum values is easier to read in place than as a `$ref`.
_MOST_REPEATED = 8
# The keywords that are kept, and whose value holds no schema.
_VALUE_KEYWORDS = {"type", "enum", "required", "x-validator", "x-names", "x-tag"}.union(
    schemas.LOWER_BOUNDS, schemas.UPPER_BOUNDS, schemas.EXACT_RULES, [schemas.UNCLASSIFIED]
)


def from_document(document: Schema) -> Schema:
    """Return the graph of a document, in which all references to one schema share one node.

    A malformed document raises ValueError, LookupError, TypeError or AttributeError.
    """
    nodes: dict[int, Schema] = {}
    pending: list[tuple[Schema, Schema, int]] = []
    level = 0

    def node_for(raw: Schema) -> Schema:
        raw = _follow_references(document, raw)[0]
        if id(raw) not in nodes:
            nodes[id(raw)] = {}
            pending.append((raw, nodes[id(raw)], level + 1))
        return nodes[id(raw)]

    root = node_for(document)
    for raw, node, level in pending:
        if level > MAX_LEVELS:
            raise ValueError(f"it is nested over the limit of {MAX_LEVELS} levels")
        # Keywords beside a `$ref` outrank those of its target.
        keywords: Schema = {}
        for each in reversed(_follow_references(document, raw)):
            keywords |= _normalize_keywords(each)
        node.update(_map_children(keywords, node_for))
    return root


def _follow_references(document: Schema, raw: Schema) -> list[Schema]:
    """Return `raw` and each schema that its `$ref` leads to, but for those that only refer on."""
    chain = []
    seen: set[int] = set()
    while "$ref" in raw:
        if id(raw) in seen or len(seen) > MAX_LEVELS:
            raise ValueError("a $ref leads to no schema")
        seen.add(id(raw))
        if not _VALUE_KEYWORDS.isdisjoint(raw):
            chain.append(raw)
        raw = _look_up(document, raw["$ref"])
    return [*chain, raw]


def _look_up(document: Schema, pointer: str) -> Any:
    """Return the value that a JSON Pointer such as `#/$defs/a` names."""
    value: Any = document
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        value = value[int(key) if isinstance(value, list) else key]
    return value


def _normalize_keywords(raw: Schema) -> Schema:
    """Return a copy with one spelling for each rule, such as `enum` for `const`."""
    node = {**raw}
    if "oneOf" in node:
        node["anyOf"] = node["oneOf"]
    if "const" in node:
        node["enum"] = [node["const"]]
    for pattern, values in node.get("patternProperties", {}).items():
        node |= {"additionalProperties": values, "x-limits": {"keys": pattern}}
    return node | {key: sorted(node[key], key=repr) for key in ("enum", "required") if key in node}


def _map_children(node: Schema, convert: Callable[[Schema], Schema]) -> Schema:
    """Copy the keywords that jobctl knows, with `convert` applied to each schema among them."""
    copy = {key: value for key, value in node.items() if key in _VALUE_KEYWORDS}
    for key in schemas.SCHEMA_KEYWORDS:
        if key in node:
            copy[key] = node[key] if isinstance(node[key], bool) else convert(node[key])
    for key in schemas.SCHEMA_LIST_KEYWORDS:
        if key in node:
            copy[key] = [convert(each) for each in node[key]]
    if "properties" in node:
        copy["properties"] = {name: convert(each) for name, each in node["properties"].items()}
    return copy


def to_document(graph: Schema) -> Schema:
    """Return a graph as a document, with each type that is used twice written once, in `$defs`.

    Graphs that describe the same thing give equal documents, however their nodes are shared.
    """
    root = _merge_equal_nodes(graph)
    shared = _name_shared_nodes(root)
    pointers = {id(node): f"#/$defs/{name}" for name, node in shared.items()} | {id(root): "#"}

    def write(node: Schema) -> Schema:
        if id(node) in pointers:
            return {"$ref": pointers[id(node)]}
        return _map_children(node, write)

    document = _map_children(root, write)
    if shared:
        document["$defs"] = {name: _map_children(node, write) for name, node in shared.items()}
    return document


def _merge_equal_nodes(root: Schema) -> Schema:
    """Return the smallest graph that describes the same as `root`.

    Nodes start in groups by their own keywords. A group is split for as long as its nodes have
    children in different groups, as when a finite automaton is minimized.
    """
    nodes = list(schemas.walk(root))
    index = {id(node): number for number, node in enumerate(nodes)}
    children = [[index[id(child)] for _, child in schemas.children(node)] for node in nodes]
    groups = _group_numbers(
        [json.dumps(_map_children(node, lambda _: {}), sort_keys=True) for node in nodes]
    )
    while True:
        finer = _group_numbers(
            [(groups[at], *[groups[each] for each in below]) for at, below in enumerate(children)]
        )
        if finer == groups:
            break
        groups = finer
    merged: dict[int, Schema] = {group: {} for group in groups}
    for node, group in zip(nodes, groups, strict=True):
        if not merged[group]:
            merged[group].update(_map_children(node, lambda each: merged[groups[index[id(each)]]]))
    return merged[groups[0]]


def _group_numbers(values: list[Hashable]) -> list[int]:
    """Number the values in order of first appearance, so that equal ones get one number."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _name_shared_nodes(root: Schema) -> dict[str, Schema]:
    """Return the nodes that belong in `$defs`, each named after the first field that holds it.

    A class's own name is not used, since renaming the class must not change the document.
    """
    uses: Counter[int] = Counter()
    field_names = {id(root): "type"}
    for node in schemas.walk(root):
        for key, child in schemas.children(node):
            uses[id(child)] += 1
            is_field = node.get("properties", {}).get(key) is child
            field_names.setdefault(id(child), key if is_field else field_names[id(node)])
    shared: dict[str, Schema] = {}
    taken: Counter[str] = Counter()
    for node in schemas.walk(root):
        if node is not root and uses[id(node)] > 1 and not _is_small(node):
            name = re.sub(r"\W", "_", field_names[id(node)], flags=re.ASCII) or "_"
            taken[name] += 1
            shared[name if taken[name] == 1 else f"{name}-{taken[name]}"] = node
    return shared


def _is_small(root: Schema) -> bool:
    """Whether the schema is short when written out in full. One that contains itself is not."""
    size, pending = 0, [root]
    while pending and size <= _MOST_REPEATED:
        node = pending.pop()
        size += 1 + len(node.get("enum", ()))
        pending += [child for _, child in schemas.children(node)]
    return size <= _MOST_REPEATED
