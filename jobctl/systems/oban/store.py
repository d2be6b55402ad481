"""Reads and changes Oban's jobs."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import Database, Table
from jobctl.backends.sql.attempts_store import (
    AttemptsStore,
    Dialect,
    if_readable_unlogged,
    last_error,
    schemas_with,
)
from jobctl.backends.sql.catalog import POSTGRES_OID
from jobctl.backends.sql.pruning import PRUNED
from jobctl.backends.store import Options, Store
from jobctl.common.option_values import stated_retention
from jobctl.formats.tracebacks import read_traceback
from jobctl.model import Job, Queue, Record, State, Worker, WorkerState
from jobctl.systems.oban.workers import Producers

_JOBS = "oban_jobs"
_NEWEST_IN_ELIXIR = 14
_ELIXIR_ERROR = re.compile(r"\*\* \(([^)\n]+)\) (.*?)(?:\n    \S.*)?", re.DOTALL)
_NO_CLAUSE = "** (FunctionClauseError) no function clause matching in "
# Two frames in a row that are not Oban's: `perform/1` was called again, after it had begun.
_CALLED_BY_THE_APP = r"(\n    \((?!oban[ )])[^\n]*\.exs?:[0-9]+: [^\n]*){2}"
_UNSEEN_SCHEDULES = Gap(
    Unseen.SCHEDULES,
    "Cron is defined in code, and a rare entry leaves no trace.",
    "Give its Python package as --registry or, if it has no cron, add --ignore schedules.",
    is_in_code=True,
)
_MAY_BE_ELIXIR = Gap(
    Unseen.WORKERS, "A node that may be Elixir's has taken jobs, and such nodes have no heartbeat."
)
_UNSEEN_PAUSES = Gap(
    Unseen.PAUSES, "Each node keeps a queue's pause in its memory, and none shows it here."
)


class ObanStore(AttemptsStore):
    """The `oban_jobs` table of one schema."""

    unseen_schedules = _UNSEEN_SCHEDULES

    def __init__(self, db: Database, jobs: Table, retention: timedelta | None) -> None:
        # Elixir's workers leave no heartbeat, so one that is missing there proves nothing.
        table = db.table(jobs.schema, "oban_producers") if _is_python(jobs) else None
        self._producers = (
            Producers(db, table) if table and if_readable_unlogged(db, table) else None
        )
        self._known_without_heartbeat: set[str | None] | None = None
        super().__init__(db, jobs, _dialect(db, jobs, table, self._producers), retention)

    def message_of(self, error: str) -> str:
        if found := _ELIXIR_ERROR.fullmatch(error):
            return f"{found[1]}: {found[2].strip()}"
        return read_traceback(error)[-1].message

    def pruning_gaps(self) -> list[Gap]:
        if self.traits.expiry_assumed:
            return super().pruning_gaps()
        # One period holds for completed jobs too. None at all means that nothing is pruned.
        return [PRUNED._replace(until=self.now() - self.retention)] if self.retention else []

    def fleet(self) -> Fleet:
        if not self._producers:
            return super().fleet()
        workers = self._producers.workers()
        nodes = self._producers.nodes_without_heartbeat(self.layout.table)
        if not (others := nodes - {each.id for each in workers}):
            return Fleet(workers)
        for node in sorted(filter(None, others)):
            workers.append(Worker(node, state=WorkerState.UNKNOWN, guarded=False))
        return Fleet(workers, _MAY_BE_ELIXIR)

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        super().add_details(job, extras)
        if job.state is State.RUNNING and not job.stalled and self._has_no_heartbeat(job.holder):
            job.stalled = None

    def _has_no_heartbeat(self, node: str | None) -> bool:
        """Return whether nothing can show if this holder of a running job is alive."""
        if not self._producers:
            return True
        if self._known_without_heartbeat is None:
            nodes = self._producers.nodes_without_heartbeat(self.layout.table)
            self._known_without_heartbeat = nodes
        return node in self._known_without_heartbeat

    def renew(self) -> None:
        super().renew()
        self._known_without_heartbeat = None

    def queues(self) -> list[Queue]:
        return self._producers.queues() if self._producers else []

    def store_gaps(self) -> list[Gap]:
        gaps = super().store_gaps()
        return gaps if self._producers else [*gaps, _UNSEEN_PAUSES]

    def has_unique_key(self, row: Record) -> bool:
        """Return whether the row has Oban Pro's unique key. Oban itself stores none."""
        return '"uniq_key":' in (row.get("meta") or "")


