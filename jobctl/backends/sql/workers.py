"""The workers that the rows of running jobs name, for a system that lists no others."""

from collections import defaultdict

from jobctl.backends.sql.layout import STATES
from jobctl.backends.sql.store import SqlStore
from jobctl.backends.sql.times import from_unix
from jobctl.model import Selection, State, Worker, WorkerState


def workers_of_running_jobs(store: SqlStore) -> list[Worker]:
    """Return the workers that hold running jobs.

    Each has the queues of the jobs that it holds, and is silent once all of those have stalled.
    If none of them has a lease or a heartbeat, its state is unknown.
    """
    db, layout = store.db, store.layout
    where, parameters = store.where(Selection(states=frozenset({State.RUNNING})))
    rows = db.rows(
        f"""SELECT {layout.holder}, {layout.queue},
                   count(*) FILTER (WHERE {layout.stalled}) < count(*),
                   max({db.unix(layout.last_seen_at)}) FILTER (WHERE {layout.stalled}),
                   count({db.unix(layout.last_seen_at)}) > 0
            FROM {layout.table} j
            WHERE {where} AND {layout.state} = {STATES.index(State.RUNNING)}
              AND {layout.holder} <> ''
            GROUP BY 1, 2""",
        **parameters,
    )
    held = defaultdict(list)
    for holder, *facts in rows:
        held[holder].append(facts)
    workers = []
    for holder, facts in held.items():
        queues, renewed, lapses, has_signs = zip(*facts, strict=True)
        worker = Worker(holder, queues=tuple(sorted(filter(None, queues))) or None, guarded=False)
        if not any(has_signs):
            worker.state = WorkerState.UNKNOWN
        elif not any(renewed):
            worker.state, worker.seen_at = WorkerState.SILENT, from_unix(max(lapses))
        workers.append(worker)
    return workers
