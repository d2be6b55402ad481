"""Lets an application's own serializer run on stored bytes, without the unpickling of classes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

_attempts: ContextVar[list[str] | None] = ContextVar("jobctl_unpickled", default=None)


class ClassBlocked(Exception):
    """A pickle named a class or a function."""


@contextmanager
def classes_blocked() -> Iterator[None]:
    """Stop any pickle within the block from loading a class or function.

    Raises ClassBlocked after an attempt, even one that the serializer has caught.
    """
    _install_audit_hook()
    attempts: list[str] = []
    outer = _attempts.set(attempts)
    try:
        yield
    except Exception:
        if not attempts:
            raise
    finally:
        _attempts.reset(outer)
    if attempts:
        raise ClassBlocked


@cache
def _install_audit_hook() -> None:
    """Add the hook that Python calls before a pickle imports a name. It is never removed."""

    def refuse(event: str, _: object) -> None:
        if event == "pickle.find_class" and (attempts := _attempts.get()) is not None:
            attempts.append(event)
            raise ClassBlocked

    sys.addaudithook(refuse)
