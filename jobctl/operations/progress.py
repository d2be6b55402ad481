"""How a long operation says that it is getting on."""

from collections.abc import Callable
from typing import TypeAlias

# Told how many more jobs have been dealt with.
Progress: TypeAlias = Callable[[int], None]


def unwatched(_: int) -> None:
    pass
