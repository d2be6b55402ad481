"""Finds the arguments that an actor accepts, for verdicts and for the guard."""

from typing import Any

from dramatiq import Actor, GenericActor, Middleware

from jobctl.registry.signatures import Signature, overrides

# No middleware of these packages changes the arguments that are stored.
_HARMLESS = ("dramatiq", "django_dramatiq", "periodiq", "sentry_sdk", "jobctl")


def handler_of(actor: Any) -> Any:
    """Return the application's own function behind an actor."""
    function = actor.fn
    if isinstance(function, GenericActor):
        return function.perform
    # Dramatiq's own wrapper of an async actor passes its arguments on.
    if getattr(function, "__globals__", {}).get("__name__") == "dramatiq.asyncio":
        return function.__wrapped__
    return function


def actor_signature(actor: Any) -> Signature | None:
    """Return the actor's signature, noting any custom `__call__` that may change the arguments."""
    handler, hooks = handler_of(actor), overrides(type(actor), Actor, "__call__")
    if isinstance(actor.fn, GenericActor):
        hooks += overrides(type(actor.fn), GenericActor, "__call__")
    signature = Signature.of(handler)
    return signature and signature.behind("its __call__", *hooks)


def stored_signature(actor: Any, *middleware: type) -> Signature | None:
    """Return the actor's signature for a stored message, which passes this middleware first."""
    signature = actor_signature(actor)
    for kind in middleware:
        hooks = [
            hook
            for hook in overrides(kind, Middleware, "before_process_message")
            if getattr(hook, "__module__", "").partition(".")[0] not in _HARMLESS
        ]
        signature = signature and signature.behind(f"the middleware {kind.__name__}", *hooks)
    return signature
