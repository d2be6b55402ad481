"""Whether stored arguments bind to a handler."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from inspect import Parameter
from typing import Any

from jobctl.formats.payload import VERSION_KEY
from jobctl.model import OK, Call, Ruling, Verdict
from jobctl.registry import declarations, schemas
from jobctl.registry.failures import OPAQUE, Undecodable, label, listed, quoted, ruling_on
from jobctl.registry.models import Model
from jobctl.registry.schemas import Schema

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Hints are evaluated when they are read, and may name what only a type checker imports.
    _HINTS_AS_THEY_ARE = {"annotation_format": Format.FORWARDREF}
else:
    _HINTS_AS_THEY_ARE: dict[str, Any] = {}


class Awaited:
    """The result that a chain will pass on, which does not exist yet."""


AWAITED = Awaited()
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def positional_arguments(call: Call) -> Sequence[Any]:
    """The arguments that the handler will get, with a chain's result among them."""
    if call.result_at is None:
        return call.args
    return (AWAITED, *call.args) if call.result_at == 0 else (*call.args, AWAITED)


@dataclass(eq=False)
class Signature:
    """A handler's parameters, less those that the worker supplies itself."""

    # Each parameter's type hint, or its schema where it comes from a manifest.
    hints: Mapping[str, Any]
    required: frozenset[str]
    positional: Sequence[str]
    positional_only: int = 0
    more_positional: bool = False  # it has *args
    more_keywords: bool = False  # it has **kwargs
    extra_keywords: frozenset[str] = frozenset()  # what those are declared to take
    decodes: bool = False  # it is declared to call `registry.decode`
    # What gets the arguments first, and may add some or take some: "its decorator".
    intermediary: str | None = None
    # Hints that the worker does enforce. Given a value and the retired keys, each check raises
    # Undecodable, or says what is lost.
    enforced: Mapping[str, Callable[[Any, frozenset[str]], str | None]] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        self.keywords = frozenset(self.hints).difference(self.positional[: self.positional_only])
        self.reads_version = VERSION_KEY in self.keywords or (self.decodes and self.more_keywords)
        self.is_certain = self.intermediary is None
        self._binds = lru_cache(256)(self._bind)
        # One object for each, since decisions are kept by signature.
        self._behind = cache(lambda intermediary: replace(self, intermediary=intermediary))
        self._notes = lru_cache(256)(self._note)

    @classmethod
    def of(cls, handler: Callable[..., Any], *, supplied: int = 0) -> "Signature | None":
        """None where it is hidden. `supplied` counts the worker's own leading arguments."""
        try:
            function, wrappers = _unwrapped(handler)
            found = inspect.signature(function, follow_wrapped=False, **_HINTS_AS_THEY_ARE)
        except (TypeError, ValueError):
            return None
        named = [each for each in found.parameters.values() if each.kind not in _VARIADIC]
        rest = {each.kind for each in found.parameters.values() if each.kind in _VARIADIC}
        extra_keywords = getattr(handler, declarations.EXTRA_KEYWORDS, frozenset[str]())
        if not (named or extra_keywords) and len(rest) == 2 and _may_hold_the_handler(function):
            return None
        for _ in range(supplied):
            if named and named[0].kind in _POSITIONAL:
                del named[0]
        namespace = getattr(function, "__globals__", {})
        signature = cls(
            hints={each.name: _hint(each.annotation, namespace) for each in named},
            required=frozenset(each.name for each in named if each.default is Parameter.empty),
            positional=[each.name for each in named if each.kind in _POSITIONAL],
            positional_only=sum(each.kind is Parameter.POSITIONAL_ONLY for each in named),
            more_positional=Parameter.VAR_POSITIONAL in rest,
            more_keywords=Parameter.VAR_KEYWORD in rest,
            extra_keywords=extra_keywords,
            decodes=hasattr(handler, declarations.DECODES),
        )
        return signature.behind("its decorator", *wrappers)

    def behind(self, intermediary: str, *hooks: object) -> "Signature":
        """This signature, where `hooks` get the arguments first. They may be declared harmless."""
        if self.is_certain and any(map(declarations.may_change_arguments, hooks)):
            return self._behind(intermediary)
        return self

    def certain(self) -> "Signature":
        """This signature, for a call that is known to have reached the function itself."""
        return self._behind(None)

    def expects(self, key: str) -> bool:
        """Whether `**kwargs` is declared to take this keyword."""
        return not self.extra_keywords.isdisjoint((key, declarations.ANY_KEYWORD))

    @cached_property
    def types(self) -> dict[str, Schema]:
        return {name: _hint_schema(hint) for name, hint in self.hints.items()}

    def rule(self, call: Call, model: Model | None = None) -> Ruling:
        """Raises Undecodable where the handler is certain to refuse the call.

        Where a contract has made the call, its `model` says which keys are lost.
        """
        ruling = self._binds(len(call.args) + (call.result_at is not None), *call.kwargs)
        if ruling.verdict is Verdict.UNDECODABLE:
            raise Undecodable(ruling.detail)
        if ruling.verdict is Verdict.UNCHECKED:
            return ruling
        if call.has_opaque:
            return Ruling(Verdict.UNCHECKED, OPAQUE)
        if self.enforced and (found := self._enforce(call, model)) is not OK:
            return found
        return OK if model else ruling

    def notes(self, call: Call) -> Ruling:
        """`ok`, with a note of each argument that is not of its hinted type."""
        args, kwargs = positional_arguments(call), call.kwargs
        return self._notes(tuple(kwargs), *map(type, args), *map(type, kwargs.values()))

    def _enforce(self, call: Call, model: Model | None) -> Ruling:
        args = positional_arguments(call)
        given = {**dict(zip(self.positional, args, strict=False)), **call.kwargs}
        loss = None
        try:
            for name, check in self.enforced.items():
                if given.get(name, AWAITED) is not AWAITED:
                    loss = check(given[name], model.retired if model else frozenset()) or loss
        except Undecodable as error:
            if self.is_certain:
                raise
            return Ruling(Verdict.UNCHECKED, f"{error}, unless {self.intermediary} changes that")
        except Exception as error:  # the worker will meet it too, and retry as it always does
            return ruling_on(error)
        return Ruling(Verdict.LOSSY, loss) if loss else OK

    def _bind(self, count: int, *keys: str) -> Ruling:
        filled = self.positional[:count]
        unknown = set(keys) - self.keywords
        problems = []
        if count > len(self.positional) and not self.more_positional:
            problems.append(f"takes {len(self.positional)} positional arguments, given {count}")
        if twice := [key for key in keys if key in filled and key in self.keywords]:
            problems.append(f"gets {quoted(twice)} both by position and by keyword")
        if unknown and not self.more_keywords:
            problems.append(f"takes no argument {quoted(sorted(map(label, unknown)))}")
        given = self.keywords.intersection(keys).union(filled)
        remedy = "changes that" if problems else "supplies it"
        if absent := self.required - given:
            problems.append(f"needs the missing argument {quoted(sorted(absent))}")
        if problems:
            detail = "handler " + " and ".join(problems)
            if self.is_certain:
                return Ruling(Verdict.UNDECODABLE, detail)
            return Ruling(Verdict.UNCHECKED, f"{detail}, unless {self.intermediary} {remedy}")
        swallowed = sorted(label(key) for key in unknown - {VERSION_KEY} if not self.expects(key))
        defaulted = [name for name in self.hints if name not in given and name != VERSION_KEY]
        if swallowed and defaulted:
            detail = f"stored key {quoted(swallowed)} goes to **kwargs"
            return Ruling(Verdict.LOSSY, f"{detail} while {quoted(defaulted)} takes its default")
        return OK

    def _note(self, keys: tuple[str, ...], *kinds: type) -> Ruling:
        count = len(kinds) - len(keys)
        given = dict(zip(self.positional, kinds[:count], strict=False))
        given.update(zip(keys, kinds[count:], strict=True))
        notes = [
            f"argument '{name}' is hinted {schemas.type_name(self.types[name])}, found {found}"
            for name, kind in given.items()
            if name in self.hints and name not in self.enforced
            if (found := schemas.json_type(kind)) != kind.__name__
            if not any(schemas.admits(each, found) for each in schemas.branches(self.types[name]))
        ]
        return Ruling(Verdict.OK, note=listed(notes, "; ")) if notes else OK