def _is_python(jobs: Table) -> bool:
    """Return whether the Python port made this table, and not Elixir's Oban."""
    return jobs.columns["errors"].type == "jsonb"


def _dialect(
    db: Database, jobs: Table, table: Table | None, producers: Producers | None
) -> Dialect:
    """Return Oban's column names, states and error texts. `table` is that of producers."""
    is_python, error = _is_python(jobs), last_error(jobs)
    comment = f"SELECT obj_description({POSTGRES_OID}, 'pg_class')"
    version = None if is_python else db.value(comment, schema=jobs.schema, name=jobs.name)
    number = int(version) if version and re.fullmatch("[0-9]{1,9}", version) else None
    leaders = db.table(jobs.schema, "oban_leaders" if is_python else "oban_peers")

    def has(*texts: str) -> str:
        return " OR ".join(f"strpos({error}, {text}) > 0" for text in texts)

    # Either language's workers can serve Elixir's schema, so both kinds of error are known.
    unresolved = db.literal("\noban.worker.WorkerResolutionError: ")
    in_elixir = db.literal(r"^\*\* \(RuntimeError\) (unknown worker|module is not a worker): ")
    at_the_call = db.literal(r"\n    result = func\(\*\*job\.args\)\n( +[~^]+\n)?TypeError: ")
    no_clause = f"""starts_with({error}, {db.literal(_NO_CLAUSE)} || j.worker || '.perform/1')"""
    module, attribute = r"substring(j.worker, '^(.*)[.]')", "substring(j.worker, '[^.]*$')"
    names = (
        "'''' || j.worker || ''''",
        f"'''' || {attribute} || ''' not found in module ''' || {module} || ''''",
        "'worker: ' || j.worker || chr(10)",
    )
    cleared = "completed_at = NULL, cancelled_at = NULL, discarded_at = NULL"
    if is_python:
        cleared += ", meta = jsonb_set(meta, '{uniq_bmp}', '[]')"
    return Dialect(
        title="Oban",
        release="Python's" if is_python else f"Elixir's, version {number or 'not recorded'}",
        is_newer=(number or 0) > _NEWEST_IN_ELIXIR,
        retention=timedelta(days=1),
        running="executing",
        blocked="suspended",
        waits_while_available=False,
        needs_attempt_left=True,
        name="worker",
        meta="meta",
        created="inserted_at",
        completed="completed_at",
        cancelled="cancelled_at",
        discarded="discarded_at",
        periodic="cron",
        rescues="rescued" if is_python else None,
        holder="j.attempted_by[1]",
        stalled=producers.stalled if producers else None,
        last_seen_at=producers.last_seen_at if producers else "NULL",
        # As retry_many_jobs (Python 0.7) and retry_all_jobs (Elixir 2.23).
        retry_assignments=cleared,
        dead_reasons={"crashed": f"{error} IS NULL"},  # the rescuer records no error
        no_handler=f"({has(unresolved)} OR {error} ~ {in_elixir})",
        names_the_job=f"({has(*names)} OR right({error}, length(j.worker) + 2) = ': ' || j.worker)",
        undecodable=f"({error} ~ {at_the_call} OR {no_clause})",
        is_before_handler=f"NOT ({no_clause} AND {error} ~ {db.literal(_CALLED_BY_THE_APP)})",
        leader=(leaders, "node"),
        live_workers=table if is_python else leaders,
        more_tables=[table if is_python else leaders],
        # A pause is a signal to the nodes that run now, and each forgets it when it restarts.
        can_pause=False,
        how_to_unschedule="take it out of the crontab or its worker's cron option, and deploy",
        how_to_pause="call Oban's pause_queue or resume_queue in the application",
    )


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return schemas_with(db, _JOBS, namespace, "worker", "meta", "discarded_at", "cancelled_at")


def attach(db: Database, namespace: str, options: Options) -> Store:
    [jobs] = db.tables_named(_JOBS, namespace)
    return ObanStore(db, jobs, stated_retention(options.table, "oban"))
