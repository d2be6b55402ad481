"""Writes a Python application, the package `sales`, and runs its processes."""

import importlib
import os
import signal
import sys
from contextlib import contextmanager, suppress

from tests.deploys.drawing import Field, order_fields
from tests.deploys.systems.base import System
from tests.support.servers import wait_for
from tests.support.workers import forking

_TYPES = {
    "text": "str",
    "number": "int",
    "list": "list[str]",
    "speed": 'Literal["slow", "fast"]',
    "slow": 'Literal["slow"]',
}
_DEFAULTS = {"text": '""', "number": "0"}

_PACKAGE = """\
import json

import jobctl

URL = {url!r}
SETTINGS = {settings!r}
registry = {registry}


def record(payload):
    with open({log!r}, "a") as log:
        log.write(json.dumps({{"task": payload}}) + "\\n")

{set_up}

from sales import billing, tasks
"""
_MODULE = """\
from typing import Literal

import pydantic

from sales import record, registry, task
"""
_CONTRACT = """

@registry.payload({name!r})
class {model}(pydantic.BaseModel):
    {fields}
"""
_HANDLER = """

@task({name!r})
def {function}({parameters}):
    payload = dict({values})
    {validation}record(payload)
"""


class PythonSystem(System):
    """A subclass gives the code that makes the app, and the decorator `task(wire_name)`.

    With `contracts`, the guard or else the handler enforces the types. Otherwise they are hints.
    """

    set_up: str
    install_guard = ""
    app = "sales:app"  # the registry
    options = {  # noqa: RUF012
        "contracts": (False, True),
        "positional": (False, False, True),
        "takes_kwargs": (False, False, False, True),
    }

    @property
    def registries(self):
        return (self.app, "sales:registry") if self.settings["contracts"] else (self.app,)

    def produce(self, sales, handler, args, kwargs):
        """Enqueue one call of a handler. `sales` is the imported package."""
        raise NotImplementedError

    def work(self, sales):
        """Be a worker that runs one job at a time, until SIGTERM."""
        raise NotImplementedError

    def has_stopped(self, process):
        return process.exitcode is not None

    def write(self, release):
        package = release.folder / "sales"
        package.mkdir()
        (package / "__init__.py").write_text(
            _PACKAGE.format(
                url=self.url,
                settings=self.settings | {"deletes": self.deletes},
                registry="jobctl.Registry()" if self.settings["contracts"] else None,
                log=str(release.log),
                set_up=self.set_up + (self.install_guard if self.guarded else ""),
            )
        )
        modules = {"tasks": {"resize": [Field("width", "number")]}, "billing": {}}
        if release.change != "remove-handler":
            home = "billing" if release.change == "move-handler" else "tasks"
            modules[home]["order"] = order_fields(release.change)
        if release.change == "add-handler":
            modules["billing"]["refund"] = [Field("cents", "number")]
        for module, handlers in modules.items():
            code = [self._handler(f"sales.{module}.{key}", each) for key, each in handlers.items()]
            (package / f"{module}.py").write_text(_MODULE + "".join(code))

    def _handler(self, name, fields):
        """Return the source of a handler, and of its contract if the application has those."""
        function = name.rpartition(".")[2]
        declared = [_declaration(each) for each in fields]
        more = ["**context"] if self.settings["takes_kwargs"] else []
        validates = self.settings["contracts"] and not self.guarded
        handler = _HANDLER.format(
            name=name,
            function=function,
            parameters=", ".join(declared + more),
            values=", ".join(f"{each.name}={each.name}" for each in fields),
            validation=f"registry.decode({name!r}, payload)\n    " if validates else "",
        )
        if not self.settings["contracts"]:
            return handler
        fields = "\n    ".join(declared)
        return _CONTRACT.format(name=name, model=function.title(), fields=fields) + handler

    def enqueue(self, release, jobs):
        release.call(self._produce_all, jobs)

    def _produce_all(self, jobs):
        sales = importlib.import_module("sales")
        for name, payload in jobs:
            call = (tuple(payload.values()), {}) if self.settings["positional"] else ((), payload)
            self.produce(sales, getattr(sales.tasks, name), *call)

    @contextmanager
    def worker(self, release, *, is_last=False):
        process = forking.Process(target=self._be_worker, args=(release,))
        process.start()
        try:
            yield
            if not is_last:
                process.terminate()
                wait_for(lambda: self.has_stopped(process), what="the old worker to stop")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def _be_worker(self, release):
        os.setsid()
        release.enter()
        with open("worker.log", "a") as log:
            for stream in (sys.__stdout__, sys.__stderr__):
                os.dup2(log.fileno(), stream.fileno())
        self.work(importlib.import_module("sales"))


def _declaration(field):
    default = "" if field.is_required else f" = {_DEFAULTS[field.type]}"
    return f"{field.name}: {_TYPES[field.type]}{default}"
