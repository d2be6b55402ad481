"""An application's own jobs table, with jobctl's default names."""

import json

from jobctl.model import PARKED, State
from tests.harnesses.base import from_now
from tests.support.sql import SqlHarness, stamped, unstamped

COLUMNS = "wire_name, payload, queue, state, attempts, enqueued_at, due_at, failed_at, error"
STORED = {State.SCHEDULED: "ready", State.RETRYING: "ready", State.FINISHED: "done"}


def no_handler(name):
    return f"no-handler: {name} is not registered"


class Table(SqlHarness):
    system = "table"
    states = frozenset(State)
    features = frozenset({"corrupt", "unique", "edit", "cancel"})
    foresees_conflicts = False

    def __init__(self, url, namespace=None):
        super().__init__(url, namespace or "public")
        is_postgres = self.sql.is_postgres
        self.table = "jobs" if is_postgres or not namespace else f"{namespace}_jobs"
        key = "bigserial PRIMARY KEY" if is_postgres else "integer PRIMARY KEY AUTOINCREMENT"
        time = "timestamptz" if is_postgres else "text"
        if not is_postgres:
            self.sql("PRAGMA journal_mode = WAL")
        self.sql(
            f"""CREATE TABLE {self.table} (
                id {key}, wire_name text NOT NULL, payload {self.payload_type} NOT NULL,
                queue text NOT NULL, state text NOT NULL, attempts integer NOT NULL,
                enqueued_at {time} NOT NULL, due_at {time}, failed_at {time}, error text,
                unique_key text)"""
        )
        self.sql(
            f"CREATE UNIQUE INDEX {self.table}_live ON {self.table} (unique_key)"
            " WHERE state IN ('ready', 'running') AND unique_key IS NOT NULL"
        )

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        texts = [json.dumps(stamped(payload, version)) for payload in payloads]
        return self.add_texts(state, name, texts, queue=queue, error=error, due_at=due_at)

    def add_texts(self, state, name, texts, *, queue="default", error=None, due_at=None):
        now = from_now().isoformat()
        if state in (State.SCHEDULED, State.RETRYING):
            due_at = due_at or from_now(hours=1)
        if state is State.QUARANTINED:
            error = error or no_handler(name)
        facts = (
            *(queue, STORED.get(state, state.value)),
            {State.RETRYING: 1, State.DEAD: 3, State.FAILED: 3}.get(state, 0),
            *(now, due_at and due_at.isoformat(), now if state in PARKED else None, error),
        )
        with self.sql.transaction():
            [(last,)] = self.sql(f"SELECT coalesce(max(id), 0) FROM {self.table}")
            self.sql.many(
                f"INSERT INTO {self.table} ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [(name, text, *facts) for text in texts],
            )
            ids = self.sql.column(f"SELECT id FROM {self.table} WHERE id > {last} ORDER BY id")
        return [str(each) for each in ids]

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        self.sql(
            f"INSERT INTO {self.table} ({COLUMNS}) SELECT {COLUMNS}"
            f" FROM {self.table}, {self.numbers(count - 1)} WHERE id = {first}"
        )
        self.sql(f"ANALYZE {self.table}")

    def work(self, *, fail=False):
        now = from_now().isoformat()
        outcome = "state = 'done'"
        if fail:
            outcome = (
                f"state = 'quarantined', failed_at = '{now}',"
                " error = 'no-handler: ' || wire_name || ' is not registered'"
            )
        rows = self.sql(
            f"UPDATE {self.table} SET {outcome}"
            f" WHERE state = 'ready' AND (due_at IS NULL OR due_at <= '{now}')"
            " RETURNING id, CAST(payload AS text)"
        )
        return [(str(job_id), unstamped(json.loads(payload))) for job_id, payload in rows]

    def cycle(self, job_id):
        later = from_now(hours=1).isoformat()
        for change in (
            "state = 'running'",
            f"state = 'ready', attempts = 1, due_at = '{later}'",
            "due_at = NULL",
            "state = 'running'",
            *(f"state = '{state}'" for state in (*sorted(PARKED), State.BLOCKED)),
            "state = 'ready', attempts = 0",
        ):
            self.sql(f"UPDATE {self.table} SET {change} WHERE id = {job_id}")

    def verify(self):
        live = "state IN ('ready', 'running', 'done')"
        assert not self.sql(f"SELECT id FROM {self.table} WHERE {live} AND failed_at IS NOT NULL")

    def add_corrupt(self, state):
        return self.add_texts(state, "corrupt", ['{"to": "a@exam', "[1, 2]"])

    def add_unique(self, state, name, key):
        [job_id] = self.add(state, name, [{}])
        self.sql(f"UPDATE {self.table} SET unique_key = ? WHERE id = {job_id}", key)
        return job_id


class TableOnPostgres(Table):
    label = "table-postgres"
    engine = "postgres"
    payload_type = "jsonb"
    # jsonb cannot hold truncated JSON.
    features = frozenset({"unique", "edit", "cancel"})


class TableOnSqlite(Table):
    label = "table-sqlite"
    engine = "sqlite"
    payload_type = "text"


HARNESSES = [TableOnPostgres, TableOnSqlite]
