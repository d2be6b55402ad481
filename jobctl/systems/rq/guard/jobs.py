"""Reads the name, arguments, version and handler's signature of one of RQ's Job objects."""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from rq.job import UNEVALUATED, Job

from jobctl.formats.payload import VERSION_HEADER
from jobctl.formats.pickles import load_pickle
from jobctl.guards.admission import Gate, version_in
from jobctl.model import Call
from jobctl.registry.signatures import Signature, overrides
from jobctl.systems.rq.method_names import stored_method


def wire_name_of(job: Job) -> str:
    """Return a job's function path. For a method, that starts with the class in its data."""
    name = str(job.func_name)
    if job.instance is None:
        return name
    data: Any = job._data
    if data is UNEVALUATED:
        # Not `job.data`, which would keep these bytes though the producer may yet change the job.
        data = job.serializer.dumps((name, job.instance, (), {}))
    return str((isinstance(data, bytes) and stored_method(data)) or name)


def contract_name_of(job: Job, gate: Gate) -> str:
    """Return the name to look a job's contract up by. A method's may have its bare name."""
    name, bare = wire_name_of(job), str(job.func_name)
    return bare if name != bare and not gate.contract(name) and gate.contract(bare) else name


def call_of(job: Job) -> Call:
    return Call(job.args, job.kwargs)


def stamp_of(job: Job) -> object:
    """Return the version stamp in a job's meta as it is stored, or None."""
    meta: Any = job.meta
    # What RQ leaves where the meta holds an instance of a class that is gone.
    if isinstance(meta, dict) and isinstance(meta.get("unserialized"), bytes):
        meta = {**_readable(meta["unserialized"]), **meta}
    return meta.get(VERSION_HEADER) if isinstance(meta, dict) else None


def _readable(pickled: bytes) -> dict[Any, Any]:
    """Return the entries of a pickled meta, without loading the classes that it names."""
    meta, _ = load_pickle(pickled)
    return meta if isinstance(meta, dict) else {}


def version_of_job(job: Job) -> int | None:
    return version_in(call_of(job), stamp_of(job))


def execute_overrides(kind: type[Job]) -> list[object]:
    """Return the `_execute` methods with which an application's job class overrides RQ's."""
    return overrides(kind, Job, "_execute")


def loaded_function(name: str) -> object | None:
    """Return the function at an import path, if its module is loaded already."""
    module, _, attribute = name.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    return found if inspect.isfunction(found) else None


def signature_of(kind: type[Job], handler: object) -> Signature | None:
    """Return the handler's signature as this job class calls it, or None if it is unknown."""
    if not callable(handler):
        return None
    # A method must not be kept, since it holds its job's instance.
    return (_kept_signature if inspect.isfunction(handler) else _signature)(kind, handler)


def _signature(kind: type[Job], handler: Callable[..., Any]) -> Signature | None:
    signature = Signature.of(handler)
    return signature and signature.behind("its job class", *execute_overrides(kind))


_kept_signature = lru_cache(1024)(_signature)
