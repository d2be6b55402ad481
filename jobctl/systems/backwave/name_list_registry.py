"""BackWave's `jobs.manifest` as a registry: a line `wire name => payload type` for each handler."""

from pathlib import Path

from jobctl.common.program import program
from jobctl.errors import RegistryError
from jobctl.registry.app_handlers import App, Handler


def read_names(text: str, path: Path) -> App:
    """Parse the text of a `jobs.manifest` as handlers that have only names."""
    handlers = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        name, arrow, _ = line.rpartition(" => ")
        if not (arrow and name.strip()):
            raise RegistryError(
                f"{path}, line {number}: expected 'wire-name => Payload.Type'. "
                "Give a list of names in that form, or a file made by "
                f"`{program()} manifest write`."
            )
        handlers.append(Handler(name.strip(), hidden="the registry lists only names"))
    if not handlers:
        raise RegistryError(f"{path} lists no wire names. Check that it is the right file.")
    caveat = f"{path.name} lists only names, so it checks no payload."
    return App(handlers, caveats=[caveat], takes_guard=False)
