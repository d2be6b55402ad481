"""Reads a handler's parameters, and checks whether stored arguments bind to them."""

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
from jobctl.model import OK, Call, CheckResult, Verdict
from jobctl.registry import handler_decorators, schemas
from jobctl.registry.failures import OPAQUE, Undecodable, label, listed, quoted, result_for_error
from jobctl.registry.payload_validation import Model
from jobctl.registry.schemas import Schema

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Hints are evaluated when they are read, and may name what only a type checker imports.
    _HINTS_AS_THEY_ARE = {"annotation_format": Format.FORWARDREF}
else:
    _HINTS_AS_THEY_ARE: dict[str, Any] = {}


class Awaited:
    """A placeholder for the result that a chain will pass on, which does not exist yet."""


AWAITED = Awaited()
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def positional_arguments(call: Call) -> Sequence[Any]:
    """Return the positional arguments that the handler will get, with AWAITED for a result."""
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
        self._cached_bind = lru_cache(256)(self._bind)
        # One object for each, since decisions are kept by signature.
        self._with_intermediary = cache(
            lambda intermediary: replace(self, intermediary=intermediary)
        )
        self._cached_notes = lru_cache(256)(self._hint_mismatches)

    @classmethod
    def of(cls, handler: Callable[..., Any], *, supplied: int = 0) -> "Signature | None":
        """Return a handler's signature, or None if it is hidden.

        `supplied` counts the leading arguments that the worker passes itself.
        """
        try:
            function, wrappers = _unwrap(handler)
            found = inspect.signature(function, follow_wrapped=False, **_HINTS_AS_THEY_ARE)
        except (TypeError, ValueError):
            return None
        kinds = [each.kind for each in found.parameters.values()]
        extra_keywords = getattr(handler, handler_decorators.EXTRA_KEYWORDS, frozenset[str]())
        if tuple(kinds) == _VARIADIC and not extra_keywords and _may_be_wrapper(function):
            return None
        named = _named_parameters(found, supplied)
        namespace = getattr(function, "__globals__", {})
        signature = cls(
            hints={each.name: _evaluate_hint(each.annotation, namespace) for each in named},
            required=frozenset(each.name for each in named if each.default is Parameter.empty),
            positional=[each.name for each in named if each.kind in _POSITIONAL],
            positional_only=sum(each.kind is Parameter.POSITIONAL_ONLY for each in named),
            more_positional=Parameter.VAR_POSITIONAL in kinds,
            more_keywords=Parameter.VAR_KEYWORD in kinds,
            extra_keywords=extra_keywords,
            decodes=hasattr(handler, handler_decorators.DECODES),
        )
        return signature.behind("its decorator", *wrappers)

    def behind(self, intermediary: str, *hooks: object) -> "Signature":
        """Return this signature, marked as uncertain if one of `hooks` may change the arguments.

        `intermediary` names the hooks in messages.
        """
        if self.is_certain and any(map(handler_decorators.may_change_arguments, hooks)):
            return self._with_intermediary(intermediary)
        return self

    def certain(self) -> "Signature":
        """Return this signature without its intermediary, for a call that has passed through it."""
        return self._with_intermediary(None)

    def without_first(self) -> "Signature":
        """Return this signature without its first positional parameter, such as `self`."""
        first = self.positional[:1]
        return replace(
            self,
            hints={name: hint for name, hint in self.hints.items() if name not in first},
            required=self.required.difference(first),
            positional=self.positional[1:],
            positional_only=max(0, self.positional_only - 1),
        )

    def expects(self, key: str) -> bool:
        """Whether `**kwargs` is declared to take this keyword."""
        return not self.extra_keywords.isdisjoint((key, handler_decorators.ANY_KEYWORD))

    @cached_property
    def types(self) -> dict[str, Schema]:
        """The schema of each parameter's type hint."""
        return {name: _hint_schema(hint) for name, hint in self.hints.items()}

    def check(self, call: Call, model: Model | None = None) -> CheckResult:
        """Return the result on a call, or raise Undecodable if the handler is sure to refuse it.

        Where a contract has made the call, its `model` says which keys are lost.
        """
        count = len(call.args) if call.result_at is None else len(call.args) + 1
        check_result = self._cached_bind(count, *call.kwargs)
        if check_result.verdict is Verdict.UNDECODABLE:
            raise Undecodable(check_result.detail)
        if check_result.verdict is Verdict.UNCHECKED:
            return check_result
        if call.has_opaque:
            return CheckResult(Verdict.UNCHECKED, OPAQUE)
        if self.enforced and (found := self._check_enforced_hints(call, model)) is not OK:
            return found
        return OK if model else check_result

    def notes(self, call: Call) -> CheckResult:
        """Return `ok`, with a note of each argument that is not of its hinted type."""
        args, kwargs = positional_arguments(call), call.kwargs
        return self._cached_notes(tuple(kwargs), *map(type, args), *map(type, kwargs.values()))

    def _check_enforced_hints(self, call: Call, model: Model | None) -> CheckResult:
        """Validate the arguments whose hints the worker itself enforces."""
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
            return CheckResult(
                Verdict.UNCHECKED, f"{error}, unless {self.intermediary} changes that"
            )
        except Exception as error:  # the worker will meet it too, and retry as it always does
            return result_for_error(error)
        return CheckResult(Verdict.LOSSY, loss) if loss else OK

    def _bind(self, count: int, *keys: str) -> CheckResult:
        """Return the result on a call with `count` positional arguments and these keywords."""
        given = self.keywords.intersection(keys).union(self.positional[:count])
        problems = self._unwanted_arguments(count, keys)
        remedy = "changes that" if problems else "supplies it"
        if absent := self.required - given:
            problems.append(f"needs the missing argument {quoted(sorted(absent))}")
        if problems:
            detail = "handler " + " and ".join(problems)
            if self.is_certain:
                return CheckResult(Verdict.UNDECODABLE, detail)
            return CheckResult(Verdict.UNCHECKED, f"{detail}, unless {self.intermediary} {remedy}")
        unknown = set(keys) - self.keywords - {VERSION_KEY}
        swallowed = sorted(label(key) for key in unknown if not self.expects(key))
        defaulted = [name for name in self.hints if name not in given and name != VERSION_KEY]
        if swallowed and defaulted:
            detail = f"stored key {quoted(swallowed)} goes to **kwargs"
            return CheckResult(
                Verdict.LOSSY, f"{detail} while {quoted(defaulted)} takes its default"
            )
        return OK

    def _unwanted_arguments(self, count: int, keys: Sequence[str]) -> list[str]:
        """Describe the arguments of a call that are too many, given twice or unknown."""
        problems = []
        if count > len(self.positional) and not self.more_positional:
            problems.append(f"takes {len(self.positional)} positional arguments, given {count}")
        filled = self.positional[:count]
        if twice := [key for key in keys if key in filled and key in self.keywords]:
            problems.append(f"gets {quoted(twice)} both by position and by keyword")
        unknown = set(keys) - self.keywords
        if unknown and not self.more_keywords:
            problems.append(f"takes no argument {quoted(sorted(map(label, unknown)))}")
        return problems

    def _hint_mismatches(self, keys: tuple[str, ...], *kinds: type) -> CheckResult:
        """Do the work of `notes`. `kinds` has the positional types, then the keywords' types."""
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
        return CheckResult(Verdict.OK, note=listed(notes, "; ")) if notes else OK


