"""Judges what a dispatcher calls. That is a task such as `run_job(path, *args, **kwargs)`."""

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jobctl.model import Body, Call, CheckResult, Verdict
from jobctl.registry.app_handlers import Handler
from jobctl.registry.handler_decorators import ANY_KEYWORD

if TYPE_CHECKING:  # it needs pydantic, which a command with no registry should not wait for
    from jobctl.registry.signatures import Signature

_PASSING = (Verdict.OK, Verdict.LOSSY)
_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")


def may_dispatch(signature: "Signature") -> bool:
    """Return whether a handler takes any arguments, and has not declared that it means to."""
    takes_any = signature.more_positional and signature.more_keywords
    return takes_any and ANY_KEYWORD not in signature.extra_keywords


def doubt_dispatch(
    check: Callable[[Body], Any], name: str, signature: "Signature", body: Body
) -> Any:
    """Apply `check`, but answer `unchecked` if the job's first argument is like an import path."""
    check_result = check(body)
    # The result is bytes where the job is left to a decoder.
    passes = isinstance(check_result, CheckResult) and check_result.verdict in _PASSING
    if not (passes and isinstance(body, Call)):
        return check_result
    if body.args:
        path, first = "0", body.args[0]
    elif signature.positional:
        path = signature.positional[0]
        first = body.kwargs.get(path)
    else:
        return check_result
    if not (isinstance(first, str) and _IMPORT_PATH.fullmatch(first)):
        return check_result
    return CheckResult(
        Verdict.UNCHECKED,
        f'it may only call the import path in its first argument: under [names."{name}"] set '
        f'dispatch = "{path}" if so, and else allow = ["unchecked"]',
    )


def class_handler(name: str, kind: type) -> Handler:
    """Return the handler for a class that a dispatcher makes, and whose `run` method it calls."""
    from jobctl.registry.signatures import Signature

    run = getattr(kind, "run", None)
    if not callable(run) or inspect.isabstract(kind):
        return Handler(name, hidden="it is a class that is abstract, or has no run method")
    constructor = Signature.of(kind)
    if constructor and constructor.hints:
        return Handler(name, hidden="the arguments may go to its constructor or to its run method")
    signature = Signature.of(run, supplied=int(takes_self(kind, "run")))
    if signature and signature.more_keywords and not signature.extra_keywords:
        # Such classes tend to declare their variables in a way of their own.
        return Handler(name, hidden="its run method takes **kwargs, which hides a renamed argument")
    return Handler(name, lambda: signature)


def takes_self(kind: type, method: str) -> bool:
    """Return whether an attribute of a class is a method of its instances."""
    declared = inspect.getattr_static(kind, method, None)
    return hasattr(declared, "__get__") and not isinstance(declared, staticmethod | classmethod)