def _unwrapped(handler: Any) -> tuple[Any, list[Any]]:
    """The function whose parameters decide, and the catch-all wrappers in front of it."""
    wrappers = []

    def decides(function: Any) -> bool:
        if inspect.isfunction(function):
            own = inspect.signature(function, follow_wrapped=False, **_HINTS_AS_THEY_ARE)
            takes_any = any(each.kind in _VARIADIC for each in own.parameters.values())
            if not takes_any or hasattr(function, "__signature__"):
                return True
        wrappers.append(function)
        return False

    if inspect.ismethod(handler):
        inner = inspect.unwrap(handler.__func__, stop=decides)
        return type(handler)(inner, handler.__self__), wrappers
    return inspect.unwrap(handler, stop=decides), wrappers


def overrides(kind: type, base: type, method: str) -> list[object]:
    """The definitions of `method` that `kind` puts in front of `base`'s."""
    own = kind.__mro__[: kind.__mro__.index(base)] if base in kind.__mro__ else kind.__mro__
    return [vars(each)[method] for each in own if method in vars(each)]


def _may_hold_the_handler(catch_all: Any) -> bool:
    """Only a function that holds no other is known not to be a decorator's wrapper."""
    if not inspect.isroutine(catch_all):
        return True
    with suppress(ValueError):  # a variable that is not set yet
        cells = getattr(catch_all, "__closure__", None) or ()
        return any(callable(cell.cell_contents) for cell in cells)
    return True


def _hint(annotation: Any, namespace: dict[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return Any if annotation is Parameter.empty else annotation
    # One by one, so that a name imported only for type checkers does not hide the other hints.
    holder = type("Holder", (), {"__annotations__": {"hint": annotation}})
    with suppress(Exception):
        return typing.get_type_hints(holder, namespace, {}, include_extras=True)["hint"]
    return Any


def _hint_schema(hint: Any) -> Schema:
    if isinstance(hint, dict):
        return hint
    # A hint can be anything at all. One that pydantic cannot describe says nothing.
    with suppress(Exception):
        return _cached_schema(hint)
    return {}


@lru_cache(1024, typed=True)
def _cached_schema(hint: Any) -> Schema:
    return Model(hint).schema
