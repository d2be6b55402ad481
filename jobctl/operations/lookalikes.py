"""Names that a tired person may have meant."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

_VERSION_SUFFIX = re.compile(r"(?:[-_.:@/ ][vV]?|(?<=[a-z])V)(\d+)$")
_ALIKE = 0.8


def lookalikes(name: str, others: Iterable[str | None]) -> list[str]:
    return sorted({other for other in others if other and other != name and _alike(name, other)})


def _alike(first: str, second: str) -> bool:
    # A pattern or a module is no wire name, and would match nothing.
    if fnmatchcase(second, first) or second.startswith((f"{first}.", f"{first}:")):
        return _split(second)[0] != first
    (stem, version), (other_stem, other_version) = _split(first), _split(second)
    if version != other_version:
        return False
    whole, other_whole = _letters(stem), _letters(other_stem)
    if whole in _tails(other_stem) or other_whole in _tails(stem):
        return True
    # A shared module path makes any two functions look close, so only their own names count.
    own, other_own = (_letters(each.rpartition(".")[2]) for each in (stem, other_stem))
    return (
        sorted(own) == sorted(other_own)
        or SequenceMatcher(None, own[-200:], other_own[-200:]).ratio() >= _ALIKE
    )


def _split(name: str) -> tuple[str, str | None]:
    suffix = _VERSION_SUFFIX.search(name)
    return (name[: suffix.start()], suffix[1]) if suffix else (name, None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _tails(name: str) -> set[str]:
    """The name, and the name without each of its prefixes."""
    parts = re.split(r"[.:/]", name)[-20:]
    return {_letters("".join(parts[start:])) for start in range(len(parts))}
