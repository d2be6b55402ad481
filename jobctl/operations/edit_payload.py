"""The changes that `edit` makes to a payload."""

import hashlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.errors import NotEditable
from jobctl.formats import payload_paths
from jobctl.formats.payload import VERSION_KEY, call_payload
from jobctl.formats.payload_paths import ABSENT, Path, Place, spelled
from jobctl.model import Call, Payload
from jobctl.registry import call_binding
from jobctl.registry.checker import Checker
from jobctl.registry.failures import PayloadError, result_for_error
from jobctl.registry.schemas import json_type

Locate = Callable[[Path], Place | None]


@dataclass(frozen=True)
class Revision:
    """Keys are renamed, dropped and set, in that order, and the result is then upcast."""

    renames: Sequence[tuple[Path, Path]] = ()
    drops: Sequence[Path] = ()
    sets: Sequence[tuple[Path, Any]] = ()
    upcast: bool = False

    def __bool__(self) -> bool:
        return bool(self.renames or self.drops or self.sets or self.upcast)

    @property
    def names_arguments(self) -> bool:
        return bool(self.renames or self.drops or self.sets)

    def described(self) -> list[str]:
        """Return a phrase for each change. It names fields, and never values."""
        changes = [
            *(f"rename {spelled(old)} to {spelled(new)}" for old, new in self.renames),
            *(f"drop {spelled(path)}" for path in self.drops),
            *(f"set {spelled(path)} to a new {_kind(value)}" for path, value in self.sets),
        ]
        if self.upcast:
            changes.append("upcast to the current version")
        return changes

    def apply_to(
        self, call: Call, name: str, version: int | None, checker: Checker | None
    ) -> Payload | None:
        """Return the payload with the changes applied, or None if nothing changes.

        This modifies `call`.
        """
        call = Call(list(call.args), call.kwargs)
        # Whether names lead into a sole argument is settled once, or one change would misdirect
        # the next.
        named = call_payload(call)
        locate, stamp = partial(payload_paths.locate, call.args, named), named.get(VERSION_KEY)
        changes = [_rename(locate, *each) for each in self.renames]
        changes += [_drop(locate, path) for path in self.drops]
        changes += [_set(locate, *each) for each in self.sets]
        if call_payload(call).get(VERSION_KEY) != stamp:
            raise NotEditable(f"its {VERSION_KEY} would change, which only --upcast may do")
        if self.upcast and checker and (upcast := _upcast(call, name, version, checker)):
            return upcast
        return Payload(call, None) if any(changes) else None


def _kind(value: object) -> str:
    return "number" if isinstance(value, float) else json_type(type(value))


def _writable(locate: Locate, path: Path) -> Place:
    """Return the place that `path` names, or raise NotEditable if it cannot be written."""
    place = locate(path)
    # A job that was called by keyword would get a keyword named 0.
    if not place or (
        place.value is ABSENT and len(path) == 1 and payload_paths.is_position(path[0])
    ):
        raise NotEditable(f"its payload has no place for {spelled(path)}")
    if isinstance(place.holder, tuple):
        raise NotEditable(f"{spelled(path)} is inside a tuple")
    return place


def _has(locate: Locate, path: Path) -> bool:
    return bool((place := locate(path)) and place.value is not ABSENT)


def _rename(locate: Locate, old: Path, new: Path) -> bool:
    """Move the value at `old` to `new`, and return whether there was one."""
    if not _has(locate, old):
        return False
    if _has(locate, new):
        raise NotEditable(f"its payload has both {spelled(old)} and {spelled(new)}")
    source, target = _writable(locate, old), _writable(locate, new)
    if isinstance(source.holder, list) and source.key < len(source.holder) - 1:
        raise NotEditable(f"what follows {spelled(old)} would move up in its place")
    way = (locate(new[: depth + 1]) for depth in range(len(new)))
    if any(place and place.holder is source.value for place in way):
        raise NotEditable(f"{spelled(new)} would lie inside {spelled(old)}")
    target.holder[target.key] = source.holder.pop(source.key)
    return True


def _drop(locate: Locate, path: Path) -> bool:
    """Remove the value at `path`, and return whether there was one."""
    if not _has(locate, path):
        return False
    place = _writable(locate, path)
    # A second run must find nothing more to drop.
    if isinstance(place.holder, list) and place.key < len(place.holder) - 1:
        raise NotEditable(f"what follows {spelled(path)} would move up in its place")
    del place.holder[place.key]
    return True


def _set(locate: Locate, path: Path, value: Any) -> bool:
    """Write `value` at `path`, and return whether that changed anything."""
    place = _writable(locate, path)
    if place.value is not ABSENT and _canonical(place.value) == _canonical(value):
        return False
    place.holder[place.key] = deepcopy(value)
    return True


def _upcast(call: Call, name: str, version: int | None, checker: Checker) -> Payload | None:
    """Return the payload upcast to the current version, or None if it is current."""
    handler, contract = checker.handler_and_contract(name)
    if not contract:
        raise NotEditable("the registry has no contract for its name, and so no upcaster")
    if version == contract.version:
        return None
    try:
        bound = call_binding.bind(contract.model, call, handler.signature if handler else None)
        if bound is None or bound.surplus:
            raise PayloadError("its positional arguments cannot be named")
        with stdout_to_stderr():
            payload = contract.upcast(bound.payload, version)
    except Exception as error:
        raise NotEditable(str(result_for_error(error).detail)) from None
    if VERSION_KEY in bound.payload:
        payload[VERSION_KEY] = contract.version
    if bound.is_sole_argument:
        return Payload(Call([payload], {}), contract.version)
    # What came by position stays so, as far as the upcaster has kept it.
    leading = []
    positional = handler.signature.positional if handler and handler.signature else ()
    for field in positional[: bound.by_position]:
        if field not in payload:
            break
        leading.append(payload.pop(field))
    return Payload(Call(leading, payload), contract.version)


def digest(call: Call) -> str:
    """Return a hash of a payload that ignores key order and how numbers are written."""
    return hashlib.sha256(_canonical([call.args, call.kwargs]).encode()).hexdigest()


def _canonical(value: Any) -> str:
    """Return a text form of `value` that is the same for equal values."""
    if isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 64):
        return repr(value)
    if isinstance(value, dict):
        pairs = sorted([f"{key!r}:{_canonical(each)}" for key, each in value.items()])
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, set | frozenset):
        return f"<{','.join(sorted(map(_canonical, value)))}>"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_canonical, value))}]"
    if isinstance(value, int | float):
        number = Decimal(getattr(value, "digits", value))
        text = (
            f"{number:f}" if number.is_finite() and abs(number.adjusted()) < 5000 else str(number)
        )
        return text.rstrip("0").rstrip(".") if "." in text else text
    return ascii(value)
