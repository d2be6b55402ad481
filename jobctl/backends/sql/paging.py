"""Reading a table in key order, a short transaction for each page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jobctl.backends.sql.catalog import Column
from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.driver_errors import BadValue
from jobctl.backends.sql.layout import Layout, as_text
from jobctl.backends.sql.payload_versions import body_sql, stamp_sql
from jobctl.common.batches import next_batch_size, read_ahead

_FIRST_ROWS = 32
_MOST_ROWS = 4000
_LARGE = 16 << 10  # bytes of a payload


def pages(
    db: Database, layout: Layout, rest: str, parameters: Mapping[str, Any], *, ahead: bool
) -> Iterator[list[Row]]:
    """Yield pages of rows: the key, the payload, its stamp, and then the columns of `rest`.

    `rest` ends in a WHERE clause. A page leaves out large payloads, which follow it, the largest
    first. So no batch is much heavier for each row than the one by which it was sized. With
    `ahead`, another thread reads the pages, so do not use that inside a transaction.
    """
    key, size = layout.key, _size_sql(db, layout.payload)
    is_listed = db.among(str(key), "large")
    # The driver takes as long to build a UUID as to read all the rest of a row.
    is_uuid = db.is_postgres and key.type == "uuid"
    selected_key = as_text(db, key) if is_uuid else key

    def fetch(tail: str, *, left_out: str, parse: bool, is_long: bool, **values: Any) -> list[Row]:
        """Read one page. A row that meets `left_out` comes without its payload."""
        body, stamp = (
            f"CASE WHEN {left_out} THEN NULL ELSE {each} END"
            for each in (body_sql(db, layout.payload), stamp_sql(db, layout, parse=parse))
        )
        try:
            with db.reading():
                if is_long:
                    # A planner that expects few rows would scan and sort the rest each time.
                    db.set_local(enable_sort="off", max_parallel_workers_per_gather="0")
                query = f"SELECT {selected_key}, {body}, {stamp}, {rest} {tail}"
                return db.rows(query, **parameters, **values)
        except BadValue:
            if not parse:
                raise
            # Some payload is not JSON.
            return fetch(tail, left_out=left_out, parse=False, is_long=is_long, **values)

    def large_ones(keys: list[Any]) -> Iterator[list[Row]]:
        """Yield the rows with these keys in batches that fit in memory, the largest first."""
        query = f"SELECT {key} FROM {layout.table} j WHERE {is_listed} ORDER BY {size} DESC, {key}"
        keys, count = [row[0] for row in db.rows(query, large=keys)], 1
        while keys:
            some, keys = keys[:count], keys[count:]
            tail = f"AND {is_listed} ORDER BY {key}"
            yield (rows := fetch(tail, left_out="false", parse=False, is_long=False, large=some))
            count = next_batch_size(len(rows), _payload_bytes(rows), _MOST_ROWS)

    def scan() -> Iterator[list[Row]]:
        """Yield every page in key order, each sized by the payloads of the one before."""
        # While the caller works on one page, Postgres has time to find the versions of the next.
        parse, left_out = ahead and db.is_postgres, f"{size} > {_LARGE}"
        limit, seen = _FIRST_ROWS, 0
        after: dict[str, Any] = {}
        while True:
            tail = f"{f'AND {key} > :after' if after else ''} ORDER BY {key} LIMIT {limit}"
            rows = fetch(tail, left_out=left_out, parse=parse, is_long=seen > _MOST_ROWS, **after)
            yield rows
            if len(rows) < limit:
                return
            seen += limit
            after, limit = (
                {"after": rows[-1][0]},
                next_batch_size(limit, _payload_bytes(rows), _MOST_ROWS),
            )

    source = read_ahead(scan()) if ahead else scan()
    for page in source:
        yield [row for row in page if row[1] is not None]
        if large := [row[0] for row in page if row[1] is None]:
            yield from large_ones(large)


def _size_sql(db: Database, payload: Column) -> str:
    """Return SQL for a payload's bytes, as far as the server knows without reading it."""
    if not db.is_postgres:
        return f"length(CAST({payload} AS blob))"
    is_exact = payload.type in ("bytea", "text", "varchar")
    return f"octet_length({payload})" if is_exact else f"pg_column_size({payload})"


def _payload_bytes(rows: Sequence[Row]) -> int:
    return sum(len(row[1]) for row in rows if row[1])
