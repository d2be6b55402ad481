"""A wire name's contract: its payload type, its version and the upcasters from older ones."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jobctl.formats.payload import VERSION_KEY, load_json
from jobctl.model import Unreadable, Verdict
from jobctl.registry.failures import FutureVersion, PayloadError, Undecodable, literals
from jobctl.registry.payload_validation import Model
from jobctl.registry.schemas import json_type


class Upcaster(NamedTuple):
    """A function that converts a payload to the later version `to`."""

    to: int
    # None in a manifest, which records that a version is read, but not how.
    function: Callable[[dict[str, Any]], Any] | None


@dataclass(eq=False)
class Contract:
    """The payload type of one wire name, with its current version, aliases and upcasters."""

    name: str
    version: int
    model: Model
    aliases: Sequence[str] = ()
    upcasters: dict[int, Upcaster] = field(default_factory=dict)

    @property
    def versions(self) -> list[int]:
        """The versions that can be read, oldest first."""
        return sorted({*self.upcasters, self.version})

    def model_of(self, version: int | None) -> Model:
        """Return the type that describes a stored payload of this version best."""
        return self.model

    def admit(self, version: int | None) -> int:
        """Return `version`, or raise Undecodable or FutureVersion if it cannot be read."""
        if version is None:
            raise Undecodable("version is not a positive integer")
        if version > self.version:
            raise too_new(version, self.version)
        if version != self.version and version not in self.upcasters:
            raise Undecodable(f"no upcaster from version {version}")
        return version

    def upcast(self, payload: Any, version: int | None, *, in_place: bool = False) -> Any:
        """Return the payload at the current version, with no `_v`."""
        version = self.admit(version)
        if isinstance(payload, dict):
            if not in_place:
                payload = dict(payload) if version == self.version else _deep_copy(dict(payload))
            payload.pop(VERSION_KEY, None)
        elif version != self.version:
            as_object(payload)
        while version != self.version:
            upcaster = self.upcasters[version]
            payload = _run_upcaster(upcaster, payload, version)
            payload.pop(VERSION_KEY, None)
            version = upcaster.to
        return payload


@dataclass(eq=False)
class SchemaContract(Contract):
    """A wire name that has a JSON Schema for each version that it reads, and no upcasters."""

    models: dict[int, Model] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, models: dict[int, Model]) -> "SchemaContract":
        """Return the contract whose current version is the newest of these."""
        return cls(name, max(models), models[max(models)], models=models)

    @property
    def versions(self) -> list[int]:
        return sorted(self.models)

    def model_of(self, version: int | None) -> Model:
        return self.models.get(version or self.version, self.model)

    def admit(self, version: int | None) -> int:
        if version in self.models:
            return version
        if version and version < self.version:
            raise Undecodable(f"there is no schema for version {version}")
        return super().admit(version)

    def upcast(self, payload: Any, version: int | None, *, in_place: bool = False) -> Any:
        if self.admit(version) != self.version:
            raise PayloadError("a JSON Schema has no upcaster: change the fields one by one")
        return super().upcast(payload, version, in_place=in_place)


def _run_upcaster(upcaster: Upcaster, payload: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the upcaster's result, or raise an error that quotes no payload value."""
    subject = f"upcaster from version {version}"
    if upcaster.function is None:
        raise PayloadError(f"a manifest cannot run the {subject}")
    try:
        result = upcaster.function(payload)
    except (KeyError, TypeError, ValueError) as error:
        key = error.args[0] if isinstance(error, KeyError) and error.args else None
        if isinstance(key, str) and key in literals(upcaster.function):
            raise Undecodable(f"{subject}: field '{key}' is missing") from error
        raise Undecodable(f"{subject} raised {type(error).__name__}") from error
    if not isinstance(result, dict):
        raise Undecodable(f"{subject} returned {type(result).__name__}, not a dict")
    return result


def too_new(version: int, newest: int) -> FutureVersion:
    """Return the error for a payload whose version is newer than the code."""
    return FutureVersion(f"version {version} is too new: the registry reads up to version {newest}")


def _deep_copy(value: Any) -> Any:
    """Copy a value as `deepcopy` does, but several times quicker on plain data."""
    kind = type(value)
    if kind is dict:
        return {key: _deep_copy(each) for key, each in value.items()}
    if kind is list:
        return [_deep_copy(each) for each in value]
    return value if kind in (str, int, float, bool) or value is None else deepcopy(value)


def as_object(payload: Any) -> dict[str, Any]:
    """Return the payload if it is a JSON object, and otherwise raise Undecodable."""
    if not isinstance(payload, dict):
        raise Undecodable(f"payload should be object, found {json_type(type(payload))}")
    return payload


def parse_body(body: bytes | str | Unreadable) -> Any:
    """Parse a stored JSON body, or raise the PayloadError that says why it cannot be read."""
    value = body if isinstance(body, Unreadable) else load_json(body)
    if isinstance(value, Unreadable):
        raise (Undecodable if value.verdict is Verdict.UNDECODABLE else PayloadError)(value.detail)
    return value
