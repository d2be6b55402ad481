"""The guard for RQ: `rq worker --worker-class jobctl.guards.rq.Worker`, and `Queue` for producers.

Both take the `jobctl.Registry` from JOBCTL_REGISTRY.
"""

import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache, lru_cache, partial
from inspect import CO_VARKEYWORDS, unwrap
from types import FunctionType
from typing import Any

import rq
from redis.client import Pipeline
from rq.defaults import RQ_KEY_PREFIX
from rq.exceptions import DeserializationError
from rq.job import Job, JobStatus
from rq.rate_limit import release_slot
from rq.serializers import DefaultSerializer
from rq.timeouts import BaseTimeoutException
from rq.utils import now, utcformat
from rq.worker.base import BaseWorker

from jobctl.formats.payload import VERSION_HEADER, VERSION_KEY
from jobctl.formats.pickles import load_pickle
from jobctl.guards.counters import flush_all
from jobctl.guards.gate import CORRUPT, RICH_TYPES, Gate, Refusal, log, require_hooks, version_in
from jobctl.guards.ledger import Ledger
from jobctl.model import Call, Verdict
from jobctl.registry.registry import Registry, Undecodable
from jobctl.registry.signatures import Signature
from jobctl.systems.rq.keys import PARKING_FIELD
from jobctl.values import registry_specs

__all__ = ["Guard", "Queue", "SimpleWorker", "Worker", "register_cron"]

_FOREVER = -1
_AFTER_A_FAILED_PARKING = 1.0  # seconds


@cache
def _gate_of(setting: str) -> Gate:
    """The setting may also name modules, manifests and a decoder, which are for the command."""
    specs, _ = registry_specs(setting)
    found = (pkgutil.resolve_name(spec) for spec in specs if re.fullmatch(r"[\w.]+:[\w.]+", spec))
    return Gate(*(each for each in found if isinstance(each, Registry)), kept_types=RICH_TYPES)


def _gate() -> Gate:
    return _gate_of(os.environ.get("JOBCTL_REGISTRY", ""))


def _ledger(connection: Any) -> Ledger:
    # Applications make a Queue for each request, and share the connection.
    if "jobctl_ledger" not in vars(connection):
        connection.jobctl_ledger = Ledger(connection, f"{RQ_KEY_PREFIX}:")
    ledger: Ledger = connection.jobctl_ledger
    return ledger


def _signature(job: Job, handler: Callable[..., Any]) -> Signature | None:
    if type(job)._execute is not Job._execute:
        return None  # a job class of the application's may change the arguments
    return _cached_signature(handler) if type(handler) is FunctionType else Signature.of(handler)


_cached_signature = lru_cache(1024)(Signature.of)


def _may_read_version(handler: Any) -> bool:
    """A quick test, for where reading the signature costs too much."""
    code = getattr(unwrap(handler), "__code__", None)
    return not code or VERSION_KEY in code.co_varnames or code.co_flags & CO_VARKEYWORDS > 0


def _header(job: Job) -> object:
    return job.meta.get(VERSION_HEADER) if isinstance(job.meta, dict) else None


