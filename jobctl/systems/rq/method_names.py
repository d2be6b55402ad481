"""The wire names of jobs that call a method, such as `jobs.Sync.handle`.

RQ stores the method's bare name, and then the pickled class or instance. The reader and the guard
both take the class from those bytes, so that they agree.
"""

import pickletools
from contextlib import suppress
from typing import NamedTuple

_SKIPPED = {"PROTO", "FRAME", "MARK", "MEMOIZE", "BINPUT"}
_HEAD = 1024  # bytes, within which the class is named


class MethodName(NamedTuple):
    """The parts of a method's wire name."""

    module: str
    owner: str  # the class, with dots if it is nested
    method: str

    @property
    def class_path(self) -> str:
        return f"{self.module}.{self.owner}"

    def __str__(self) -> str:
        return f"{self.class_path}.{self.method}"


def is_class_path(path: str) -> bool:
    """Return whether an import path ends in a capitalized name, as that of a class does."""
    return "." in path and _is_class_name(path.rpartition(".")[2])


def _is_class_name(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def split_method_name(name: str) -> MethodName | None:
    """Return the parts of a wire name that is a method's, or None for any other."""
    *path, method = name.split(".")
    start = len(path)
    while start > 1 and _is_class_name(path[start - 1]):
        start -= 1
    if start == len(path):
        return None
    return MethodName(".".join(path[:start]), ".".join(path[start:]), method)


def stored_method(data: bytes) -> MethodName | None:
    """Return the method that a job's pickle calls, or None if it does not show the class.

    An instance may be pickled as the call of a function, as a Django model is. Only the capital
    letter tells a class from such a function.
    """
    texts: list[str] = []  # each is memoized as it comes, so this is also the pickle's memo
    with suppress(ValueError, LookupError, Warning):
        for opcode, argument, _ in pickletools.genops(data[:_HEAD]):
            if opcode.name.endswith("BINUNICODE"):
                texts.append(str(argument))
            elif opcode.name == "BINGET":
                texts.append(texts[int(argument or 0)])
            elif opcode.name == "GLOBAL":
                texts += str(argument).split(" ", 1)
                break
            elif opcode.name == "STACK_GLOBAL":
                break
            elif opcode.name not in _SKIPPED:
                return None
        method, module, owner = texts
        found = MethodName(module, owner, method)
        return found if is_class_path(found.class_path) and str(found).isprintable() else None
    return None
