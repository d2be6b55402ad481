"""Tells a call that never entered its handler from a TypeError of the handler's own."""

import inspect
import traceback
from typing import Any


def did_not_bind(handler: Any, error: BaseException) -> bool:
    """Return whether `error` is Python refusing the arguments of the undecorated handler."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    return (
        code is not None
        and type(error) is TypeError
        and str(error).startswith(f"{code.co_qualname}() ")
        and all(frame.f_code is not code for frame, _ in traceback.walk_tb(error.__traceback__))
    )
