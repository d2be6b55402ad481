"""Whether stored arguments bind to a handler."""

import ast
import dis
import inspect
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from inspect import Parameter
from itertools import takewhile
from typing import Any

from jobctl.formats.payload import VERSION_KEY
from jobctl.model import OK, Call, Ruling, Verdict
from jobctl.registry import schemas
from jobctl.registry.failures import PayloadError, Undecodable, label, listed, quoted
from jobctl.registry.loss import describe_loss
from jobctl.registry.models import Model
from jobctl.registry.schemas import Schema
from jobctl.registry.self_decoding import Decoding, decoding_of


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
    drops_keywords: bool = False  # and never looks at them
    # A decorator that changes the arguments may supply some, and take others for itself.
    decorated: bool = False
    # A decorator or hook has parameters of its own. Manifests do not record this, so for a call
    # that does not fit they say `undecodable`, where the application says `unchecked`.
    shares_arguments: bool = False
    decoding: Decoding = Decoding.NONE  # where it calls `registry.decode`
    # Hints that the worker does enforce. Given a value and the retired keys, each check raises
    # Undecodable, or says what is lost.
    enforced: Mapping[str, Callable[[Any, frozenset[str]], str | None]] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        self.keywords = frozenset(self.hints).difference(self.positional[: self.positional_only])
        self.decodes = self.decoding is not Decoding.NONE
        self.reads_version = VERSION_KEY in self.keywords or (self.decodes and self.more_keywords)
        self.is_certain = not (self.decorated or self.shares_arguments)
        self._binds = lru_cache(256)(self._bind)
        self._rulings = lru_cache(256)(self._rule)

    @classmethod
    def of(cls, handler: Callable[..., Any], *, supplied: int = 0) -> "Signature | None":
        """None where it is hidden. `supplied` counts the worker's own leading arguments."""
        try:
            function, wrappers = _unwrapped(handler)
            parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        except (TypeError, ValueError):
            return None
        named = [each for each in parameters if each.kind not in _VARIADIC]
        rest = {each.kind: each.name for each in parameters if each.kind in _VARIADIC}
        if not named and len(rest) == 2 and _closes_over_function(function):
            return None
        for _ in range(supplied):
            if named and named[0].kind in _POSITIONAL:
                del named[0]
        namespace = getattr(function, "__globals__", {})
        keywords = rest.get(Parameter.VAR_KEYWORD)
        return cls(
            hints={each.name: _hint(each.annotation, namespace) for each in named},
            required=frozenset(each.name for each in named if each.default is Parameter.empty),
            positional=[each.name for each in named if each.kind in _POSITIONAL],
            positional_only=sum(each.kind is Parameter.POSITIONAL_ONLY for each in named),
            more_positional=Parameter.VAR_POSITIONAL in rest,
            more_keywords=keywords is not None,
            drops_keywords=keywords is not None and not _reads(function, keywords),
            decorated=not all(_passes_through(each.__code__) for each in wrappers),
            shares_arguments=any(inspect.getargs(each.__code__).args for each in wrappers),
            decoding=decoding_of(handler),
        )

    @cached_property
    def types(self) -> dict[str, Schema]:
        return {name: _hint_schema(hint) for name, hint in self.hints.items()}

    def check(self, call: Call) -> None:
        """Raise Undecodable if the call cannot bind, or PayloadError if that cannot be told."""
        if problem := self._binds(len(call.args) + (call.result_at is not None), *call.kwargs):
            raise (Undecodable if problem.verdict is Verdict.UNDECODABLE else PayloadError)(
                problem.detail
            )

    def refuse_misfit(self, call: Call) -> None:
        """For a worker, which runs what cannot be told: raise Undecodable, and nothing else."""
        if self.is_certain:
            self.check(call)

    def rule(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Ruling:
        ruling = self._rulings(tuple(kwargs), *map(type, args), *map(type, kwargs.values()))
        if self.enforced and ruling.verdict in (Verdict.OK, Verdict.LOSSY):
            loss = self.enforce(args, kwargs)
            return Ruling(Verdict.LOSSY, loss) if loss else ruling
        return ruling

    def enforce(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], retired: frozenset[str] = frozenset()
    ) -> str | None:
        """Run the worker's own checks on a call that binds, and say what is lost."""
        given = {**dict(zip(self.positional, args, strict=False)), **kwargs}
        loss = None
        for name, check in self.enforced.items():
            if given.get(name, AWAITED) is not AWAITED:
                loss = check(given[name], retired) or loss
        return loss

    def _bind(self, count: int, *keys: str) -> Ruling | None:
        filled = self.positional[:count]
        problems = []
        if count > len(self.positional) and not self.more_positional:
            problems.append(f"takes {len(self.positional)} positional arguments, given {count}")
        if twice := [key for key in keys if key in filled and key in self.keywords]:
            problems.append(f"gets {quoted(twice)} both by position and by keyword")
        if not self.more_keywords and (unknown := set(keys) - self.keywords):
            problems.append(f"takes no argument {quoted(sorted(map(label, unknown)))}")
        absent = self.required.difference(filled, self.keywords.intersection(keys))
        missing = f"needs the missing argument {quoted(sorted(absent))}"
        detail = "handler " + " and ".join([*problems, missing] if absent else problems)
        if not self.is_certain and (absent or problems):
            remedy = "changes that" if problems else "supplies it"
            return Ruling(Verdict.UNCHECKED, f"{detail}, unless its decorator {remedy}")
        return Ruling(Verdict.UNDECODABLE, detail) if absent or problems else None

    def _rule(self, keys: tuple[str, ...], *kinds: type) -> Ruling:
        count = len(kinds) - len(keys)
        if problem := self._bind(count, *keys):
            return problem
        given = dict(zip(self.positional, kinds[:count], strict=False))
        given.update(zip(keys, kinds[count:], strict=True))
        notes = [
            f"argument '{name}' is hinted {schemas.type_name(self.types[name])}, found {found}"
            for name, kind in given.items()
            if name in self.hints and name not in self.enforced
            if (found := schemas.json_type(kind)) != kind.__name__
            if not any(schemas.admits(each, found) for each in schemas.branches(self.types[name]))
        ]
        swallowed = sorted(map(label, set(keys) - self.keywords - {VERSION_KEY}))
        defaulted = [name for name in self.hints if name not in given]
        if swallowed and defaulted:
            if self.drops_keywords:
                return Ruling(Verdict.LOSSY, describe_loss(swallowed, defaulted))
            notes.append(
                f"{quoted(swallowed)} goes to **kwargs while {quoted(defaulted)} takes its default"
            )
        return Ruling(Verdict.OK, note=listed(notes, "; ")) if notes else OK


