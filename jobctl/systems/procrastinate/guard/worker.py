"""The guard on one worker: a decision before each job, and a record of each failure."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

from procrastinate import jobs
from procrastinate.exceptions import ConnectorException

from jobctl.errors import StoreError
from jobctl.formats.guard import Parking
from jobctl.guards.binding import did_not_bind
from jobctl.guards.gate import CORRUPT, NO_HANDLER, Gate, Refusal, log
from jobctl.guards.presence import Presence
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.systems.procrastinate.guard import board, connectors, fence, queries, retention
from jobctl.systems.procrastinate.guard.counting import counting_for, version_of_job
from jobctl.systems.procrastinate.tasks import task_signature

T = TypeVar("T")

HOOKS = (
    *("_process_job", "_log_job_outcome", "_persist_job_status", "_run_loop", "_shutdown"),
    *("_stop_event", "_running_jobs", "_job_ids_to_abort"),
)
_AFTER_A_FAILED_PARKING = 1.0  # seconds


def route(app: Any, gate: Gate, name: str) -> tuple[str, Any]:
    """The name whose contract a job has, and its task or None. An alias shares both."""
    task = app.tasks.get(name) or app.tasks.get(gate.main_name(name))
    return task.name if task and not gate.contract(name) else name, task


class WorkerGuard:
    """Wraps the methods of one worker, so that an application's own worker class is kept."""

    def __init__(self, worker: Any, gate: Gate, registry: Registry | None) -> None:
        self._registry = registry
        self._announce: Callable[[], Presence] | None = None
        self._presence: Presence | None = None
        self._worker, self._app, self._gate = worker, worker.app, gate
        self._signature = cache(partial(task_signature, worker_options=vars(worker)))
        self._errors: dict[int | None, BaseException] = {}
        for name in ("run", *HOOKS[:5]):
            setattr(worker, name, partial(getattr(self, name), getattr(worker, name)))

    @property
    def _has_database(self) -> bool:
        return connectors.has_database(self._app.connector)

    async def run(self, run: Any) -> None:
        self._gate.check_registries()
        if not self._has_database:
            await run()
            return
        connector = self._app.connector
        try:
            await connector.execute_query_async(queries.SET_UP)
            await connector.execute_query_async(queries.COUNT, is_worker=True, increments="[]")
            schema = (await connector.execute_query_one_async(queries.SCHEMA))["name"]
        except ConnectorException as error:
            raise StoreError(
                f"jobctl's guard cannot set up its tables: {error.__cause__ or error}. Run one "
                "worker as a role that may create tables beside procrastinate_jobs."
            ) from error
        fence.put_up(connector)
        manifest = board.manifest_for(self._app, self._registry)
        self._announce = partial(board.presence_of, self._worker, schema, manifest)
        await retention.sweep(connector)
        sweeping = asyncio.create_task(retention.keep_sweeping(connector))
        try:
            await run()
        finally:
            sweeping.cancel()
            await counting_for(connector).flush_async()

    async def _run_loop(self, run_loop: Any) -> None:
        """By now the worker has its id, and no job yet."""
        if not self._announce:
            await run_loop()
            return
        presence = self._presence = self._announce()
        try:
            await _uninterrupted(_in_own_thread(presence.start))
            await run_loop()
        finally:
            await _uninterrupted(_in_own_thread(presence.leave))

    async def _shutdown(self, shutdown: Any, *args: Any, **kwargs: Any) -> None:
        if self._presence:
            self._presence.stopping()
        await shutdown(*args, **kwargs)

    async def _process_job(self, process: Any, context: Any) -> None:
        job = context.job
        counting_for(self._app.connector).dequeued(job)
        name, task = route(self._app, self._gate, job.task_name)
        call, version = Call((), job.task_kwargs), version_of_job(job)
        if task and job.task_name not in self._app.tasks:
            job = job.evolve(task_name=self._gate.main_name(job.task_name))
            # The worker looks here for the task of a job that is to be aborted.
            context = self._worker._running_jobs[asyncio.current_task()] = context.evolve(job=job)
        admitted = await self._admit(name, task, call, version)
        if isinstance(admitted, Refusal):
            await _uninterrupted(self._refuse(job, admitted))
            return
        if admitted is not call:
            # The row keeps the stored name and arguments: a retry does not write them.
            context = context.evolve(job=job.evolve(task_kwargs=admitted.kwargs))
        with self._gate.running(name, admitted, version, self._signature(task)):
            await process(context)

    async def _admit(self, name: str, task: Any, call: Call, version: int | None) -> Call | Refusal:
        if not isinstance(call.kwargs, dict):
            return CORRUPT
        if not task:
            return NO_HANDLER
        admit = partial(self._gate.admit, name, call, version, self._signature(task))
        if not ((contract := self._gate.contract(name)) and version in contract.upcasters):
            return admit()

        def upcast() -> Call | Refusal:
            try:
                return admit()
            finally:
                connectors.release_djangos_connections()

        # An upcaster may query a database, which must not stall the other jobs.
        return await _uninterrupted(asyncio.to_thread(upcast))

    async def _refuse(self, job: jobs.Job, refusal: Refusal) -> None:
        if self._has_database:
            await self._put_off_or_quarantine(job, refusal)
        else:
            log.error("Job %s is refused: %s.", job.id, refusal.error)
            await self._app.job_manager.finish_job(job, jobs.Status.FAILED, delete_job=False)
        self._worker._job_ids_to_abort.pop(job.id, None)

    async def _put_off_or_quarantine(self, job: jobs.Job, refusal: Refusal) -> None:
        delay = refusal.delay(await self._waited(job)) if refusal.may_pass else None
        # A job cannot be put off while a twin waits with its queueing lock. It is then parked.
        while not (
            (delay and await self._put_off(job, delay))
            or await self._quarantine(job, refusal)
            or await self._put_off(job, _AFTER_A_FAILED_PARKING)
            or self._worker._stop_event.is_set()
        ):
            await asyncio.sleep(_AFTER_A_FAILED_PARKING)

    async def _waited(self, job: jobs.Job) -> float:
        try:
            row = await self._app.connector.execute_query_one_async(queries.WAITED, job_id=job.id)
        except ConnectorException as error:
            log.warning("How long job %s has waited is not known: %s", job.id, _kind(error))
            return 0
        return float(row["seconds"])

    async def _put_off(self, job: jobs.Job, seconds: float) -> bool:
        return await self._try("put off", queries.PUT_OFF, **self._claim(job), seconds=seconds)

    async def _quarantine(self, job: jobs.Job, refusal: Refusal) -> bool:
        record = self._record(job, refusal.parking())
        if is_parked := await self._try("parked", queries.QUARANTINE, **record):
            log.warning("Job %s is quarantined: %s.", job.id, refusal.reason)
        return is_parked

    async def _try(self, what: str, query: str, **arguments: Any) -> bool:
        try:
            await self._app.connector.execute_query_async(query, **arguments)
        except ConnectorException as error:
            log.error("Job %s could not be %s: %s", arguments["job_id"], what, _kind(error))
            return False
        return True

    def _log_job_outcome(self, log_outcome: Any, **outcome: Any) -> None:
        # The one place at which the worker hands the exception on.
        if isinstance(error := outcome["exc_info"], BaseException):
            self._errors[outcome["context"].job.id] = error
        log_outcome(**outcome)

    async def _persist_job_status(self, persist: Any, **outcome: Any) -> None:
        job = outcome["job"]
        error = self._errors.pop(job.id, None)
        if error is not None and outcome["status"] == jobs.Status.FAILED:
            if refusal := self._misfit(job, error):
                await self._refuse(job, refusal)
                return
            is_deleted = self._worker.delete_jobs is jobs.DeleteJobCondition.ALWAYS
            if self._has_database and not (outcome["retry_decision"] or is_deleted):
                record, most = self._record(job, Parking.dead(error)), queries.MOST_DEAD_RECORDS
                await self._try("recorded as dead", queries.RECORD_DEATH, most=most, **record)
        with fence.only_while_held(self._claim(job)):
            await persist(**outcome)

    def _claim(self, job: jobs.Job) -> dict[str, Any]:
        return fence.claim_on(job, self._worker.worker_id)

    def _record(self, job: jobs.Job, parking: Parking) -> dict[str, Any]:
        return {**self._claim(job), "state": str(parking.state), "record": parking.dump().decode()}

    def _misfit(self, job: jobs.Job, error: BaseException) -> Refusal | None:
        """Behind a decorator or middleware, only the call itself shows that a job does not fit."""
        task = self._app.tasks[job.task_name]
        if not did_not_bind(task.func, error):
            return None
        return self._gate.misfit(Call((), job.task_kwargs), self._signature(task))


async def _in_own_thread(step: Callable[[], None]) -> None:
    """Not in the loop's own executor, where it could wait behind the application's work."""
    executor = ThreadPoolExecutor(1, "jobctl")
    try:
        await asyncio.wrap_future(executor.submit(step))
    except RuntimeError:  # Python is exiting, or has no more threads
        step()
    finally:
        executor.shutdown(wait=False)


async def _uninterrupted(step: Awaitable[T]) -> T:
    """An abort that comes meanwhile is kept for what follows, or the job would stay `doing`."""
    running, is_cancelled = asyncio.ensure_future(step), False
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            is_cancelled = True
    if is_cancelled and (current := asyncio.current_task()):
        current.uncancel()
        current.cancel()
    return running.result()


def _kind(error: BaseException) -> str:
    """Postgres's own message may quote the row."""
    return type(error.__cause__ or error).__name__