def _named_parameters(signature: inspect.Signature, supplied: int) -> list[Parameter]:
    """Return the parameters but for `*args`, `**kwargs` and the first `supplied` positions."""
    named = [each for each in signature.parameters.values() if each.kind not in _VARIADIC]
    positional = sum(each.kind in _POSITIONAL for each in named)
    return named[min(supplied, positional) :]


def _unwrap(handler: Any) -> tuple[Any, list[Any]]:
    """Return the function whose parameters count, and the catch-all wrappers in front of it."""
    wrappers = []

    def has_own_parameters(function: Any) -> bool:
        if inspect.isfunction(function):
            own = inspect.signature(function, follow_wrapped=False, **_HINTS_AS_THEY_ARE)
            takes_any = any(each.kind in _VARIADIC for each in own.parameters.values())
            if not takes_any or hasattr(function, "__signature__"):
                return True
        wrappers.append(function)
        return False

    if inspect.ismethod(handler):
        inner = inspect.unwrap(handler.__func__, stop=has_own_parameters)
        return type(handler)(inner, handler.__self__), wrappers
    return inspect.unwrap(handler, stop=has_own_parameters), wrappers


def overrides(kind: type, base: type, method: str) -> list[object]:
    """Return the definitions of `method` that `kind` puts in front of `base`'s."""
    own = kind.__mro__[: kind.__mro__.index(base)] if base in kind.__mro__ else kind.__mro__
    return [vars(each)[method] for each in own if method in vars(each)]


def _may_be_wrapper(catch_all: Any) -> bool:
    """Whether a function of only `*args, **kwargs` may wrap another, as its closure shows."""
    if not inspect.isroutine(catch_all):
        return True
    with suppress(ValueError):  # a variable that is not set yet
        cells = getattr(catch_all, "__closure__", None) or ()
        return any(callable(cell.cell_contents) for cell in cells)
    return True


def _evaluate_hint(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Return an annotation as a type, or Any if it is absent or cannot be evaluated."""
    if not isinstance(annotation, str):
        return Any if annotation is Parameter.empty else annotation
    # One by one, so that a name imported only for type checkers does not hide the other hints.
    holder = type("Holder", (), {"__annotations__": {"hint": annotation}})
    with suppress(Exception):
        return typing.get_type_hints(holder, namespace, {}, include_extras=True)["hint"]
    return Any


def _hint_schema(hint: Any) -> Schema:
    """Return the schema of a type hint. A hint from a manifest is a schema already."""
    if isinstance(hint, dict):
        return hint
    # A hint can be anything at all. One that pydantic cannot describe says nothing.
    with suppress(Exception):
        return _cached_schema(hint)
    return {}


@lru_cache(1024, typed=True)
def _cached_schema(hint: Any) -> Schema:
    return Model(hint).schema
