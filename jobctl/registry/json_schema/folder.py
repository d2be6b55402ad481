"""Reads a folder in which `NAME.json` and `NAME.v2.json` are the schemas of a wire name."""

import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

from jobctl.errors import RegistryError
from jobctl.registry.contract import Contract, SchemaContract
from jobctl.registry.json_schema.graph import graph_of
from jobctl.registry.json_schema.references import RETIRED, Linker, flatten
from jobctl.registry.json_schema.validation import JsonSchemaModel
from jobctl.registry.payload_validation import Model

_FILE_NAME = re.compile(r"(.+?)(?:\.v0*([1-9]\d{0,8}))?\.json", re.IGNORECASE | re.DOTALL)


def read_folder(folder: Path) -> dict[str, Contract]:
    """Return the contract of each wire name. Raises RegistryError, naming a file that is bad."""
    files = _schema_files(folder)
    linker = Linker(folder)
    # All are read first, since one may refer to another by its `$id`.
    for path in files.values():
        linker.read(path)
    for path in sorted(folder.glob("*/**/*.json")):
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts):
            linker.read(path)
    models: defaultdict[str, dict[int, Model]] = defaultdict(dict)
    for (name, version), path in files.items():
        models[name][version] = _model(linker, path)
    return {name: SchemaContract.of(name, own) for name, own in models.items()}


def _schema_files(folder: Path) -> dict[tuple[str, int], Path]:
    """Return the file of each wire name and version."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise RegistryError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error
    files: dict[tuple[str, int], Path] = {}
    for path in paths:
        named = _FILE_NAME.fullmatch(path.name)
        if not named or path.name.startswith(".") or path.is_dir():
            continue
        name, version = unquote(named[1]), int(named[2] or 1)
        if (other := files.setdefault((name, version), path)) != path:
            raise RegistryError(
                f"{other} and {path} are both version {version} of '{name}'. Remove one."
            )
    if not files:
        raise RegistryError(
            f"{folder} holds no JSON Schema files and no Python. "
            "Export one schema for each wire name into it, as NAME.json."
        )
    return files


def _model(linker: Linker, path: Path) -> JsonSchemaModel:
    """Return the payload type that one file describes."""
    document = linker.read(path)
    retired = document.get(RETIRED, []) if isinstance(document, dict) else []
    if not (isinstance(retired, list) and all(isinstance(each, str) for each in retired)):
        raise RegistryError(f'In {path}, {RETIRED} must be a list of keys, such as ["fax"].')
    try:
        linked = linker.link(path)
        whole = flatten(linked)
    except (AttributeError, TypeError, ValueError):
        # The check of a file does not reach a schema that is kept under an unknown keyword.
        raise RegistryError(f"{path} has a $ref to something that is no schema.") from None
    try:
        model = JsonSchemaModel(graph_of(linked), retired, whole)
        _ = model.validator, model.find_loss
    except RecursionError:
        raise RegistryError(f"{path} is nested too deeply. Simplify the type.") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise RegistryError(f"{path} cannot be used: {reason}. Change the schema.") from None
    return model