class Queue(rq.Queue):
    """Validates, stamps and counts each new job. `registry` outranks JOBCTL_REGISTRY."""

    def __init__(self, *args: Any, registry: Registry | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_gate = None if registry is None else Gate(registry)

    def create_job(self, func: Any, *args: Any, **kwargs: Any) -> Job:
        job = super().create_job(func, *args, **kwargs)
        gate, name = self._own_gate or _gate(), str(job.func_name)
        call, running = Call(job.args, job.kwargs), rq.get_current_job()
        if running and _header(job) is not None and _header(job) == _header(running):
            # A handler passes its own meta on, and that version is not this job's.
            job.meta = {key: value for key, value in job.meta.items() if key != VERSION_HEADER}
        if gate.contract(name):
            signature = _signature(job, func) if callable(func) else None
            job.meta = {**job.meta, VERSION_HEADER: gate.stamp(name, call, signature, _header(job))}
        _ledger(self.connection).counters.enqueued(name, version_in(call, _header(job)))
        return job


def register_cron(
    func: Callable[..., Any],
    queue_name: str,
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    meta: dict[str, Any] | None = None,
    registry: Registry | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`rq.cron.register`, validated and stamped. `rq cron` always enqueues with RQ's own Queue."""
    from rq import cron  # no worker needs it

    gate = _gate() if registry is None else Gate(registry)
    name, call = f"{func.__module__}.{func.__qualname__}", Call(args or (), kwargs or {})
    if version := gate.stamp(name, call, Signature.of(func), (meta or {}).get(VERSION_HEADER)):
        meta = {**(meta or {}), VERSION_HEADER: version}
    return cron.register(func, queue_name, args, kwargs, meta=meta, **options)


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(f"{refusal.reason}: {refusal.error}")
        self.refusal = refusal


class Guard(BaseWorker):
    """Put it first among the bases of a worker class of your own."""

    def work(self, *args: Any, **kwargs: Any) -> bool:
        require_hooks("RQ", BaseWorker, "_finalize_failure")
        require_hooks("RQ", Job(connection=self.connection), "_execute", "_handle_failure", "_args")
        self._gate, self._ledger = _gate(), _ledger(self.connection)
        self._gate.check_registries()
        self._ledger.announce()
        # A job that is put off comes back only through a scheduler.
        return super().work(*args, **{**kwargs, "with_scheduler": True})

    def teardown(self) -> None:
        # RQ can take a minute to exit after it signs off, and is often killed meanwhile.
        flush_all()
        super().teardown()  # type: ignore[no-untyped-call]

    def execute_job(self, job: Job, queue: rq.Queue) -> None:
        job.failure_ttl = _FOREVER
        with suppress(Exception):  # `_run` will say what is wrong
            job.jobctl_is_admitted = self._receive(job)  # type: ignore[attr-defined]
        super().execute_job(job, queue)

    def _receive(self, job: Job) -> bool:
        """Count a job, and admit it if that takes none of the application's code.

        A work horse would write each count by itself, and pays for each page that it touches.
        """
        if job.data[:1] == b"\x80":
            unpacked, has_opaque = load_pickle(job.data)
            is_exact = not has_opaque and job.serializer is DefaultSerializer
        else:
            unpacked, is_exact = job.serializer.loads(job.data), True
        name, instance, args, kwargs = unpacked
        call = Call(args, kwargs)
        version = version_in(call, _header(job))
        self._ledger.counters.dequeued(str(name), version, job.created_at.timestamp())
        # These also fill the caches that each work horse would otherwise fill anew.
        module, _, function = name.rpartition(".")
        handler = vars(sys.modules[module]).get(function) if module in sys.modules else None
        signature = _signature(job, handler) if type(handler) is FunctionType else None
        is_admitted = self._gate.surely_admits(name, call, version, signature)
        is_ordinary = is_exact and instance is None and type(job) is Job
        return is_admitted and is_ordinary and signature is not None

    def perform_job(self, job: Job, *args: Any, **kwargs: Any) -> bool:
        try:
            return super().perform_job(job, *args, **kwargs)
        finally:
            if self.is_horse:
                flush_all()  # what the handler enqueued

    def prepare_job_execution(self, job: Job, *args: Any, **kwargs: Any) -> None:
        patched: Any = job
        if not getattr(job, "jobctl_is_admitted", False):
            patched._execute = partial(self._run, job, job._execute)
        patched.prepare_for_execution = partial(_prepare_to_stay, job, job.prepare_for_execution)
        try:
            super().prepare_job_execution(job, *args, **kwargs)
        except DeserializationError:
            pass  # RQ unpacks the job here only to name its process
        finally:
            del patched.prepare_for_execution  # a cycle, which would keep the job in memory

    def _run(self, job: Job, execute: Callable[[], Any]) -> Any:
        """Inside the job's timeout, and once it is recorded as started."""
        try:
            name, call = str(job.func_name), Call(job.args, job.kwargs)
        except DeserializationError as error:
            detail = f"{CORRUPT.error}: {type(error.__cause__).__name__}"
            raise _Refused(CORRUPT._replace(error=detail)) from error
        try:
            handler = job.func
        except BaseTimeoutException:
            raise
        except Exception as error:
            raise _Refused(
                Refusal(Verdict.NO_HANDLER, f"{type(error).__name__}: {error}")
            ) from error
        version = version_in(call, _header(job))
        admit = partial(self._gate.admit, name, call, version)
        contract = self._gate.contract(name)
        # Reading a signature in a new process costs a quarter of a no-op job. Where the arguments
        # need no change, the call itself shows whether they bind.
        is_plain = version == contract.version and not call.args if contract else version == 1
        if is_plain and not (contract and _may_read_version(handler)) and admit(None) is call:
            try:
                return execute()
            except TypeError:
                _require_binding(call, _signature(job, handler))
                raise
        admitted = admit(_signature(job, handler))
        if isinstance(admitted, Refusal):
            raise _Refused(admitted)
        # Not through the setters, which would have a retry store these in place of the payload.
        job._args, job._kwargs = tuple(admitted.args), dict(admitted.kwargs)
        return execute()

    def _finalize_failure(self, job: Job, queue: rq.Queue, execution: Any, exc_info: Any) -> None:
        """A refused job has not failed: no retry is spent, and no callback or dependent runs."""
        error = exc_info[1]
        if not isinstance(error, _Refused):
            super()._finalize_failure(job, queue, execution, exc_info)
            return
        delay = self._ledger.delay(job.id, error.refusal)
        if delay is None:
            try:
                self._quarantine(job, execution, error)
            except Exception as failure:
                log.error("Job %s could not be parked, and is put off: %r", job.id, failure)
                delay = _AFTER_A_FAILED_PARKING
        if delay is not None:
            job.ended_at = None
            with self.connection.pipeline() as pipeline:
                queue.schedule_job(job, now() + timedelta(seconds=delay), pipeline=pipeline)
                self.cleanup_execution(job, pipeline=pipeline, execution=execution)
                pipeline.execute()
        release_slot(job)

    def _quarantine(self, job: Job, execution: Any, error: _Refused) -> None:
        job.ended_at = now()
        # Every way back to a queue rewrites one of these, so they tie the record to this parking.
        times = [utcformat(each) if each else "" for each in (job.enqueued_at, job.ended_at)]
        parking = error.refusal.parking(times=times)
        with self.connection.pipeline() as pipeline:
            pipeline.hset(job.key, PARKING_FIELD, parking.dump())
            job.set_status(JobStatus.FAILED, pipeline=pipeline)
            job._handle_failure("".join(traceback.format_exception(error)), pipeline, self.name)
            self.cleanup_execution(job, pipeline=pipeline, execution=execution)
            pipeline.execute()
        log.warning("Job %s is quarantined: %s.", job.id, error)


def _require_binding(call: Call, signature: Signature | None) -> None:
    try:
        if signature:
            signature.refuse_misfit(call)
    except Undecodable as error:
        raise _Refused(Refusal(error.verdict, str(error))) from None


def _prepare_to_stay(job: Job, prepare: Callable[..., None], name: str, pipeline: Any) -> None:
    """If this worker is killed, another parks the job, by the failure_ttl that is stored."""
    prepare(name, pipeline=pipeline)
    words, options = pipeline.command_stack[-1] if type(pipeline) is Pipeline else ((), {})
    if words[:2] == ("HSET", job.key):
        # A command of its own would cost more than all the rest of the guard.
        pipeline.command_stack[-1] = ((*words, "failure_ttl", _FOREVER), options)
    else:
        pipeline.hset(job.key, "failure_ttl", _FOREVER)


class Worker(Guard, rq.Worker):
    pass


class SimpleWorker(Guard, rq.SimpleWorker):
    pass
