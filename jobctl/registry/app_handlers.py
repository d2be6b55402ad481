"""An application's handlers, schedules and settings, in a form that all queue systems share."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jobctl.model import AppStore, CheckResult, Schedule, Verdict
from jobctl.registry.importing import is_library

if TYPE_CHECKING:
    from jobctl.registry.signatures import Signature

NO_HANDLER = CheckResult(Verdict.NO_HANDLER, "no handler has this name")


@dataclass(eq=False)
class Handler:
    """The function or task that runs the jobs of one wire name."""

    name: str
    read_signature: "Callable[[], Signature | None]" = lambda: None
    aliases: Sequence[str] = ()
    # It comes with the queue library, so it belongs in no manifest and needs no fixture.
    built_in: bool = False
    # Why its arguments cannot be judged, where it has no signature.
    hidden: str = "the handler's signature is hidden, as by a decorator without functools.wraps"
    # No guard can stand in front of it, so it gets the stored arguments as they are, `_v` too.
    is_bare: bool = False
    # Where names are import paths: that of its own module. Any module that imports it routes too.
    defined_as: str | None = None
    # What takes its place for a job that calls it on a pickled instance.
    on_instance: "Handler | None" = None
    # What takes its place for a job that has only its import path, and no dispatcher or class.
    by_path: "Handler | CheckResult | None" = None

    @cached_property
    def signature(self) -> "Signature | None":
        return self.read_signature()


@dataclass(eq=False)
class App:
    """What jobctl has read from one application object, module or manifest."""

    handlers: Sequence[Handler] = ()
    schedules: Sequence[Schedule] | None = None
    # Per system, keys of its settings table.
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Per system, whatever else its store needs, such as a serializer. It becomes `Options.app`.
    native: Mapping[str, Any] = field(default_factory=dict)
    # The same, for lists of the words that a job may have, or none for any. A manifest has these.
    settings: Mapping[str, dict[str, list[str]]] = field(default_factory=dict)
    caveats: Sequence[str] = ()
    app_store: AppStore | None = None
    # Where wire names are import paths: the modules that it speaks for.
    modules: Sequence[str] = ()
    takes_guard: bool = True  # jobctl has one for its workers

    @cached_property
    def _by_name(self) -> dict[str, Handler]:
        return {name: each for each in self.handlers for name in (each.name, *each.aliases)}

    def find(self, name: str) -> Handler | CheckResult:
        """Return a name's handler, or else `no-handler`, or `unchecked` if this app cannot say."""
        if handler := self._by_name.get(name):
            return handler
        if self.modules and not (self.covers(name) and self.would_list(name)):
            detail = f"the name is not among the functions of {', '.join(self.modules)}"
            return CheckResult(Verdict.UNCHECKED, detail)
        return NO_HANDLER

    def has_schedules_of(self, name: str) -> bool:
        """Whether `schedules` has all those that the code defines for this name."""
        return self.schedules is not None

    def own_packages(self) -> set[str]:
        """Return the application's own packages, in which a name from a payload may be imported."""
        tops = {each.name.partition(".")[0] for each in self.handlers if not each.built_in}
        files = {top: getattr(sys.modules.get(top), "__file__", None) for top in tops}
        own = {top for top, file in files.items() if file and not is_library(file)}
        own |= {module.partition(".")[0] for module in self.modules}
        return own - sys.stdlib_module_names

    def covers(self, name: str) -> bool:
        """Whether the name is an import path within one of this app's `modules`."""
        return any(name.startswith(f"{module}.") for module in self.modules)

    @staticmethod
    def would_list(name: str) -> bool:
        """Whether `listing` would include a function of this name.

        Private functions and the methods of classes can be jobs too, but are not listed.
        """
        return not any(part[:1] == "_" or part[:1].isupper() for part in name.split(".")[1:])

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        """Return the application's own handlers. `recorded` are names that it once had."""
        return [each for each in self.handlers if not each.built_in]
