"""Interprets a pickle's opcodes, and records each call that it asks for instead of making it.

The first pass builds a graph in which nothing is hashed or called. The second copies it out as
plain values, within limits that also end a cycle or a structure shared a billion times.
"""

import pickletools
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from typing import Any
from uuid import UUID, SafeUUID

from jobctl.formats.payload import MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LARGE
from jobctl.formats.pickled_objects import PickledName, PickledObject
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Unreadable, Verdict

_MAX_STEPS = 1_000_000
_MAX_COLLISIONS = 1000
TOO_COMPLEX = Unreadable(Verdict.UNCHECKED, "pickle is over the limit of a million values")

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": "list", "EMPTY_DICT": "dict", "EMPTY_SET": "set"}
_FROM_MARK = {"LIST": "list", "DICT": "dict", "FROZENSET": "frozenset"}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(kind in opcode.name for kind in ("INT", "FLOAT", "STRING", "UNICODE", "BYTE"))
} | {"LONG", "LONG1", "LONG4"}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_DJANGO_MODEL = "django.db.models.base.model_unpickle"
_EXTERNAL = PickledName("", "external object")


class _OverLimit(Exception):
    """Carries the Unreadable for a limit that was passed."""


@dataclass(slots=True, eq=False)
class _Node:
    """A container, a name ("name") or the result of calling one ("call")."""

    kind: str
    name: str = ""
    arguments: Any = ()
    items: list[Any] = field(default_factory=list)
    state: Any = None
    needs: PickledName | None = None  # what a loader would look up to make it


def interpret(data: bytes, mappings: Collection[str], exact: bool) -> tuple[Any, bool]:
    """Return a pickle's value or an Unreadable, and whether the value holds an Opaque."""
    try:
        graph, names = _build_graph(data)
        copier = _Copier(mappings, exact, names)
        return copier.copy(graph, 0), copier.opaques > 0
    except _OverLimit as refusal:
        return refusal.args[0], False


def _build_graph(data: bytes) -> tuple[Any, frozenset[PickledName]]:
    """Run the opcodes on a stack of nodes. Return the result, and all that the pickle names."""
    names: set[PickledName] = set()
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    argument: Any
    for step, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        name = opcode.name
        if step > _MAX_STEPS:
            raise _OverLimit(TOO_COMPLEX)
        if name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in _LITERALS:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _EMPTY:
            stack.append(_Node(_EMPTY[name]))
        elif name == "MARK":
            below.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before or (name == "POP" and not stack):
            items, stack = stack, below.pop()
            _apply_to_marked(name, argument, items, stack)
            names.update(_needed_by_top(stack))
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name.endswith("PUT"):
            if not 0 <= argument < 2**32:
                raise ValueError(name)
            memo[argument] = stack[-1]
        else:
            _apply(name, argument, [stack.pop() for _ in opcode.stack_before][::-1], stack)
            names.update(_needed_by_top(stack))
    return stack[-1], frozenset(names)


def _needed_by_top(stack: list[Any]) -> list[PickledName]:
    """Return the name, if any, that the value on top of the stack needs."""
    top = stack[-1] if stack else None
    return [top.needs] if isinstance(top, _Node) and top.needs else []


def _apply_to_marked(name: str, argument: Any, items: list[Any], stack: list[Any]) -> None:
    """Run an opcode that takes the `items` above the last mark."""
    if name == "TUPLE":
        stack.append(tuple(items))
    elif name in _FROM_MARK:
        stack.append(_Node(_FROM_MARK[name], items=items))
    elif name in ("APPENDS", "SETITEMS", "ADDITEMS"):
        stack[-1].items += items
    elif name == "INST":
        stack.append(_call_node(_name_node(*argument.split(" ", 1)), tuple(items)))
    elif name == "OBJ":
        stack.append(_call_node(items[0], tuple(items[1:])))


def _apply(name: str, argument: Any, taken: list[Any], stack: list[Any]) -> None:
    """Run an opcode that takes a fixed number of values off the stack."""
    if name.startswith("TUPLE"):
        stack.append(tuple(taken))
    elif name in ("APPEND", "SETITEM"):
        taken[0].items += taken[1:]
        stack.append(taken[0])
    elif name in ("GLOBAL", "STACK_GLOBAL"):
        stack.append(_name_node(*(taken or argument.split(" ", 1))))
    elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        stack.append(_call_node(taken[0], taken[1]))
    elif name == "BUILD":
        taken[0].state = taken[1]
        stack.append(taken[0])
    elif name == "DUP":
        stack += [taken[0], taken[0]]
    elif name in ("STOP", "READONLY_BUFFER"):
        stack += taken
    elif name not in ("PROTO", "FRAME", "POP"):
        stack.append(_Node("name", _EXTERNAL.attribute, needs=_EXTERNAL))


def _name_node(module: str, attribute: str) -> _Node:
    """Return the node for a class or function that the pickle names."""
    if not (isinstance(module, str) and isinstance(attribute, str)):
        raise TypeError("a name is not text")
    module = _OLD_MODULES.get(module, module)
    needs = PickledName(valid_unicode(module[:200]), valid_unicode(attribute[:200]))
    return _Node("name", str(needs), needs=needs)


