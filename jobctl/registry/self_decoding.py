"""Whether a handler calls `registry.decode`, which takes a payload with no `_v` for version 1."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from jobctl.registry.registry import Registry


class Decoding(Enum):
    NONE = auto()
    IN_HANDLER = auto()
    IN_HELPER = auto()  # which may be for some other payload


def decoding_of(handler: Any) -> Decoding:
    """The helpers that its code names are searched at any depth."""
    owners = [type(handler.__self__)] if inspect.ismethod(handler) else []
    if not (start := _function_in(inspect.unwrap(handler))):
        return Decoding.NONE
    names = _names(start.__code__)
    # The registry may also be an attribute, an argument or imported on the spot.
    if "decode" in names and any("registry" in name.lower() for name in names):
        return Decoding.IN_HANDLER
    package, pending, seen = _package(start), [(start, owners)], {start}
    while pending:
        function, owners = pending.pop()
        receivers = _receivers_of_decode(function.__code__)
        for name, value, owner in _reached(function, owners):
            is_bound = _is(value, MethodType) and value.__func__ is Registry.decode
            if is_bound or (name in receivers and _is(value, Registry)):
                return Decoding.IN_HANDLER if function is start else Decoding.IN_HELPER
            helper = _function_in(value)
            if helper and helper not in seen and _may_be_own(helper, package):
                seen.add(helper)
                pending.append((helper, [owner] if _is(owner, type) else []))
    return Decoding.NONE


def _receivers_of_decode(code: CodeType) -> set[object]:
    """Each `x` of an `x.decode` in the code."""
    found: set[object] = set()
    if "decode" in code.co_names:
        steps = (step.argval for step in dis.get_instructions(code) if "LOAD_" in step.opname)
        found = {name for name, then in pairwise(steps) if then == "decode" and type(name) is str}
    inner = (_receivers_of_decode(each) for each in code.co_consts if isinstance(each, CodeType))
    return found.union(*inner)


def _reached(function: Any, owners: list[Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each of its names, what it stands for, and the module or class that it is found in."""
    names, own = _names(function.__code__), dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not bound yet
            own[name] = cell.cell_contents
    pending, seen = [None, *owners], set(map(id, owners))
    while pending:
        owner = pending.pop()
        members = own if owner is None else _members(owner)
        for name in names & members.keys():
            yield name, (value := members[name]), owner
            if _is(value, ModuleType | type) and id(value) not in seen:
                seen.add(id(value))
                pending.append(value)


def _members(owner: Any) -> Mapping[str, Any]:
    scopes = reversed(owner.__mro__) if _is(owner, type) else [owner]
    return {name: value for scope in scopes for name, value in list(vars(scope).items())}


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *code.co_freevars, *code.co_varnames}.union(*inner)


def _function_in(value: Any) -> FunctionType | None:
    if _is(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    found = inspect.unwrap(value) if _is(value, FunctionType) else None
    return found if _is(found, FunctionType) else None


def _may_be_own(helper: FunctionType, package: str) -> bool:
    """Libraries are not searched: they know no registry."""
    known = list(helper.__globals__.values())
    return _package(helper) == package or any(_is(value, Registry) for value in known)


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]


def _is(value: Any, kind: Any) -> bool:
    # isinstance would wake a lazy proxy.
    return issubclass(type(value), kind)
