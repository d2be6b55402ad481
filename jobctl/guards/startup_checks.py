"""Checks at start that a guard supports the installed release of its queue library."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jobctl.common.supported_releases import Library
from jobctl.errors import UsageError
from jobctl.guards.admission import log

_ADVICE = "Upgrade jobctl, or use a release that its manual lists as tested."


class PrivateNames(NamedTuple):
    """Attributes of one object that a guard uses, and that its library does not document."""

    library: str
    # "module:attribute", or a function that returns the object, such as a sample instance.
    owner: str | Callable[[], object]
    names: tuple[str, ...]

    def missing(self) -> list[str]:
        """Return the names that the owner lacks: all of them, if the owner itself is gone."""
        try:
            owner = self.owner() if callable(self.owner) else pkgutil.resolve_name(self.owner)
            return [name for name in self.names if not hasattr(owner, name)]
        except Exception:
            log.debug("The owner of %s was not found.", self.names, exc_info=True)
            return list(self.names)


class Support(NamedTuple):
    """The result of `check_support`."""

    library: tuple[str, str]  # its name and version, for the worker's record
    refusal: str | None = None  # why no worker may start
    has_private_names: bool = True

    def require_for_worker(self) -> None:
        """Raise UsageError if a worker must not start on this release."""
        if self.refusal:
            raise UsageError(self.refusal)


def check_support(library: Library, version: str, private: Iterable[PrivateNames]) -> Support:
    """Raise UsageError if the release is too old for the guard, or lacks a private name.

    A newer major release only logs an error here, since this process may be a web server that
    has to go on enqueueing. A worker then refuses to start, through `require_for_worker`.
    """
    library.require(version, library.oldest_for_guard, "jobctl's guard")
    if not library.is_newer_major(version):
        require_private_names(private)
        return Support((library.name, version))
    refusal = (
        f"jobctl's guard works with {library.name} up to {library.newest_tested[0]}.x, "
        f"and this is {library.name} {version}. {_ADVICE}"
    )
    log.error("%s Jobs are still enqueued, but a guarded worker will not start.", refusal)
    has_private_names = not any(each.missing() for each in private)
    return Support((library.name, version), refusal, has_private_names)


def require_private_names(private: Iterable[PrivateNames]) -> None:
    """Raise UsageError if a library lacks any of these names."""
    missing: dict[str, list[str]] = {}
    for each in private:
        if names := each.missing():
            missing.setdefault(each.library, []).extend(names)
    for library, names in missing.items():
        raise UsageError(
            f"This release of {library} lacks {', '.join(names)}, which jobctl's guard needs. "
            + _ADVICE
        )
