"""The words with which the user started jobctl, for messages that suggest a command."""

from collections.abc import Iterator
from contextlib import contextmanager

_typed = ["jobctl"]


def program() -> str:
    """Return what a suggested command starts with: `jobctl`, or `./manage.py jobctl`.

    Call it where a message is made. A module's constant would keep the value of its import.
    """
    return _typed[-1]


@contextmanager
def started_as(words: str) -> Iterator[None]:
    """Have `program` return these words while a command runs."""
    _typed.append(words)
    try:
        yield
    finally:
        _typed.pop()
