"""Makes one Checker of several apps, registries and manifests."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import PydanticUserError

from jobctl.errors import RegistryError
from jobctl.registry.app_handlers import App
from jobctl.registry.checker import Checker
from jobctl.registry.contract import Contract, SchemaContract
from jobctl.registry.registry import Registry


class FileRegistry(NamedTuple):
    """The handlers and contracts that were read from a manifest or a list of names."""

    app: App | None
    contracts: dict[str, Contract]
    guarded: bool = False


class SchemaFolder(NamedTuple):
    """The contracts that were read from a folder of JSON Schema files, by wire name."""

    contracts: dict[str, Contract]


def build_checker(
    apps: Sequence[App] = (),
    *,
    of_guards: Sequence[Registry] = (),
    registries: Sequence[Registry] = (),
    folders: Sequence[SchemaFolder] = (),
    recorded: Sequence[FileRegistry] = (),
) -> Checker:
    """Return one Checker for all these sources.

    `of_guards` are the registries that the apps' own guards were given.
    """
    given = [*registries, *of_guards]
    contracts = _contracts_of(given, folders)
    # The code outranks a record of it.
    routing = apps or [each.app for each in recorded if each.app]
    for each in recorded:
        contracts = each.contracts | contracts
    typed = [each for each in contracts.values() if not isinstance(each, SchemaContract)]
    has_registry = bool(typed or given) or any(each.guarded for each in recorded)
    caveats = [caveat for app in routing for caveat in app.caveats]
    if typed and not routing:
        caveats.append("Handlers were not checked: the registry describes only payloads.")
    elif has_registry and apps:
        caveats.append("Workers are taken to decode through the registry, as a guard does.")
    guardable = [app for app in routing if app.takes_guard]
    is_guarded = has_registry and bool(guardable)
    main_names = _routed_aliases(guardable, given, of_guards)
    has_schemas = len(typed) < len(contracts)
    return Checker(
        routing, contracts, None, caveats, is_guarded, main_names, has_schemas, has_code=bool(apps)
    )


def _contracts_of(
    registries: Sequence[Registry], folders: Sequence[SchemaFolder]
) -> dict[str, Contract]:
    """Return the contracts of these registries and folders, by name and alias."""
    contracts: dict[str, Contract] = {}
    for registry in registries:
        _add_contracts(contracts, registry)
    for folder in folders:
        for name, contract in folder.contracts.items():
            _add_name(contracts, name, contract)
    return contracts


def _routed_aliases(
    apps: Sequence[App], given: Sequence[Registry], of_guards: Sequence[Registry]
) -> dict[str, str]:
    """Return the main name of each alias that the guards of these apps route."""
    # An app shows the registry of its guard. A module cannot, so any that is given counts.
    registries = given if any(app.modules for app in apps) else of_guards
    return {
        alias: contract.name
        for registry in registries
        for contract in registry.contracts()
        for alias in contract.aliases
    }


def _add_contracts(contracts: dict[str, Contract], registry: Registry) -> None:
    """Add a registry's contracts by name and alias. Raises RegistryError for an unusable one."""
    for contract in registry.contracts():
        try:
            _ = contract.model.adapter
        except (PydanticUserError, NameError) as error:
            raise RegistryError(
                f"The payload of '{contract.name}' cannot be validated: "
                f"{getattr(error, 'message', error)}. Each type that it names must be imported "
                "when the code runs, not only for a type checker."
            ) from error
        for name in (contract.name, *contract.aliases):
            _add_name(contracts, name, contract)


def _add_name(contracts: dict[str, Contract], name: str, contract: Contract) -> None:
    if contracts.setdefault(name, contract) is not contract:
        raise RegistryError(f"'{name}' is in two of the registries. Keep it in one.")
