"""Procrastinate's worker, with a decision before each job and a record of each failure."""

import asyncio
from functools import cache
from typing import Any

from procrastinate import exceptions, jobs
from procrastinate.worker import Worker

from jobctl.errors import StoreError
from jobctl.formats.guard import Parking
from jobctl.guards.gate import CORRUPT, NO_HANDLER, Gate, Refusal, log, version_in
from jobctl.model import Call, State
from jobctl.registry.signatures import Signature
from jobctl.systems.procrastinate.guard import queries
from jobctl.systems.procrastinate.guard.counting import Counting

HOOKS = ("_process_job", "_log_job_outcome", "_persist_job_status")
_AFTER_A_FAILED_PARKING = 1.0  # seconds


@cache
def signature_of_task(task: Any) -> Signature | None:
    return Signature.of(task.func, supplied=int(task.pass_context))


def contract_name(gate: Gate, name: str, task: Any) -> str:
    """A task's alias shares the task's contract."""
    return task.name if task and task.name != name and not gate.contract(name) else name


class GuardedWorker(Worker):
    def __init__(self, gate: Gate, counting: Counting, **options: Any) -> None:
        super().__init__(**options)
        self._gate, self._counting = gate, counting
        self._errors: dict[int | None, BaseException] = {}

    async def run(self) -> None:
        self._gate.check_registries()
        try:
            await self._counting.start_worker()
        except exceptions.ConnectorException as error:
            raise StoreError(
                f"jobctl's guard cannot set up its tables: {error.__cause__ or error}. Run one "
                "worker as a role that may create tables beside procrastinate_jobs and refer to it."
            ) from error
        try:
            await super().run()  # type: ignore[no-untyped-call]
        finally:
            await self._counting.flush_async()

    async def _process_job(self, context: Any) -> None:
        job = context.job
        task = self.app.tasks.get(job.task_name)
        call = Call((), job.task_kwargs)
        version = version_in(call) if isinstance(job.task_kwargs, dict) else None
        if self._counting.counters.note_dequeue(job.task_name, version):
            await self._counting.flush_async()
        admitted = await self._admit(job.task_name, task, call, version)
        if isinstance(admitted, Refusal):
            await asyncio.shield(self._refuse(job, admitted))
            return
        if admitted is not call:
            # The row keeps the stored arguments: a retry does not write them.
            context = context.evolve(job=job.evolve(task_kwargs=admitted.kwargs))
        await super()._process_job(context)

    async def _admit(self, name: str, task: Any, call: Call, version: int | None) -> Call | Refusal:
        if not isinstance(call.kwargs, dict):
            return CORRUPT
        if not task:
            return NO_HANDLER
        name = contract_name(self._gate, name, task)
        question = (name, call, version, signature_of_task(task))
        if (contract := self._gate.contract(name)) and version in contract.upcasters:
            # An upcaster may query a database, which must not stall the other jobs.
            return await asyncio.to_thread(self._gate.admit, *question)
        return self._gate.admit(*question)

    async def _refuse(self, job: jobs.Job, refusal: Refusal) -> None:
        if not self._counting.has_database:
            log.error("Job %s is refused: %s.", job.id, refusal.error)
            await self.app.job_manager.finish_job(job, jobs.Status.FAILED, delete_job=False)
            return
        delay = refusal.delay(await self._waited(job)) if refusal.may_pass else None
        # A job cannot be put off while a twin waits with its queueing lock. It is then parked.
        while not (
            (delay and await self._put_off(job, delay))
            or await self._park(job, refusal.parking())
            or await self._put_off(job, _AFTER_A_FAILED_PARKING)
            or self._stop_event.is_set()
        ):
            await asyncio.sleep(_AFTER_A_FAILED_PARKING)

    async def _waited(self, job: jobs.Job) -> float:
        try:
            execute: Any = self.app.connector.execute_query_one_async
            return float((await execute(queries.WAITED, job_id=job.id))["seconds"])
        except exceptions.ConnectorException as error:
            log.warning("How long job %s has waited is not known: %s", job.id, _kind(error))
            return 0

    async def _put_off(self, job: jobs.Job, seconds: float) -> bool:
        return await self._try("put off", queries.PUT_OFF, job_id=job.id, seconds=seconds)

    async def _park(self, job: jobs.Job, parking: Parking) -> bool:
        values = {"job_id": job.id, "state": str(parking.state), "record": parking.dump().decode()}
        runs = int(parking.state is State.DEAD)
        if is_parked := await self._try("parked", queries.PARK, runs=runs, **values):
            log.warning("Job %s is %s: %s.", job.id, parking.state, parking.reason)
        return is_parked

    async def _try(self, what: str, query: Any, **arguments: Any) -> bool:
        try:
            await self.app.connector.execute_query_async(query, **arguments)
        except exceptions.ConnectorException as error:
            log.error("Job %s could not be %s: %s", arguments["job_id"], what, _kind(error))
            return False
        return True

    def _log_job_outcome(self, *args: Any, **outcome: Any) -> None:
        # The one place at which the worker hands the exception on.
        if isinstance(error := outcome["exc_info"], BaseException):
            self._errors[outcome["context"].job.id] = error
        super()._log_job_outcome(*args, **outcome)

    async def _persist_job_status(self, *args: Any, **outcome: Any) -> None:
        job = outcome["job"]
        error = self._errors.pop(job.id, None)
        is_dead = outcome["status"] == jobs.Status.FAILED and not outcome["retry_decision"]
        if not (is_dead and error is not None and self._counting.has_database):
            await super()._persist_job_status(*args, **outcome)
            return
        # Never deleted, whatever --delete-jobs says. Without its record it is at least `failed`.
        if not await self._park(job, Parking.dead(error)):
            await self.app.job_manager.finish_job(job, jobs.Status.FAILED, delete_job=False)
        self._job_ids_to_abort.pop(job.id, None)


def _kind(error: BaseException) -> str:
    """Postgres's own message may quote the row."""
    return type(error.__cause__ or error).__name__
