"""Lets pydantic read a `typing.TypedDict`, which it refuses before Python 3.12."""

import sys
import typing
from dataclasses import is_dataclass
from functools import partial
from types import new_class
from typing import Any

import typing_extensions

_HOOK = "__get_pydantic_core_schema__"


def allow_typeddicts(annotation: Any) -> None:
    """Add a pydantic hook to each `typing.TypedDict` within `annotation`.

    Raises NameError for a type that is not defined yet.
    """
    if sys.version_info >= (3, 12):
        return
    seen: dict[int, object] = {}  # it holds each hint, so that no id is used again
    pending = [annotation]
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        pending += _inner_hints(hint)
        if typing.is_typeddict(hint) and not hasattr(hint, _HOOK):
            setattr(hint, _HOOK, partial(_core_schema, _backported(hint)))


def _inner_hints(hint: Any) -> list[Any]:
    """Return the arguments and origin of a generic type, and the field types of a class."""
    inner = [*typing.get_args(hint), *filter(None, [typing.get_origin(hint)])]
    if isinstance(hint, type) and (
        typing_extensions.is_typeddict(hint) or is_dataclass(hint) or issubclass(hint, tuple)
    ):
        inner += typing.get_type_hints(hint, localns={**vars(hint), hint.__name__: hint}).values()
    return inner


def _backported(kind: Any) -> Any:
    """Return the same TypedDict as typing_extensions would have made it."""
    parameters = getattr(kind, "__parameters__", ())
    generic: Any = typing.Generic
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else []))
    body = {"__annotations__": kind.__annotations__, "__module__": kind.__module__}
    backported = new_class(kind.__name__, bases, exec_body=lambda names: names.update(body))
    for name in ("__required_keys__", "__optional_keys__", "__pydantic_config__"):
        if hasattr(kind, name):
            setattr(backported, name, getattr(kind, name))
    return backported


def _core_schema(backported: Any, source: Any, handler: Any) -> Any:
    """Return the pydantic-core schema of the backported type, in place of the original's."""
    arguments = typing.get_args(source)
    # Calling `handler` itself would fail on a type that is still being described.
    return handler.generate_schema(backported[arguments] if arguments else backported)
