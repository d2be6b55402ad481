"""`jobctl.Registry`, where an application states its payload contracts."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, PydanticUserError
from typing_extensions import is_typeddict

from jobctl.errors import RegistryError
from jobctl.formats.payload import VERSION_KEY, as_version, version_of
from jobctl.registry.contract import Contract, Upcaster, parse_body
from jobctl.registry.failures import FutureVersion, NoHandler, Undecodable, quoted
from jobctl.registry.handler_decorators import Function, decodes, extra_keywords, passes_arguments
from jobctl.registry.payload_validation import Model
from jobctl.registry.running_jobs import version_to_read

__all__ = [
    "FutureVersion",
    "NoHandler",
    "Registry",
    "Undecodable",
    "decodes",
    "extra_keywords",
    "passes_arguments",
]

PayloadType = TypeVar("PayloadType", bound=type)


class Registry:
    """Wire names with their payload types, versions and upcasters."""

    def __init__(self) -> None:
        self._by_name: dict[str, Contract] = {}
        self._by_type: dict[type, list[Contract]] = {}
        self._upcasters: list[tuple[str, int, Upcaster]] = []
        self._upcasters_attached = True

    def payload(
        self,
        name: str,
        *,
        version: int = 1,
        aliases: Iterable[str] = (),
        retired: Iterable[str] = (),
    ) -> Callable[[PayloadType], PayloadType]:
        """Declare a pydantic model, dataclass or TypedDict as the payload of a wire name.

        `aliases` are older names that jobs may be stored under. `retired` names keys that are
        dropped on purpose, so that their loss is not taken for a rename.
        """
        names = [name, *_as_list(aliases)]
        if not all(isinstance(each, str) and each for each in names):
            raise RegistryError('A wire name is a string: write @registry.payload("send-email").')
        _check_version(name, version)

        def register(kind: PayloadType) -> PayloadType:
            for each in names:
                if taken := self._by_name.get(each):
                    raise RegistryError(
                        f"'{each}' is registered twice: for {taken.model.annotation.__name__} and "
                        f"for {kind.__name__}. Keep one, or give the other a name of its own."
                    )
                if names.count(each) > 1:
                    raise RegistryError(f"'{each}' is given twice for '{name}'. Remove the alias.")
            contract = Contract(
                name, version, _payload_model(name, kind, _as_list(retired)), names[1:]
            )
            self._by_name.update(dict.fromkeys(names, contract))
            self._by_type.setdefault(kind, []).append(contract)
            self._upcasters_attached = False
            return kind

        return register

    def upcaster(
        self, name: str, version: int, *, to: int | None = None
    ) -> Callable[[Function], Function]:
        """Declare the function that turns a dict of `version` into one of the next, or of `to`."""
        _check_version(name, version)
        target = version + 1 if to is None else to
        _check_version(name, target)

        def register(function: Function) -> Function:
            if inspect.iscoroutinefunction(function):
                raise RegistryError(f"The upcaster of '{name}' is async. Make it a plain function.")
            self._upcasters.append((name, version, Upcaster(target, function)))
            self._upcasters_attached = False
            return function

        return register

    def encode(self, payload: object, name: str | None = None) -> dict[str, Any]:
        """Validate a payload, and return it as plain JSON values with its version under `_v`.

        `name` is needed only where the payload's type does not settle it.
        """
        contract = self._require(name) if name else self._contract_of(payload)
        model = contract.model
        if isinstance(payload, Mapping):
            payload = model.validate(contract.upcast(dict(payload), contract.version))
        plain = model.plain(payload)
        # A dataclass checks nothing when it is made, and a model can be changed afterwards.
        read_back = model.validate(plain)
        if loss := model.find_loss and model.find_loss(plain, ""):
            raise Undecodable(f"{loss}: the type writes a field under a key that it does not read")
        if model.has_secrets and read_back != payload:
            raise Undecodable("a secret field is written masked: give it a field_serializer")
        return {**plain, VERSION_KEY: contract.version}

    def decode(
        self, name: str, payload: bytes | str | Mapping[str, Any], version: int | None = None
    ) -> Any:
        """Upcast and validate a stored payload, and return an instance of its current type.

        `version` is the envelope's or a header's. Without it the payload's `_v` counts, or else 1.
        What a guard has handed to a running job is known to be current.

        Raises NoHandler, Undecodable or FutureVersion. Any other error from an upcaster is its own.
        """
        contract = self._require(name)
        if version is not None:
            version = contract.admit(version_of(None, envelope=version))
        if isinstance(payload, bytes | bytearray | memoryview | str):
            value = parse_body(payload if isinstance(payload, str) else bytes(payload))
        else:
            value = dict(payload) if isinstance(payload, Mapping) else payload
        if version is None and isinstance(value, dict) and VERSION_KEY in value:
            version = contract.admit(as_version(value[VERSION_KEY]))
        version = version_to_read(contract, value, version)
        return contract.model.validate(contract.upcast(value, version))

    def contract(self, name: str) -> Contract | None:
        """Return the contract of a wire name or an alias, if it has one."""
        self._attach_upcasters()
        return self._by_name.get(name)

    def contracts(self) -> list[Contract]:
        """Return each contract once. Raises RegistryError if an upcaster leads nowhere."""
        self._attach_upcasters()
        return list(dict.fromkeys(self._by_name.values()))

    def _require(self, name: str) -> Contract:
        """Return the contract of a name, or raise NoHandler."""
        if contract := self.contract(name):
            return contract
        raise NoHandler(f"'{name}' is not registered")

    def _contract_of(self, payload: object) -> Contract:
        """Return the one contract that a payload object belongs to."""
        found = list(self._by_type.get(type(payload), ()))
        if isinstance(payload, dict):
            # At run time a TypedDict is a plain dict, so only its keys tell which it is.
            for contract in self.contracts():
                model = contract.model
                if is_typeddict(model.annotation) and payload.keys() <= model.fields.keys():
                    with suppress(Undecodable):
                        model.validate(payload)
                        found.append(contract)
        if not found:
            raise NoHandler(
                f"This {type(payload).__name__} is no registered payload. "
                "Register its type, or name it: encode(payload, name)."
            )
        if len(found) > 1:
            names = quoted(each.name for each in found)
            raise RegistryError(f"This payload fits {names}. Say which: encode(payload, name).")
        return found[0]

    def _attach_upcasters(self) -> None:
        """Check the declared upcasters, and give each contract its own.

        This is done on first use, since upcasters and payloads can be declared in any order.
        """
        if self._upcasters_attached:
            return
        steps: dict[Contract, dict[int, Upcaster]] = {}
        seen = set()
        # Of two upcasters from one version, the one that goes further is used.
        for name, version, upcaster in sorted(self._upcasters, key=lambda each: each[2].to):
            subject = f"The upcaster of '{name}' from version {version} to {upcaster.to}"
            if not (contract := self._by_name.get(name)):
                raise RegistryError(f"{subject} has no payload. Register that name, or correct it.")
            if not version < upcaster.to <= contract.version:
                raise RegistryError(
                    f"{subject} leads nowhere: the payload is at version {contract.version}. "
                    "Raise the payload's version, or correct the upcaster's."
                )
            if (contract, version, upcaster.to) in seen:
                raise RegistryError(f"{subject} is declared twice. Remove one.")
            seen.add((contract, version, upcaster.to))
            steps.setdefault(contract, {})[version] = upcaster
        for contract, upcasters in steps.items():
            for version, (to, _) in upcasters.items():
                if to != contract.version and to not in upcasters:
                    raise RegistryError(
                        f"The upcaster of '{contract.name}' from version {version} to {to} leads "
                        f"nowhere: none goes on from {to} to {contract.version}. Add that one."
                    )
            contract.upcasters = upcasters
        self._upcasters_attached = True


def _as_list(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _check_version(name: str, version: object) -> None:
    if as_version(version) is None:
        raise RegistryError(f"'{name}': {version!r} is not a version. Count them 1, 2, 3.")


def _payload_model(name: str, kind: type, retired: list[str]) -> Model:
    """Return the Model of a payload class, or raise RegistryError if it cannot be one."""
    is_class = isinstance(kind, type)
    if not (is_class and (issubclass(kind, BaseModel) or is_dataclass(kind) or is_typeddict(kind))):
        raise RegistryError(
            f"The payload of '{name}' must be a pydantic model, a dataclass or a TypedDict. "
            "Put @registry.payload above such a class, and above its @dataclass."
        )
    model = Model(kind, retired)
    try:
        with suppress(NameError):  # it may name a type that is defined further down
            _ = model.adapter
    except (PydanticUserError, RecursionError) as error:
        raise RegistryError(f"The payload of '{name}' cannot be validated: {error}") from error
    return model
