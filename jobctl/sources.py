"""Turns what `--registry` names into a Judge."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from pydantic import PydanticUserError

from jobctl.compat import manifest
from jobctl.errors import RegistryError
from jobctl.formats.files import read_text
from jobctl.registry.app import App
from jobctl.registry.contract import Contract
from jobctl.registry.decoder import Decoder
from jobctl.registry.importing import import_application, loading, make_importable
from jobctl.registry.judge import Judge
from jobctl.registry.registry import Registry
from jobctl.systems import apps

_EXEC = "exec:"
_IMPORT_PATH = re.compile(r"[\w-]+(\.[\w-]+)*(:\w+(\.\w+)*)?")


def load_judge(sources: Sequence[object], *, folder: Path, timeout: float) -> Judge:
    """`sources` are as --registry names them, or already imported.

    `folder` is made importable, and is where files are looked for and a decoder is run.
    """
    imported = [each for each in sources if not isinstance(each, str)]
    specs = list(dict.fromkeys(each.strip() for each in sources if isinstance(each, str)))
    commands = [spec.removeprefix(_EXEC) for spec in specs if spec.startswith(_EXEC)]
    if len(commands) > 1:
        raise RegistryError("Only one exec: decoder can be used at a time. Leave the others out.")
    judge = combine(
        imported + [_load(spec, folder) for spec in specs if not spec.startswith(_EXEC)]
    )
    if commands:
        judge.decoder = Decoder(commands[0], folder, timeout)
    return judge


def combine(sources: Sequence[object]) -> Judge:
    """The judge of registries, apps and modules that are already imported."""
    live = [_app(each) for each in sources if not isinstance(each, Registry | manifest.Recorded)]
    contracts: dict[str, Contract] = {}
    recorded = [each for each in sources if isinstance(each, manifest.Recorded)]
    # A guarded app decodes through its guard's registry, whether or not that is given too.
    guards = [getattr(each, "jobctl_registry", None) for each in sources if apps.system_of(each)]
    given = [*sources, *filter(None, guards)]
    for source in given:
        if isinstance(source, Registry):
            _add_contracts(contracts, source)
    # The code outranks a record of it.
    routing = live or [each.app for each in recorded if each.app]
    for each in recorded:
        contracts = each.contracts | contracts
    has_registry = bool(contracts) or any(isinstance(each, Registry) for each in given)
    has_registry |= any(each.guarded for each in recorded)
    caveats = [caveat for app in routing for caveat in app.caveats]
    if contracts and not routing:
        caveats.append("Handlers were not checked: the registry describes only payloads.")
    elif has_registry and live:
        caveats.append("Workers are taken to decode through the registry, as a guard does.")
    is_guarded = has_registry and any(app.takes_guard for app in routing)
    # An app shows the registry of its guard. A module cannot, so any that is given counts.
    routers = given if any(app.modules for app in routing) else guards
    main_names = {
        alias: contract.name
        for registry in routers
        if isinstance(registry, Registry)
        for contract in registry.contracts()
        for alias in contract.aliases
    }
    return Judge(routing, contracts, None, caveats, is_guarded, main_names)


def _add_contracts(contracts: dict[str, Contract], registry: Registry) -> None:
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
            if contracts.setdefault(name, contract) is not contract:
                raise RegistryError(f"'{name}' is in two of the registries. Keep it in one.")


def _app(source: object) -> App:
    if isinstance(source, App):
        return source
    if isinstance(source, ModuleType):
        name = source.__name__
        hints = [f"{name} was read as plain functions. {hint}" for hint in _hints(source)]
        return apps.read_functions(source, hints)
    if not (system := apps.system_of(source)):
        raise RegistryError(
            f"A {type(source).__name__} is not a registry. Give a jobctl.Registry, a queue's "
            "app or broker, or a module of functions."
        )
    with loading(f"{system} app"):
        return apps.read_app(source, system)


def _hints(module: ModuleType) -> list[str]:
    return [
        f"To use its {kind.__name__}, give --registry {module.__name__}:{name}."
        for name, value in list(vars(module).items())
        # By type alone: looking into a lazy proxy would set it up.
        if issubclass(kind := type(value), Registry) or apps.system_of_type(kind)
    ]


def _load(spec: str, folder: Path) -> object:
    path = folder / Path(spec).expanduser()
    if re.search(r"\.py(:|$)", spec):
        dotted = re.sub(r"\.py(?=:|$)", "", spec).removeprefix("./").replace("/", ".")
        raise RegistryError(f"'{spec}' is a source file. Give its import path, such as {dotted}.")
    if _names_a_file(spec, folder):
        text = read_text(path, RegistryError)
        if path.suffix == ".json" or text.lstrip().startswith("{"):
            return manifest.as_registry(manifest.parse(text, path, RegistryError))
        return manifest.Recorded(apps.read_names(text, path), {})
    make_importable(folder)
    name, _, attribute = spec.partition(":")
    module = import_application(name)
    if not attribute:
        return module
    with loading(spec):
        found: object = module
        for part in attribute.split("."):
            found = getattr(found, part, None)
        if not (isinstance(found, Registry | ModuleType) or apps.system_of(found)):
            what = "does not exist" if found is None else f"is a {type(found).__name__}"
            hints = _hints(module) or [f"For a module of functions, give --registry {name}."]
            raise RegistryError(f"'{spec}' {what}, so it is no registry. {' '.join(hints)}")
    return found


def _names_a_file(spec: str, folder: Path) -> bool:
    """`jobs.manifest` could be an import path too."""
    if not _IMPORT_PATH.fullmatch(spec) or os.path.isfile(folder / spec):
        return True
    module = folder.joinpath(*spec.split("."))
    is_module = os.path.isdir(module) or os.path.isfile(f"{module}.py")
    return spec.endswith((".json", ".manifest")) and not is_module