def _unwrapped(handler: Any) -> tuple[Any, list[Any]]:
    """The function whose parameters decide, and the catch-all wrappers in front of it."""
    wrappers = []

    def decides(function: Any) -> bool:
        if not hasattr(function, "__code__"):
            return False
        takes_any = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if takes_any and not hasattr(function, "__signature__"):
            wrappers.append(function)
            return False
        return True

    if inspect.ismethod(handler):
        inner = inspect.unwrap(handler.__func__, stop=decides)
        return type(handler)(inner, handler.__self__), wrappers
    return inspect.unwrap(handler, stop=decides), wrappers


def intercepts_call(kind: type, base: type) -> bool:
    """Whether a `__call__` that `kind` puts in front of `base`'s may change the arguments."""
    for each in takewhile(lambda each: each is not base, kind.__mro__):
        if method := vars(each).get("__call__"):
            code = getattr(method, "__code__", None)
            if not (code and _passes_through(code) and len(inspect.getargs(code).args) == 1):
                return True
    return False


@lru_cache(256)
def _passes_through(code: Any) -> bool:
    """Whether a wrapper does nothing with its arguments but hand them on, as they are."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return False
    _, star, double_star = inspect.getargs(code)
    nodes = list(ast.walk(tree))
    uses = sum(isinstance(node, ast.Name) and node.id in (star, double_star) for node in nodes)
    plain = ", ".join([f"*{star}"] * bool(star) + [f"**{double_star}"] * bool(double_star))
    calls = sum(
        isinstance(node, ast.Call) and ast.unparse(node).endswith(f"({plain})") for node in nodes
    )
    return 0 < uses == calls * (bool(star) + bool(double_star))


def _closes_over_function(function: Any) -> bool:
    """The mark of a decorator written without functools.wraps."""
    cells = getattr(function, "__closure__", None) or ()
    return any(inspect.isfunction(cell.cell_contents) for cell in cells)


def _reads(function: Any, variable: str) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or "locals" in code.co_names:
        return True
    return any(
        variable in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
        for step in dis.get_instructions(code)
        if step.opname.startswith("LOAD_") or "_LOAD_" in step.opname
    )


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
