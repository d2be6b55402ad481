"""Decorators with which an application declares what a handler's parameters do not show."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from jobctl.errors import RegistryError

Function = TypeVar("Function", bound=Callable[..., Any])

# Attributes of the function, which functools.wraps carries up through its decorators.
DECODES = "_jobctl_decodes"
EXTRA_KEYWORDS = "_jobctl_extra_keywords"
_PASSES_ARGUMENTS = "_jobctl_passes_arguments"
ANY_KEYWORD = "*"


def decodes(handler: Function) -> Function:
    """Declare that a handler gives its payload to `registry.decode`, and so needs `_v` in it."""
    return _declare(handler, DECODES, True)


def extra_keywords(*names: str) -> Callable[[Function], Function]:
    """Declare the keywords that a handler's `**kwargs` is meant to take, or "*" for any."""
    if not names or not all(isinstance(name, str) for name in names):
        raise RegistryError('Name the keywords: @jobctl.extra_keywords("trace_id"), or "*".')
    return lambda handler: _declare(handler, EXTRA_KEYWORDS, frozenset(names))


def passes_arguments(wrapper: Function) -> Function:
    """Declare that a decorator's wrapper, or a hook, leaves the handler's arguments as they are."""
    # The mark is the function itself, so that it does not count for a wrapper that copies it.
    return _declare(wrapper, _PASSES_ARGUMENTS, wrapper)


def may_change_arguments(wrapper: object) -> bool:
    """Whether a wrapper or hook lacks the `passes_arguments` declaration."""
    function = getattr(wrapper, "__func__", wrapper)
    return getattr(function, _PASSES_ARGUMENTS, None) is not function


def _declare(function: Function, attribute: str, value: object) -> Function:
    """Set an attribute on a function and return it. Anything but a function is refused."""
    if not inspect.isfunction(function):
        raise RegistryError(
            f"jobctl's declarations go on a function, not on a {type(function).__name__}. "
            "Put this one below the queue's own decorator, such as @app.task."
        )
    setattr(function, attribute, value)
    return function
