"""Loads what `--registry` names, and makes one Checker of it."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from jobctl.compat import manifest
from jobctl.config.job_classes import JobClasses
from jobctl.errors import RegistryError
from jobctl.formats.text_files import read_text
from jobctl.registry.app_handlers import App
from jobctl.registry.build_checker import FileRegistry, SchemaFolder, build_checker
from jobctl.registry.checker import Checker
from jobctl.registry.exec_decoder import Decoder
from jobctl.registry.importing import import_application, loading, make_importable
from jobctl.registry.registry import Registry
from jobctl.systems import SYSTEMS, registry_readers

_EXEC = "exec:"
_IMPORT_PATH = re.compile(r"[\w-]+(\.[\w-]+)*(:\w+(\.\w+)*)?")


def load_checker(
    sources: Sequence[object],
    *,
    folder: Path,
    timeout: float,
    systems: Sequence[str] = tuple(SYSTEMS),
    has_dispatchers: bool = False,
) -> Checker:
    """Return the Checker of `sources`, which are as --registry names them or already imported.

    `folder` is made importable, and is where files are looked for and a decoder is run. A module is
    read for one of `systems`, and with `has_dispatchers` for its job classes too.
    """
    imported = [each for each in sources if not isinstance(each, str)]
    specs = list(dict.fromkeys(each.strip() for each in sources if isinstance(each, str)))
    commands = [spec.removeprefix(_EXEC) for spec in specs if spec.startswith(_EXEC)]
    if len(commands) > 1:
        raise RegistryError("Only one exec: decoder can be used at a time. Leave the others out.")
    loaded = imported + [_load(spec, folder) for spec in specs if not spec.startswith(_EXEC)]
    if has_dispatchers:
        modules = [each for each in loaded if isinstance(each, ModuleType)]
        # These come first, since a class is also a function that takes what `__init__` does.
        loaded = [*(JobClasses(each, (), takes_guard=False) for each in modules), *loaded]
    checker = combine(loaded, systems)
    if commands:
        checker.decoder = Decoder(commands[0], folder, timeout)
        checker.decoder.probe(knows_names=not (checker.apps or checker.has_schemas))
    return checker


def combine(sources: Sequence[object], systems: Sequence[str] = tuple(SYSTEMS)) -> Checker:
    """Return the Checker of registries, apps and modules that are already imported."""
    # A guarded app decodes through its guard's registry, whether or not that is given too.
    guards = [
        getattr(each, "jobctl_registry", None)
        for each in sources
        if registry_readers.system_of(each)
    ]
    apps = [
        each for each in sources if not isinstance(each, Registry | SchemaFolder | FileRegistry)
    ]
    return build_checker(
        [_as_app(each, systems) for each in apps],
        of_guards=[each for each in guards if isinstance(each, Registry)],
        registries=[each for each in sources if isinstance(each, Registry)],
        folders=[each for each in sources if isinstance(each, SchemaFolder)],
        recorded=[each for each in sources if isinstance(each, FileRegistry)],
    )


def _as_app(source: object, systems: Sequence[str]) -> App:
    """Read the handlers of a module, or of a queue's own app or broker."""
    if isinstance(source, App):
        return source
    if isinstance(source, ModuleType):
        name = source.__name__
        hints = [f"{name} was read as plain functions. {hint}" for hint in _registry_hints(source)]
        return registry_readers.read_functions(source, hints, systems)
    if not (system := registry_readers.system_of(source)):
        raise RegistryError(
            f"A {type(source).__name__} is not a registry. Give a jobctl.Registry, a queue's "
            "app or broker, or a module of functions."
        )
    with loading(f"{system} app"):
        return registry_readers.read_app(source, system)


def _registry_hints(module: ModuleType) -> list[str]:
    """Return a sentence for each registry or app in a module, saying how to name it."""
    return [
        f"To use its {kind.__name__}, give --registry {module.__name__}:{name}."
        for name, value in list(vars(module).items())
        # By type alone: looking into a lazy proxy would set it up.
        if issubclass(kind := type(value), Registry) or registry_readers.system_of_type(kind)
    ]


def _load(spec: str, folder: Path) -> object:
    """Read the file or folder, or import the module or object, that one --registry value names."""
    path = folder / Path(spec).expanduser()
    if re.search(r"\.py(:|$)", spec):
        dotted = re.sub(r"\.py(?=:|$)", "", spec).removeprefix("./").replace("/", ".")
        raise RegistryError(f"'{spec}' is a source file. Give its import path, such as {dotted}.")
    if _is_schema_folder(spec, path):
        # Only now, so that no other registry waits for the validation library.
        from jobctl.registry.json_schema.folder import read_folder

        return SchemaFolder(read_folder(path))
    if _names_a_file(spec, folder):
        text = read_text(path, RegistryError, max_bytes=manifest.MAX_FILE_BYTES)
        if path.suffix == ".json" or text.lstrip().startswith("{"):
            return manifest.as_registry(manifest.parse(text, path, RegistryError))
        return FileRegistry(registry_readers.read_names(text, path), {})
    make_importable(folder)
    name, _, attribute = spec.partition(":")
    module = import_application(name)
    if not attribute:
        return module
    with loading(spec):
        found: object = module
        for part in attribute.split("."):
            found = getattr(found, part, None)
        if not (isinstance(found, Registry | ModuleType) or registry_readers.system_of(found)):
            what = "does not exist" if found is None else f"is a {type(found).__name__}"
            hints = _registry_hints(module) or [
                f"For a module of functions, give --registry {name}."
            ]
            raise RegistryError(f"'{spec}' {what}, so it is no registry. {' '.join(hints)}")
    return found


def _is_schema_folder(spec: str, path: Path) -> bool:
    """Whether a --registry value is a folder with no Python, and not also a module's name."""
    if not (spec and os.path.isdir(path)) or os.path.isfile(f"{path}.py"):
        return False
    if any(path.rglob("*.py")):
        return False
    if not spec.isidentifier() or any(path.glob("*.json")):
        return True
    installed = find_spec(spec)
    return not (installed and installed.origin)


def _names_a_file(spec: str, folder: Path) -> bool:
    """Whether a --registry value is a file. `jobs.manifest` could be an import path too."""
    if not _IMPORT_PATH.fullmatch(spec) or os.path.isfile(folder / spec):
        return True
    module = folder.joinpath(*spec.split("."))
    is_module = os.path.isdir(module) or os.path.isfile(f"{module}.py")
    return spec.endswith((".json", ".manifest")) and not is_module
