"""Counts by wire name, version, state and queue, in one statement and so in one snapshot."""

from collections.abc import Mapping
from typing import Any

from jobctl.backends.counting import earliest, merged
from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.layout import STATES, Layout
from jobctl.backends.sql.payload_versions import read_stamp, stamp_sql
from jobctl.backends.sql.times import from_unix
from jobctl.model import Count, State


class UnknownState(Exception):
    """A row is in none of the layout's states."""


def count_jobs(
    db: Database,
    layout: Layout,
    where: str,
    parameters: Mapping[str, Any],
    *,
    timed: bool,
    source: str | None = None,
) -> list[Count]:
    """Count the jobs that meet `where`. `source` is a subquery in place of the table."""
    stamp = stamp_sql(db, layout, parse=True)
    keys = f"""{layout.wire_name} AS name, {stamp} AS stamp, {layout.state} AS state,
        {layout.queue} AS queue, count(*) AS n,
        count(*) FILTER (WHERE {layout.stalled}) AS stalled,
        count(*) FILTER (WHERE {layout.unrouted}) AS unrouted"""
    source = f"FROM {source or layout.table} j WHERE {where} GROUP BY 1, 2, 3, 4"
    query = _timed_query(db, layout, keys, source) if timed else f"SELECT {keys} {source}"
    with db.reading():
        db.group_by_hashing()
        # Many stamps mean "cannot be read".
        return merged(map(_count, db.rows(query, **parameters)))


def _timed_query(db: Database, layout: Layout, keys: str, source: str) -> str:
    """Return the count's query, with each group's stuck jobs and its first and last times."""
    due, started = (
        f"CAST({at} AS timestamptz)" if db.is_postgres else at
        for at in (layout.due_at, layout.started_at)
    )
    measure = layout.key if layout.enqueued_in_order else layout.enqueued_at
    times = ["g.first_due", "g.last_due", "g.oldest", "g.newest"]
    if layout.enqueued_in_order:
        lookup = f"SELECT {layout.enqueued_at} FROM {layout.table} j {layout.joins}"
        times[2:] = [f"({lookup} WHERE {layout.key} = {end})" for end in times[2:]]
    return f"""
        SELECT g.name, g.stamp, g.state, g.queue, g.n, g.stalled, g.unrouted,
               g.undecodable, g.stuck, {db.unix("g.first_start")},
               {", ".join(map(db.unix, times))}
        FROM (
            SELECT {keys}, min({due}) AS first_due, max({due}) AS last_due,
                   count(*) FILTER (WHERE {layout.undecodable}) AS undecodable,
                   count(*) FILTER (WHERE {layout.stuck}) AS stuck, min({started}) AS first_start,
                   min({measure}) FILTER (WHERE {due} IS NULL) AS oldest, max({measure}) AS newest
            {source}
        ) g"""


def _count(row: Row) -> Count:
    """Convert one row of the query to a `Count`."""
    name, stamp, state, queue, number, stalled, unrouted, *timed = row
    if state is None:
        raise UnknownState
    count = Count(name, read_stamp(stamp), STATES[state], number, 0, stalled, queue)
    count.unrouted = unrouted if count.state is State.RETRYING else 0
    if timed:
        undecodable, count.stuck, first_start, *times = timed
        count.undecodable = undecodable if count.state is State.RETRYING else 0
        count.running_since = from_unix(first_start)
        first_due, count.last_due_at, oldest, count.last_enqueued_at = map(from_unix, times)
        count.waiting_since = earliest(first_due, oldest)
        count.untimed = count.waiting_since is None
    return count
