"""The changes that `edit` makes to a payload."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from jobctl.errors import Unchangeable
from jobctl.formats import paths
from jobctl.formats.paths import ABSENT, Path, Place, spelled
from jobctl.formats.payload import VERSION_KEY
from jobctl.model import Call, Payload
from jobctl.registry import calls
from jobctl.registry.failures import PayloadError, ruling_on
from jobctl.registry.importing import stdout_to_stderr
from jobctl.registry.judge import Judge
from jobctl.registry.schemas import json_type


@dataclass(frozen=True)
class Revision:
    """Keys are renamed, dropped and set, in that order, and the result is then upcast."""

    renames: Sequence[tuple[Path, Path]] = ()
    drops: Sequence[Path] = ()
    sets: Sequence[tuple[Path, Any]] = ()
    upcast: bool = False

    def __bool__(self) -> bool:
        return bool(self.renames or self.drops or self.sets or self.upcast)

    def described(self) -> list[str]:
        """By field, and never by value."""
        return [
            *(f"rename {spelled(old)} to {spelled(new)}" for old, new in self.renames),
            *(f"drop {spelled(path)}" for path in self.drops),
            *(f"set {spelled(path)} to a new {_kind(value)}" for path, value in self.sets),
            *["upcast to the current version"] * self.upcast,
        ]

    def made_to(
        self, call: Call, name: str, version: int | None, judge: Judge | None
    ) -> Payload | None:
        """None where it changes nothing. `call` is used up."""
        call = Call(list(call.args), call.kwargs)
        changes = [_rename(call, *each) for each in self.renames]
        changes += [_drop(call, path) for path in self.drops]
        changes += [_set(call, *each) for each in self.sets]
        if self.upcast and judge and (upcast := _upcast(call, name, version, judge)):
            return upcast
        return Payload(call, None) if any(changes) else None


def _kind(value: object) -> str:
    return "number" if isinstance(value, float) else json_type(type(value))


def _writable(call: Call, path: Path) -> Place:
    if not (place := paths.locate(call, path)):
        raise Unchangeable(f"its payload has no place for {spelled(path)}")
    if isinstance(place.holder, tuple):
        raise Unchangeable(f"{spelled(path)} is inside a tuple")
    return place


def _has(call: Call, path: Path) -> bool:
    return bool((place := paths.locate(call, path)) and place.value is not ABSENT)


def _rename(call: Call, old: Path, new: Path) -> bool:
    if not _has(call, old):
        return False
    if _has(call, new):
        raise Unchangeable(f"its payload has both {spelled(old)} and {spelled(new)}")
    source, target = _writable(call, old), _writable(call, new)
    if isinstance(source.holder, list) and source.key < len(source.holder) - 1:
        raise Unchangeable(f"what follows {spelled(old)} would move up in its place")
    target.holder[target.key] = source.holder.pop(source.key)
    return True


def _drop(call: Call, path: Path) -> bool:
    if not _has(call, path):
        return False
    place = _writable(call, path)
    # A second run must find nothing more to drop.
    if isinstance(place.holder, list) and place.key < len(place.holder) - 1:
        raise Unchangeable(f"what follows {spelled(path)} would move up in its place")
    del place.holder[place.key]
    return True


def _set(call: Call, path: Path, value: Any) -> bool:
    place = _writable(call, path)
    if place.value is not ABSENT and _canonical(place.value) == _canonical(value):
        return False
    place.holder[place.key] = deepcopy(value)
    return True


def _upcast(call: Call, name: str, version: int | None, judge: Judge) -> Payload | None:
    handler, contract = judge.parts(name)
    if not contract:
        raise Unchangeable("the registry has no contract for its name, and so no upcaster")
    if version == contract.version:
        return None
    try:
        bound = calls.bind(contract.model, call, handler.signature if handler else None)
        if bound is None or bound.surplus:
            raise PayloadError("its positional arguments cannot be named")
        with stdout_to_stderr():
            payload = contract.upcast(bound.payload, version)
    except Exception as error:
        raise Unchangeable(str(ruling_on(error).detail)) from None
    if VERSION_KEY in bound.payload:
        payload[VERSION_KEY] = contract.version
    if bound.is_sole_argument:
        return Payload(Call([payload], {}), contract.version)
    # What came by position stays so, as far as the upcaster has kept it.
    leading = []
    for field in (
        handler.signature.positional[: bound.by_position] if handler and handler.signature else ()
    ):
        if field not in payload:
            break
        leading.append(payload.pop(field))
    return Payload(Call(leading, payload), contract.version)


def digest(call: Call) -> str:
    """The same for two payloads that a store would only spell differently."""
    return hashlib.sha256(_canonical([call.args, call.kwargs]).encode()).hexdigest()


def _canonical(value: Any) -> str:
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
