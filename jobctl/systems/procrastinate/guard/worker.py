"""The guard on one worker: a decision before each job, and a record of each failure."""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

from procrastinate import jobs
from procrastinate.exceptions import ConnectorException

from jobctl.errors import StoreError
from jobctl.formats.guard_records import FailureRecord
from jobctl.guards import recording_failures
from jobctl.guards.admission import CORRUPT, NO_HANDLER, Gate, Refusal, log
from jobctl.guards.heartbeat import Heartbeat, PendingManifest, manifest_of
from jobctl.guards.signature_errors import did_not_bind
from jobctl.guards.startup_checks import Support, require_private_names
from jobctl.model import EVERY_QUEUE, Call, Verdict
from jobctl.registry.registry import Registry
from jobctl.registry.running_jobs import RunningJob
from jobctl.systems.procrastinate.app_registry import read, task_signature
from jobctl.systems.procrastinate.guard import connectors, fetch_and_finish, queries, retention
from jobctl.systems.procrastinate.guard.async_waits import (
    in_own_thread,
    uninterrupted,
    with_time_limit,
)
from jobctl.systems.procrastinate.guard.fetch_and_finish import Ending, error_type
from jobctl.systems.procrastinate.guard.heartbeat import PostgresWorkerRecords
from jobctl.systems.procrastinate.guard.private_names import WORKER_HOOKS, open_pool_names
from jobctl.systems.procrastinate.guard.traffic_counts import counts_for, version_of_job

_AFTER_A_FAILED_PARKING = 1.0  # seconds

# Reports an error of its block as a doubt and goes on, without holding up the event loop.
_doubt_on_failure = partial(recording_failures.on_failure, wait=False)


def route(app: Any, gate: Gate, name: str) -> tuple[str, Any]:
    """Return the name whose contract a job has, and its task or None. An alias shares both."""
    task = app.tasks.get(name) or app.tasks.get(gate.main_name(name))
    return task.name if task and not gate.contract(name) else name, task


