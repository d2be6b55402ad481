"""Picks a sample of a table's finished jobs on the server, without reading the others' payloads."""

from collections.abc import Mapping
from typing import Any

import orjson

from jobctl.backends.sql.database import Database
from jobctl.backends.sql.layout import Layout

_MOST_SORTED = 100_000  # more rows than this are thinned first
_KEPT_OF_A_GROUP = 1000  # about how many rows thinning leaves


def newest_ids(
    db: Database,
    layout: Layout,
    id_sql: str,
    where: str,
    parameters: Mapping[str, Any],
    *,
    group: str,
    size: int,
) -> list[str]:
    """Return the ids of the newest `size` rows of each group, among those that meet `where`.

    `group` is SQL for a row's group, as text. Sorting millions of rows would take minutes, so on
    Postgres a large group is first thinned evenly. A small group always stays whole.
    """
    order = layout.key if layout.enqueued_in_order else layout.enqueued_at
    source = f"FROM {layout.table} j WHERE {where}"

    def newest(tail: str, **values: Any) -> list[tuple[str, int]]:
        """Return each chosen id, with the number of rows that it was chosen from."""
        return db.rows(
            f"""SELECT id, total FROM (
                    SELECT id, count(*) OVER () AS total,
                           row_number() OVER (PARTITION BY kind ORDER BY at DESC, id DESC) AS place
                    FROM (SELECT {id_sql} AS id, {group} AS kind, {order} AS at {source} {tail}) j
                ) ranked WHERE place <= {size}""",
            **parameters,
            **values,
        )

    rows = newest(f"LIMIT {_MOST_SORTED}" if db.is_postgres else "")
    if db.is_postgres and rows and rows[0][1] == _MOST_SORTED:
        steps = _thinning_steps(db, source, parameters, group)
        step = f"coalesce(CAST(CAST(:steps AS jsonb) ->> ({group}) AS integer), 1)"
        rows = newest(f"AND hashtext({id_sql}) % {step} = 0", steps=orjson.dumps(steps).decode())
    return [job_id for job_id, _ in rows]


def _thinning_steps(
    db: Database, source: str, parameters: Mapping[str, Any], group: str
) -> dict[str, int]:
    """Return, for each large group, the number of its rows of which one is to be kept."""
    with db.reading():
        db.group_by_hashing()
        query = f"""SELECT {group}, count(*) / {_KEPT_OF_A_GROUP} {source}
            GROUP BY 1 HAVING count(*) >= {2 * _KEPT_OF_A_GROUP}"""
        return dict(db.rows(query, **parameters))
