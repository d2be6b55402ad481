"""The base of the guard's middleware, which turns a failure in a hook into a published doubt."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dramatiq.middleware import Middleware, MiddlewareError

from jobctl.guards import recording_failures


class GuardMiddleware(Middleware):
    """Dramatiq only logs an error in a hook, so a drain would go on trusting this worker."""

    def __init__(self) -> None:
        for name in vars(type(self)):
            if name.startswith(("before_", "after_")):
                setattr(self, name, partial(_call_hook, name, getattr(self, name)))


def _call_hook(name: str, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        hook(*args, **kwargs)
    except MiddlewareError:
        raise  # a refusal, which is meant for Dramatiq
    except Exception as error:
        recording_failures.report(name, f"what it saw in {name}", error)
