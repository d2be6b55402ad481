"""Whether a handler calls `registry.decode`, which takes a payload with no `_v` for version 1."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from jobctl.contracts.registry import Registry


def decodes_for_itself(handler: Any) -> bool:
    """It does, or a helper that its code names does, at any depth."""
    owners = [type(handler.__self__)] if inspect.ismethod(handler) else []
    if not (function := _function_in(inspect.unwrap(handler))):
        return False
    names = _names(function.__code__)
    # The registry may also be an attribute, an argument or imported on the spot.
    if "decode" in names and any("registry" in name.lower() for name in names):
        return True
    package, pending, seen = _package(function), [(function, owners)], {function}
    while pending:
        function, owners = pending.pop()
        reached = list(_reached(function, owners))
        if "decode" in _names(function.__code__) and any(_is(v, Registry) for v, _ in reached):
            return True
        for value, owner in reached:
            if _is(value, MethodType) and value.__func__ is Registry.decode:
                return True
            helper = _function_in(value)
            if helper and helper not in seen and _may_be_own(helper, package):
                seen.add(helper)
                pending.append((helper, [owner] if _is(owner, type) else []))
    return False


def _reached(function: Any, owners: list[Any]) -> Iterator[tuple[Any, Any]]:
    """What its names stand for, each with the module or class that it is found in."""
    names, own = _names(function.__code__), dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not bound yet
            own[name] = cell.cell_contents
    pending, seen = [None, *owners], set(map(id, owners))
    while pending:
        owner = pending.pop()
        members = own if owner is None else _members(owner)
        for value in (members[name] for name in names if name in members):
            yield value, owner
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