def _call_node(function: _Node, arguments: tuple[Any, ...]) -> _Node:
    """Return the node for the result of a call, which is not made."""
    if function.name == "copyreg._reconstructor":
        return _Node("call", arguments[0].name)
    if function.name == "builtins.getattr" and function.kind == "name":
        owner, attribute = arguments
        return _attribute_node(owner, attribute)
    node = _Node("call", function.name, arguments, needs=function.needs)
    match function.name == _DJANGO_MODEL and arguments:
        case [(str(label), str(model))]:
            node.needs = PickledName(valid_unicode(label[:200]), valid_unicode(model[:200]), True)
    return node


def _attribute_node(owner: Any, attribute: str) -> _Node:
    """Return the node for an attribute of a value, such as a method or a member of an enum."""
    node = _name_node(owner.name if isinstance(owner, _Node) else "object", attribute)
    node.needs = None
    if isinstance(owner, _Node) and owner.kind == "name" and owner.needs:
        path = f"{owner.needs.attribute}.{valid_unicode(attribute[:200])}"
        node.needs = owner.needs._replace(attribute=path[:400])
    return node


@cache
def _zone_names() -> set[str]:
    return zoneinfo.available_timezones()


def _zone(key: str, _cached: bool) -> zoneinfo.ZoneInfo:
    # ZoneInfo turns an unknown key into an import.
    if key not in _zone_names():
        raise ValueError(key)
    return zoneinfo.ZoneInfo(key)


def _checked_constructor(kind: Any) -> Callable[..., Any]:
    """Return a constructor that validates a date's or time's packed form, by calling `replace`."""
    return lambda *arguments: kind(*arguments).replace()


def _decimal(digits: str) -> Decimal:
    return Decimal(str.strip(digits))


# jobctl's own way to make each type that it reads. The pickle supplies only plain arguments.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "datetime.datetime": _checked_constructor(datetime),
    "datetime.date": _checked_constructor(date),
    "datetime.time": _checked_constructor(time),
    "datetime.timedelta": lambda *parts: timedelta(*map(int.__index__, parts)),
    "datetime.timezone": timezone,
    "zoneinfo.ZoneInfo._unpickle": _zone,
    "pytz._UTC": lambda: UTC,
    "decimal.Decimal": _decimal,
    "builtins.set": lambda items: set(_limit_collisions(items)),
    "builtins.frozenset": lambda items: frozenset(_limit_collisions(items)),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _latin1: text.encode("latin-1"),
}
_INEXACT = ("pytz._UTC", "_codecs.encode")  # what is made of these may only be near enough


def _limit_collisions(keys: list[Any]) -> list[Any]:
    """Return the keys, unless so many hashes collide that inserting would take quadratic time."""
    if len(keys) > _MAX_COLLISIONS and len(keys) - len(set(map(hash, keys))) > _MAX_COLLISIONS:
        raise _OverLimit(TOO_COMPLEX)
    return keys


class _Copier:
    """Turns the graph into plain values, and counts its steps, bytes and opaque objects."""

    def __init__(
        self, mappings: Collection[str], exact: bool, names: frozenset[PickledName]
    ) -> None:
        self.mappings, self.exact, self.names = mappings, exact, names
        self.steps = self.size = self.opaques = 0

    def copy(self, value: Any, depth: int) -> Any:
        """Return the plain value of a part of the graph, or raise _OverLimit."""
        self.steps += 1
        if self.steps > _MAX_STEPS:
            raise _OverLimit(TOO_COMPLEX)
        if not isinstance(value, tuple | _Node):
            self.size += value.__sizeof__() if value else 0
            if self.size > 2 * MAX_BYTES:
                raise _OverLimit(TOO_LARGE)
            return value
        if depth >= MAX_DEPTH:
            raise _OverLimit(TOO_DEEP)
        if isinstance(value, tuple):
            return tuple([self.copy(item, depth + 1) for item in value])
        return self._copy_node(value, depth)

    def _copy_node(self, node: _Node, depth: int) -> Any:
        """Return a list, dict or set for a container, and leave the rest to `_copy_object`."""
        is_mapping = node.kind == "dict" or (
            node.name == "collections.OrderedDict" and node.kind == "call" and not node.arguments
        )
        if node.kind in ("name", "call") and not is_mapping:
            return self._copy_object(node, depth)
        items = [self.copy(item, depth + 1) for item in node.items]
        if self.exact and node.state:  # attributes, beside the items
            return self._opaque(node)
        if is_mapping:
            kind = OrderedDict if self.exact and node.name else dict
            return kind(zip(_limit_collisions(items[::2]), items[1::2], strict=True))
        if node.kind == "list":
            return items
        return (set if node.kind == "set" else frozenset)(_limit_collisions(items))

    def _copy_object(self, node: _Node, depth: int) -> Any:
        """Return an instance of a type that jobctl can make itself, and else an Opaque."""
        is_altered = node.state or node.items or node.name in _INEXACT
        try:
            if node.kind == "call" and node.name == "uuid.UUID":
                state = self.copy(node.state, depth + 1)
                return UUID(int=int.__index__(state["int"]), is_safe=SafeUUID(state.get("is_safe")))
            if (
                node.kind == "call"
                and node.name in _CONSTRUCTORS
                and not (self.exact and is_altered)
            ):
                return _CONSTRUCTORS[node.name](*self.copy(node.arguments, depth + 1))
            if node.kind == "call" and node.name in self.mappings:
                return dict(*self.copy(node.arguments, depth + 1))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
            pass  # such as a time in a zone of another library
        return self._opaque(node)

    def _opaque(self, node: _Node) -> PickledObject:
        self.opaques += 1
        return PickledObject(node.name, self.names, is_instance=node.kind != "name")
