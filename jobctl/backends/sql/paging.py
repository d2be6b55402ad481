"""Reading a table in key order, a short transaction for each page."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from jobctl.backends.sql.database import Database, Row
from jobctl.backends.sql.failures import BadValue

_FIRST_ROWS = 32
_MOST_ROWS = 4000
_MOST_BYTES = 4 << 20


def pages(
    db: Database, selects: Sequence[str], key: str, parameters: Mapping[str, Any]
) -> Iterator[list[Row]]:
    """The rows of a SELECT that starts with `key` and a payload, and ends in a WHERE clause.

    Each page comes from the first of `selects` that does not meet a value it cannot convert.
    """
    size, seen = _FIRST_ROWS, 0
    after: dict[str, Any] = {}
    while True:
        beyond = f"AND {key} > :after" if after else ""
        for select in selects:
            query = f"{select} {beyond} ORDER BY {key} LIMIT {size}"
            try:
                with db.reading():
                    if seen > _MOST_ROWS:
                        # A planner that expects few rows would scan and sort the rest each time.
                        db.set_local(enable_sort="off", max_parallel_workers_per_gather="0")
                    rows = db.rows(query, **parameters, **after)
                break
            except BadValue:
                if select == selects[-1]:
                    raise
        if rows:
            yield rows
        if len(rows) < size:
            return
        seen += size
        after = {"after": rows[-1][0]}
        weight = sum(map(len, map(itemgetter(1), rows))) + 1
        size = max(1, min(_MOST_ROWS, size * 16, size * _MOST_BYTES // weight))