class WorkerGuard:
    """Wraps the methods of one worker, so that an application's own worker class is kept.

    Each wrapper has the name of the method that it wraps, and gets that as its first argument.
    """

    def __init__(
        self, worker: Any, gate: Gate, registry: Registry | None, support: Support
    ) -> None:
        self._worker, self._app = worker, worker.app
        self._gate, self._registry, self._support = gate, registry, support
        self._schema: str | None = None
        self._manifest: PendingManifest | None = None
        self._records: PostgresWorkerRecords | None = None
        self._heartbeat: Heartbeat | None = None
        self._signature = cache(partial(task_signature, worker_options=vars(worker)))
        self._errors: dict[int | None, BaseException] = {}
        for name in ("run", *WORKER_HOOKS):
            setattr(worker, name, partial(getattr(self, name), getattr(worker, name)))

    @property
    def _has_database(self) -> bool:
        return connectors.has_database(self._app.connector)

    # Starting and stopping

    async def run(self, run: Any) -> None:
        """Check that the guard can work, set up its tables, and run the worker."""
        self._support.require_for_worker()
        self._gate.check_registries()
        if not self._has_database:
            await run()
            return
        connector = self._app.connector
        require_private_names(open_pool_names(connector))
        self._worker._stop_event.clear()  # of an earlier run
        await self._set_up_tables(connector)
        fetch_and_finish.install(connector)
        self._manifest = manifest_of(partial(read, self._app), [self._registry])
        sweeping = asyncio.create_task(retention.keep_sweeping(connector))
        # A deleted job leaves no `deferred` event, so its count has to tell when it was deferred.
        ages = fetch_and_finish.job_ages.set({} if self._deletes_jobs else None)
        try:
            self._repeat_early_stop()
            await run()
        finally:
            fetch_and_finish.job_ages.reset(ages)
            self._manifest.cancel()
            sweeping.cancel()
            await asyncio.wait([sweeping])

    @property
    def _deletes_jobs(self) -> bool:
        return self._worker.delete_jobs is not jobs.DeleteJobCondition.NEVER

    async def _set_up_tables(self, connector: Any) -> None:
        try:
            await connector.execute_query_async(queries.SET_UP)
            self._schema = (await connector.execute_query_one_async(queries.SCHEMA))["name"]
        except ConnectorException as error:
            raise StoreError(
                f"jobctl's guard cannot set up its tables: {error.__cause__ or error}. Run one "
                "worker as a role that may create tables beside procrastinate_jobs."
            ) from error
        try:
            mark = connector.execute_query_async(queries.COUNT, is_worker=True, increments="[]")
            await with_time_limit(mark, is_upkeep=True)
        except Exception as error:
            log.warning("The guard could not record that it is in use: %s", error_type(error))
        await retention.sweep(connector)

    def _repeat_early_stop(self) -> None:
        """Repeat a stop that came while the guard was starting, since the worker will clear it."""
        if self._worker._stop_event.is_set():
            asyncio.get_running_loop().call_soon(self._worker.stop)

    async def _run_loop(self, run_loop: Any) -> None:
        """Keep the worker's record while its loop runs. By now it has its id, and no job yet."""
        self._records = self._heartbeat = None
        if self._schema and self._has_database:
            with _doubt_on_failure("record", "its own heartbeat"):
                records = self._records = PostgresWorkerRecords(self._worker, self._schema)
                self._heartbeat = self._new_heartbeat(records)
                counts_for(self._app.connector).use_connection_of(records)
        try:
            if self._heartbeat:
                await uninterrupted(in_own_thread(self._heartbeat.start))
                self._repeat_early_stop()
            await run_loop()
        finally:
            await uninterrupted(self._leave())

    def _new_heartbeat(self, records: PostgresWorkerRecords) -> Heartbeat:
        queues, worker_id = list(self._worker.queues or [EVERY_QUEUE]), str(self._worker.worker_id)
        library = self._support.library
        return Heartbeat(records, worker_id, lambda: queues, self._manifest, library=library)

    async def _leave(self) -> None:
        """Write the last counts, and then remove the record unless it has to tell of a failure."""
        with _doubt_on_failure("count", "its last counts"):
            await counts_for(self._app.connector).flush_or_doubt()
        if self._heartbeat:
            await in_own_thread(self._heartbeat.leave)
        if self._records:
            self._records.close()

    async def _shutdown(self, shutdown: Any, *args: Any, **kwargs: Any) -> None:
        if self._heartbeat:
            self._heartbeat.stopping()
        await shutdown(*args, **kwargs)

    # Before a job runs

    async def _process_job(self, process: Any, context: Any) -> None:
        """Count the job, and then refuse it or run it with the current version of its payload."""
        job = context.job
        with _doubt_on_failure("count", "a delivery"):
            counts_for(self._app.connector).dequeued(job, _deferred_at(job))
        running = None
        try:
            context, running, refusal = await self._admit(context)
        except Exception as error:
            refusal = self._gate_failed(job, error)
        if refusal:
            await uninterrupted(self._refuse(job, refusal))
            return
        with running or nullcontext():
            await process(context)

    async def _admit(self, context: Any) -> tuple[Any, RunningJob | None, Refusal | None]:
        """Return the handler's context, and either what to run it in or why it must not run."""
        job = context.job
        name, task = route(self._app, self._gate, job.task_name)
        if not isinstance(job.task_kwargs, dict):
            return context, None, CORRUPT
        if not task:
            return context, None, NO_HANDLER
        if job.task_name not in self._app.tasks:
            job = job.evolve(task_name=self._gate.main_name(job.task_name))
            # The worker looks here for the task of a job that is to be aborted.
            context = self._worker._running_jobs[asyncio.current_task()] = context.evolve(job=job)
        call, version = Call((), job.task_kwargs), version_of_job(job)
        signature, contract = self._signature(task), self._gate.contract(name)
        admit = partial(self._gate.admit, name, call, version, signature)
        if contract and version in contract.upcasters:
            # An upcaster may query a database, which must not stall the other jobs.
            admitted = await uninterrupted(asyncio.to_thread(_release_connections_after, admit))
        else:
            admitted = admit()
        if isinstance(admitted, Refusal):
            return context, None, admitted
        if admitted is not call:
            # The row keeps the stored name and arguments: a retry does not write them.
            context = context.evolve(job=job.evolve(task_kwargs=admitted.kwargs))
        return context, self._gate.running(name, admitted, version, signature), None

    def _gate_failed(self, job: jobs.Job, error: Exception) -> Refusal | None:
        """Let a job that could not be checked run, unless it may need upcasting."""
        log.error("Job %s could not be checked.", job.id, exc_info=error)
        task = self._app.tasks.get(job.task_name)
        if task and not (self._gate.contract(job.task_name) or self._gate.contract(task.name)):
            return None
        problem = f"the guard could not check it ({type(error).__name__})"
        return Refusal(Verdict.UNDECODABLE, problem, may_pass=True)

    # A job that is refused

    async def _refuse(self, job: jobs.Job, refusal: Refusal) -> None:
        if self._has_database:
            await self._put_off_or_quarantine(job, refusal)
        else:
            log.error("Job %s is refused: %s.", job.id, refusal.error)
            await self._app.job_manager.finish_job(job, jobs.Status.FAILED, delete_job=False)
        self._worker._job_ids_to_abort.pop(job.id, None)

    async def _put_off_or_quarantine(self, job: jobs.Job, refusal: Refusal) -> None:
        """Try until the job is no longer `doing`, or the worker stops."""
        delay = refusal.delay(await self._waited(job)) if refusal.may_pass else None
        # A job cannot be put off while another waits with its queueing lock. It is then parked.
        while not (
            (delay and await self._put_off(job, delay))
            or await self._quarantine(job, refusal)
            or await self._put_off(job, _AFTER_A_FAILED_PARKING)
            or self._worker._stop_event.is_set()
        ):
            await asyncio.sleep(_AFTER_A_FAILED_PARKING)

    async def _waited(self, job: jobs.Job) -> float:
        """Return the seconds since the job was first put off, or 0 if they cannot be read."""
        try:
            # The worker's own connection takes one round trip, and the pool up to four.
            if self._records:
                ask = partial(self._records.run_if_connected, queries.WAITED, job_id=job.id)
                if rows := await in_own_thread(ask):
                    return float(rows[0][0])
            asking = self._app.connector.execute_query_one_async(queries.WAITED, job_id=job.id)
            return float((await with_time_limit(asking))["seconds"])
        except Exception as error:
            log.warning("How long job %s has waited is not known: %s", job.id, error_type(error))
            return 0

    async def _put_off(self, job: jobs.Job, seconds: float) -> bool:
        return await self._try_write(job, "put off", queries.PUT_OFF, lambda: {"seconds": seconds})

    async def _quarantine(self, job: jobs.Job, refusal: Refusal) -> bool:
        is_parked = await self._try_write(
            job, "parked", queries.QUARANTINE, lambda: _record_arguments(refusal.failure_record())
        )
        if is_parked:
            log.warning("Job %s is quarantined: %s.", job.id, refusal.reason)
        return is_parked

    async def _try_write(
        self, job: jobs.Job, what: str, query: str, arguments: Callable[[], dict[str, Any]]
    ) -> bool:
        """Run a statement on a job that this worker holds, and return whether it succeeded."""
        try:
            claim = fetch_and_finish.claim_on(job, self._worker.worker_id)
            await with_time_limit(
                self._app.connector.execute_query_async(query, **claim, **arguments())
            )
        except Exception as error:
            log.error("Job %s could not be %s: %s", job.id, what, error_type(error))
            return False
        return True

    # After a job has run

    def _log_job_outcome(self, log_outcome: Any, *args: Any, **outcome: Any) -> None:
        """Keep the job's exception. The worker hands it on nowhere else."""
        if isinstance(error := outcome.get("exc_info"), BaseException) and "context" in outcome:
            self._errors[outcome["context"].job.id] = error
        log_outcome(*args, **outcome)

    async def _persist_job_status(self, persist: Any, *args: Any, **outcome: Any) -> None:
        """End the job with the cause of its death, or quarantine it if it never bound."""
        ending = refusal = None
        try:
            job = outcome["job"]
            ending = Ending(fetch_and_finish.claim_on(job, self._worker.worker_id))
            error = self._errors.pop(job.id, None)
            if error is not None and outcome["status"] == jobs.Status.FAILED:
                refusal = self._signature_mismatch(job, error)
                is_deleted = self._worker.delete_jobs is jobs.DeleteJobCondition.ALWAYS
                if not (refusal or outcome["retry_decision"] or is_deleted):
                    ending = Ending(ending.claim, _record_arguments(FailureRecord.dead(error)))
        except Exception:
            log.exception("A job ends as it would without the guard.")
        if refusal:
            await self._refuse(job, refusal)
            return
        with fetch_and_finish.only_while_held(ending):
            await persist(*args, **outcome)

    def _signature_mismatch(self, job: jobs.Job, error: BaseException) -> Refusal | None:
        """Return a refusal if Python rejected the call, behind a decorator or middleware."""
        task = self._app.tasks.get(job.task_name)
        if not (task and did_not_bind(task.func, error)):
            return None
        return self._gate.signature_mismatch(Call((), job.task_kwargs), self._signature(task))


def _deferred_at(job: jobs.Job) -> float | None:
    """Return the Unix time of the job's defer, or now if unknown. None if its row will tell."""
    ages = fetch_and_finish.job_ages.get()
    if ages is None or job.id is None:
        return None
    return time.time() - ages.pop(job.id, 0)


def _record_arguments(failure: FailureRecord) -> dict[str, Any]:
    return {"state": str(failure.state), "record": failure.dump().decode()}


def _release_connections_after(admit: Callable[[], Call | Refusal]) -> Call | Refusal:
    try:
        return admit()
    finally:
        connectors.release_djangos_connections()
