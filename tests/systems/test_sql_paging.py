"""Large payloads are read a few at a time, whatever came before them."""

import tracemalloc

import pytest

from jobctl.common.batches import BATCH_BYTES
from jobctl.model import Selection
from tests.support.sql import Sql
from tests.support.stores import opened

MB = 1 << 20


@pytest.mark.parametrize(
    ("engine", "kind"),
    [("postgres", "jsonb"), ("postgres", "text"), ("postgres", "bytea"), ("sqlite", "text")],
)
def test_a_read_holds_few_large_payloads_at_once(request, engine, kind):
    url = request.getfixturevalue(f"{engine}_url")
    # Small and middling payloads come first, and invite a reader to ask for many.
    sizes = [10] * 40 + [20_000] * 3 + [2 * MB] * 30 + [10] * 5
    texts = [f'{{"_v": 2, "a": "{"x" * size}"}}' for size in sizes]
    with Sql(url) as sql:
        # With a version column no payload is parsed, which reserves memory of its own.
        columns = f"id int PRIMARY KEY, wire_name text, payload {kind}, state text, version int"
        sql(f"CREATE TABLE jobs ({columns})")
        rows = enumerate(text.encode() if kind == "bytea" else text for text in texts)
        sql.many("INSERT INTO jobs VALUES (?, 'a', ?, 'dead', 2)", list(rows))

    with opened(url) as store:
        tracemalloc.start()
        try:
            jobs = store.jobs(Selection(), details=True)
            found = sorted((int(job.id), job.version, job.size) for job in jobs)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert found == [(number, 2, len(text)) for number, text in enumerate(texts)]
    assert peak < 4 * BATCH_BYTES
