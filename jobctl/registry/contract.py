"""One wire name's payload: its current type, and the way there from each older version."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jobctl.formats.payload import VERSION_KEY, load_json
from jobctl.model import Unreadable, Verdict
from jobctl.registry.failures import FutureVersion, PayloadError, Undecodable, literals
from jobctl.registry.models import Model
from jobctl.registry.schemas import json_type


class Upcaster(NamedTuple):
    to: int
    # None in a manifest, which records that a version is read, but not how.
    function: Callable[[dict[str, Any]], Any] | None


@dataclass(eq=False)
class Contract:
    name: str
    version: int
    model: Model
    aliases: Sequence[str] = ()
    upcasters: dict[int, Upcaster] = field(default_factory=dict)

    @property
    def versions(self) -> list[int]:
        """Those that can be read."""
        return sorted({*self.upcasters, self.version})

    def admit(self, version: int | None) -> int:
        """`version`, if it can be read."""
        if version is None:
            raise Undecodable("version is not a positive integer")
        if version > self.version:
            raise too_new(version, self.version)
        if version != self.version and version not in self.upcasters:
            raise Undecodable(f"no upcaster from version {version}")
        return version

    def upcast(self, payload: Any, version: int | None, *, in_place: bool = False) -> Any:
        """The payload at the current version, with no `_v`."""
        version = self.admit(version)
        if isinstance(payload, dict):
            if not in_place:
                payload = dict(payload) if version == self.version else _copy(dict(payload))
            payload.pop(VERSION_KEY, None)
        elif version != self.version:
            as_object(payload)
        while version != self.version:
            to, function = self.upcasters[version]
            if function is None:
                raise PayloadError(f"a manifest cannot run the upcaster from version {version}")
            try:
                payload = function(payload)
            except (KeyError, TypeError, ValueError) as error:
                key = error.args[0] if isinstance(error, KeyError) and error.args else None
                if isinstance(key, str) and key in literals(function):
                    raise Undecodable(
                        f"upcaster from version {version}: field '{key}' is missing"
                    ) from error
                raise Undecodable(
                    f"upcaster from version {version} raised {type(error).__name__}"
                ) from error
            if not isinstance(payload, dict):
                raise Undecodable(
                    f"upcaster from version {version} returned {type(payload).__name__}, not a dict"
                )
            payload.pop(VERSION_KEY, None)
            version = to
        return payload


def too_new(version: int, newest: int) -> FutureVersion:
    return FutureVersion(f"version {version} is too new: the registry reads up to version {newest}")


def _copy(value: Any) -> Any:
    # Several times quicker than deepcopy on plain data.
    kind = type(value)
    if kind is dict:
        return {key: _copy(each) for key, each in value.items()}
    if kind is list:
        return [_copy(each) for each in value]
    return value if kind in (str, int, float, bool) or value is None else deepcopy(value)


def as_object(payload: Any) -> dict[str, Any]:
    if not isinstance(payload, dict):
        raise Undecodable(f"payload should be object, found {json_type(type(payload))}")
    return payload


def parsed(body: bytes | str | Unreadable) -> Any:
    """Stored JSON as a value."""
    value = body if isinstance(body, Unreadable) else load_json(body)
    if isinstance(value, Unreadable):
        raise (Undecodable if value.verdict is Verdict.UNDECODABLE else PayloadError)(value.detail)
    return value
