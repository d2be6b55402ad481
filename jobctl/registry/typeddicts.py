"""Lets pydantic read a `typing.TypedDict`, which it refuses before Python 3.12."""

import sys
import typing
from dataclasses import is_dataclass
from functools import partial
from types import new_class
from typing import Any

import typing_extensions

_HOOK = "__get_pydantic_core_schema__"


def allow_typeddicts(hint: Any, seen: tuple[object, ...] = ()) -> None:
    """Have each one within `hint` describe itself. Raises NameError for a type not yet defined."""
    if sys.version_info >= (3, 12) or any(hint is each for each in seen):
        return
    inner = [*typing.get_args(hint), *filter(None, [typing.get_origin(hint)])]
    if isinstance(hint, type) and (
        typing_extensions.is_typeddict(hint) or is_dataclass(hint) or issubclass(hint, tuple)
    ):
        inner += typing.get_type_hints(hint, localns={**vars(hint), hint.__name__: hint}).values()
    if typing.is_typeddict(hint) and not hasattr(hint, _HOOK):
        setattr(hint, _HOOK, partial(_describe, _twin(hint)))
    for each in inner:
        allow_typeddicts(each, (*seen, hint))


def _twin(kind: Any) -> Any:
    """The same type as typing_extensions would have made it."""
    parameters = getattr(kind, "__parameters__", ())
    generic: Any = typing.Generic
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else []))
    body = {"__annotations__": kind.__annotations__, "__module__": kind.__module__}
    twin = new_class(kind.__name__, bases, exec_body=lambda names: names.update(body))
    for name in ("__required_keys__", "__optional_keys__", "__pydantic_config__"):
        if hasattr(kind, name):
            setattr(twin, name, getattr(kind, name))
    return twin


def _describe(twin: Any, source: Any, handler: Any) -> Any:
    return handler(twin[arguments] if (arguments := typing.get_args(source)) else twin)
