"""A Procrastinate app as a registry."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jobctl.common.supported_releases import PROCRASTINATE
from jobctl.formats.payload import version_of
from jobctl.model import Call, Schedule
from jobctl.registry.app_handlers import App, Handler
from jobctl.registry.signatures import Signature
from jobctl.systems.procrastinate.connection_settings import locate_store
from jobctl.systems.procrastinate.release_differences import installed_version, middleware_around


def task_signature(task: Any, worker_options: Mapping[str, Any]) -> Signature | None:
    """Return the arguments that a task takes from a stored job, or None if unknown."""
    if not (found := Signature.of(task.func, supplied=int(task.pass_context))):
        return None
    # Procrastinate stores keywords only, so the order of the parameters is free to change.
    positional = found.positional[: found.positional_only]
    # Middleware can change `context.job.task_kwargs`, which the worker reads at the call.
    return replace(found, positional=positional, more_positional=False).behind(
        "its middleware", *middleware_around(task, worker_options)
    )


# The second is `procrastinate.contrib.django:app`.
CLASSES = ("App", "ProxyApp")


def read(app: Any) -> App:
    """Return the app's handlers, periodic tasks and database."""
    PROCRASTINATE.require(installed_version())
    app.perform_import_paths()
    names: dict[int, list[str]] = {}
    for name, task in app.tasks.items():
        names.setdefault(id(task), []).append(name)
    handlers = [_handler(app, own) for own in names.values()]
    schedules = schedules_of(app)
    return App(
        handlers, schedules, native={"procrastinate": schedules}, app_store=locate_store(app)
    )


def schedules_of(app: Any) -> list[Schedule]:
    return [_schedule(each) for each in app.periodic_registry.periodic_tasks.values()]


def _handler(app: Any, names: list[str]) -> Handler:
    """Return the handler of one task, which the app knows by all of `names`."""
    task = app.tasks[names[0]]
    main = task.name if task.name in names else names[0]
    return Handler(
        main,
        partial(task_signature, task, app.worker_defaults),
        aliases=[name for name in names if name != main],
        built_in=getattr(task.func, "__module__", "").startswith("procrastinate."),
    )


def _schedule(periodic: Any) -> Schedule:
    options, name = periodic.configure_kwargs, periodic.task.name
    call = Call((), {**(options.get("task_kwargs") or {}), "timestamp": 0})
    return Schedule(
        id=f"{name}:{periodic.periodic_id}" if periodic.periodic_id else name,
        wire_name=name,
        version=version_of(call),
        queue=options.get("queue") or periodic.task.queue,
        spec=periodic.cron,
        body=call,
    )
