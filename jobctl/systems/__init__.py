"""The queue systems, and how one is found behind a URL.

Each system's module has two functions:

    detect(backend, namespace: str | None, options) -> list[str]   namespaces that hold its queue
    attach(backend, namespace: str, options) -> Store

`backend` is a `backends.sql.Database` or a `backends.redis.RedisServer`. Given a namespace,
`detect` only confirms it, which is much cheaper than a search.

A module may also have `detect_by_content`, which is called as `detect` is, but only where no
system has found its own marks. It may look into keys that belong to other programs.
"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jobctl.errors import NoQueueFound, UsageError

if TYPE_CHECKING:
    from jobctl.backends.address import Address
    from jobctl.backends.store import Options, Store

# For each system, the module of this package that serves it on each engine.
SYSTEMS: dict[str, dict[str, str]] = {
    "headgate": {"postgres": "headgate.postgres", "redis": "headgate.redis"},
    "rq": {"redis": "rq.store"},
    "celery": {"redis": "celery.store"},
    "dramatiq": {"redis": "dramatiq.store"},
    "bullmq": {"redis": "bullmq.store"},
    "backwave": {"postgres": "backwave.store", "sqlite": "backwave.store"},
    "procrastinate": {"postgres": "procrastinate.store"},
    "river": {"postgres": "river.store"},
    "django-tasks": {"postgres": "django_tasks.store", "sqlite": "django_tasks.store"},
    "oban": {"postgres": "oban.store"},
    "table": {"postgres": "table.store", "sqlite": "table.store"},
}


def systems_on(engine: str) -> list[str]:
    return [name for name, engines in SYSTEMS.items() if engine in engines]


@contextmanager
def open_store(
    address: "Address",
    *,
    system: str | None,
    namespace: str | None,
    timeout: float,
    options_for: "Callable[[str], Options]",
) -> "Iterator[Store]":
    """Open the one queue at `address`. It is an error to find none, or several."""
    possible = systems_on(address.engine)
    if system and system not in possible:
        raise UsageError(
            f"{system} does not run on {address.engine}. "
            f"Check the URL, or give --system one of: {', '.join(possible)}."
        )
    adapters = {
        name: import_module(f"{__name__}.{SYSTEMS[name][address.engine]}")
        for name in ([system] if system else possible)
    }
    with closing(_connect(address, timeout)) as backend:

        def found_by(way: str) -> list[tuple[str, str]]:
            return [
                (name, space)
                for name, adapter in adapters.items()
                if (detect := getattr(adapter, way, None))
                for space in detect(backend, namespace, options_for(name))
            ]

        found = found_by("detect") or found_by("detect_by_content")
        if not found:
            under = "" if namespace is None else f" under the namespace '{namespace}'"
            raise NoQueueFound(
                f"No queue found at {address.public}{under} (looked for {', '.join(adapters)}). "
                "Check the database name or number, and --namespace. "
                "A jobs table of your own is described under [table] in jobctl.toml."
            )
        if len(found) > 1:
            choices = "".join(
                f"\n  --system {name} --namespace {shlex.quote(space)}" for name, space in found
            )
            raise UsageError(f"{address.public} holds several queues. Add one of:{choices}")
        [(name, space)] = found
        yield adapters[name].attach(backend, space, options_for(name))


def _connect(address: "Address", timeout: float) -> Any:
    # Drivers load on first use: SQLAlchemy alone takes several times as long as the rest.
    if address.engine == "redis":
        from jobctl.backends.redis import RedisServer

        return RedisServer(address, timeout)
    from jobctl.backends.sql import Database

    return Database(address, timeout)
