"""Reading a table in key order, a short transaction for each page."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.failures import BadValue
from jobctl.backends.sql.layout import Layout
from jobctl.backends.sql.stamps import body_sql, stamp_sql
from jobctl.batches import fitting

_FIRST_ROWS = 32
_MOST_ROWS = 4000
_LARGE = 16 << 10  # bytes of a payload as it is stored, which may be compressed

_body = itemgetter(1)


def pages(
    db: Database, layout: Layout, rest: str, parameters: Mapping[str, Any], *, parse: bool
) -> Iterator[list[Row]]:
    """Rows of the key, the payload and its stamp, and then `rest`, which ends in a WHERE clause.

    A page leaves out large payloads, which follow it a few at a time. So no page is much heavier
    than the one before it. With `parse`, the server looks for stamps where it can.
    """
    key, payload = layout.key, layout.payload
    stored = f"pg_column_size({payload})" if db.is_postgres else f"length(CAST({payload} AS blob))"

    def fetch(tail: str, values: Mapping[str, Any], *, left_out: str, parse: bool) -> list[Row]:
        body, stamp = (
            f"CASE WHEN {left_out} THEN NULL ELSE {each} END"
            for each in (body_sql(db, payload), stamp_sql(db, layout, parse=parse))
        )
        try:
            with db.reading():
                if seen > _MOST_ROWS:
                    # A planner that expects few rows would scan and sort the rest each time.
                    db.set_local(enable_sort="off", max_parallel_workers_per_gather="0")
                query = f"SELECT {key}, {body}, {stamp}, {rest} {tail}"
                return db.rows(query, **parameters, **values)
        except BadValue:
            if not parse:
                raise
            return fetch(tail, values, left_out=left_out, parse=False)  # some payload is not JSON

    size, large_size, seen = _FIRST_ROWS, 1, 0
    after: dict[str, Any] = {}
    while True:
        tail = f"{f'AND {key} > :after' if after else ''} ORDER BY {key} LIMIT {size}"
        rows = fetch(tail, after, left_out=f"{stored} > {_LARGE}", parse=parse)
        large = [row[0] for row in rows if row[1] is None] if None in map(_body, rows) else []
        small = [row for row in rows if row[1] is not None] if large else rows
        yield small
        while large:
            some, large = large[:large_size], large[large_size:]
            tail = f"AND {db.among(str(key), 'large')} ORDER BY {key}"
            yield (found := fetch(tail, {"large": some}, left_out="false", parse=False))
            large_size = fitting(len(some), _weight(found), _MOST_ROWS)
        if len(rows) < size:
            return
        seen += size
        after, size = {"after": rows[-1][0]}, fitting(size, _weight(small), _MOST_ROWS)


def _weight(rows: Sequence[Row]) -> int:
    return sum(map(len, map(_body, rows)))
