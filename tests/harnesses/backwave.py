"""A BackWave store, with each write that its worker would make done in plain SQL."""

import json
import uuid
from datetime import UTC, datetime, timedelta

from jobctl.model import State
from tests.harnesses.base import from_now
from tests.support.sql import SqlHarness, stamped, unstamped
from tests.support.sql_backwave import statements

# The state code and attempt of each transition on the way to a state.
ROUTES = {
    State.READY: [(0, 0)],
    State.SCHEDULED: [(0, 0)],
    State.BLOCKED: [(1, 0)],
    State.RUNNING: [(0, 0), (2, 1)],
    State.RETRYING: [(0, 0), (2, 1), (0, 1)],
    State.FINISHED: [(0, 0), (2, 1), (3, 1)],
    State.DEAD: [(0, 0), (2, 1), (5, 1)],
    State.QUARANTINED: [(0, 0), (2, 1), (6, 1)],
}
COLUMNS = (
    "wire_name, payload, queue, state, attempt, due_time, lease_owner, lease_expiry,"
    " terminal_at, terminal_cause, parents_remaining"
)
NO_HANDLER = "'no handler registered for wire name ''' || wire_name || ''''"


class BackWave(SqlHarness):
    system = "backwave"
    states = frozenset(ROUTES)
    features = frozenset({"corrupt", "schedule", "expiry", "cancel", "pause"})

    def __init__(self, url, namespace=None, version=5):
        name = namespace or "backwave"
        super().__init__(url, name)
        self.prefix = "" if self.sql.is_postgres else f"{name}_"
        self.has_counter = not self.sql.is_postgres and version >= 2
        if not self.sql.is_postgres:
            self.sql("PRAGMA journal_mode = WAL")
        with self.sql.transaction():
            for statement in statements(self.sql.is_postgres, name, version):
                self.run(statement)

    def run(self, statement, *parameters):
        """`@name` is a table of this store."""
        return self.sql(statement.replace("@", self.prefix), *parameters)

    def time(self, moment=None, **span):
        """A time as a literal."""
        moment = moment or from_now(**span)
        if self.sql.is_postgres:
            return f"'{moment.isoformat()}'::timestamptz"
        return str((moment - datetime(1, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) * 10)

    def record(self, where, step="state, attempt"):
        """Add a transition for each job that meets `where`."""
        column = position = ""
        if not self.sql.is_postgres:
            source = "@transition_position" if self.has_counter else "@job_transitions"
            [(last,)] = self.run(f"SELECT coalesce(max(position), 0) FROM {source}")
            column, position = ", position", f", {last} + row_number() OVER (ORDER BY sequence)"
        self.run(
            f"INSERT INTO @job_transitions (job_id, ordinal, recorded_at, state, attempt{column})"
            " SELECT job_id, (SELECT coalesce(max(ordinal) + 1, 0) FROM @job_transitions t"
            f" WHERE t.job_id = j.job_id), {self.time()}, {step}{position}"
            f" FROM @jobs j WHERE {where} ORDER BY sequence"
        )
        if self.has_counter:
            self.run("UPDATE @transition_position SET position = position + changes()")

    def change(self, where, assignments):
        """One step of a worker: an update with its transition. Returns ids and payloads."""
        with self.sql.transaction():
            rows = self.run(
                f"UPDATE @jobs SET {assignments} WHERE {where} RETURNING sequence, job_id, payload"
            )
            if rows:
                self.record(f"sequence IN ({', '.join(str(row[0]) for row in rows)})")
        return [(str(job_id), payload) for _, job_id, payload in rows]

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        bodies = [json.dumps(stamped(payload, version)).encode() for payload in payloads]
        return self.add_bytes(state, name, bodies, queue=queue, error=error, due_at=due_at)

    def add_bytes(self, state, name, bodies, *, queue="default", error=None, due_at=None):
        ids = [str(uuid.uuid4()) for _ in bodies]
        code, attempt = ROUTES[state][-1]
        is_later = state in (State.SCHEDULED, State.RETRYING)
        cause = {
            State.QUARANTINED: error or f"no handler registered for wire name '{name}'",
            State.DEAD: error or "The handler threw.",
        }.get(state)
        lease = f"'worker', {self.time(days=1)}" if state is State.RUNNING else "NULL, NULL"
        facts = (
            f"{code}, {attempt}, {self.time(due_at, hours=int(is_later))}, {lease},"
            f" {self.time() if code >= 3 else 'NULL'}, ?, {int(code == 1)}"
        )
        with self.sql.transaction():
            parents = self.add(State.RUNNING, "parent", [{}]) if code == 1 else []
            [(last,)] = self.run("SELECT coalesce(max(sequence), 0) FROM @jobs")
            self.sql.many(
                f"INSERT INTO {self.prefix}jobs (job_id, {COLUMNS}) VALUES (?, ?, ?, ?, {facts})",
                [(each, name, body, queue, cause) for each, body in zip(ids, bodies, strict=True)],
            )
            self._walk(state, last)
            for parent in parents:
                self.run(
                    f"INSERT INTO @job_parents SELECT '{parent}', job_id FROM @jobs"
                    f" WHERE sequence > {last}"
                )
        return ids

    def _walk(self, state, last):
        for code, attempt in ROUTES[state]:
            self.record(f"sequence > {last}", f"{code}, {attempt}")

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        [(last,)] = self.run("SELECT max(sequence) FROM @jobs")
        new_id = f"printf('%08x-0000-4000-8000-%012x', {last}, n)"
        if self.sql.is_postgres:
            new_id = f"(lpad(to_hex({last}), 20, '0') || lpad(to_hex(n), 12, '0'))::uuid"
        with self.sql.transaction():
            if self.sql.is_postgres:
                # Foreign keys are checked a row at a time.
                self.sql("SET LOCAL session_replication_role = replica")
            self.run(
                f"INSERT INTO @jobs (job_id, {COLUMNS}) SELECT {new_id}, {COLUMNS}"
                f" FROM @jobs, {self.numbers(count - 1)} WHERE job_id = '{first}'"
            )
            self._walk(state, last)
        self.sql("ANALYZE")

    def work(self, *, fail=False):
        due = f"state = 0 AND due_time <= {self.time()}"
        due += f" AND queue NOT IN (SELECT queue FROM {self.prefix}queue_limits WHERE paused)"
        worker = uuid.uuid4().hex
        self.change(due, self._lease(worker))
        taken = self.change(
            f"lease_owner = '{worker}'", self._end(6, NO_HANDLER) if fail else self._end(3)
        )
        return [(job_id, unstamped(json.loads(payload))) for job_id, payload in taken]

    def _lease(self, worker):
        expiry = self.time(minutes=1)
        return (
            f"state = 2, attempt = attempt + 1, lease_owner = '{worker}', lease_expiry = {expiry}"
        )

    def _end(self, code, cause="NULL"):
        return (
            f"state = {code}, terminal_at = {self.time()}, terminal_cause = {cause},"
            " lease_owner = NULL, lease_expiry = NULL"
        )

    def _release(self, **span):
        return f"state = 0, due_time = {self.time(**span)}, lease_owner = NULL, lease_expiry = NULL"

    def cycle(self, job_id):
        back = f"{self._release()}, attempt = 0, terminal_at = NULL, terminal_cause = NULL"
        lease = self._lease("cycler")
        for step in (
            *(lease, self._release(hours=1)),
            *(lease, self._end(5, "'The handler threw.'"), back),
            *(lease, self._end(6, NO_HANDLER), back),
        ):
            self.change(f"job_id = '{job_id}'", step)

    def verify(self):
        latest = "SELECT state FROM @job_transitions t WHERE t.job_id = j.job_id ORDER BY ordinal"
        assert not self.run(
            f"""SELECT job_id FROM @jobs j WHERE state <> coalesce(({latest} DESC LIMIT 1), -1)
                OR (state >= 3) <> (terminal_at IS NOT NULL)
                OR (state = 2) <> (lease_owner IS NOT NULL)"""
        )
        # A job that was requeued twice would be made ready twice in a row.
        assert not self.run(
            """SELECT 1 FROM @job_transitions a JOIN @job_transitions b ON b.job_id = a.job_id
               AND b.ordinal = a.ordinal + 1 WHERE a.state = b.state"""
        )
        [(rows, positions, highest)] = self.run(
            "SELECT count(*), count(DISTINCT position), max(position) FROM @job_transitions"
        )
        assert rows == positions
        if self.has_counter:
            assert self.run("SELECT position FROM @transition_position")[0][0] >= (highest or 0)

    def add_corrupt(self, state):
        return self.add_bytes(state, "corrupt", [b'{"to": "a@exam', b"[1, 2]"])

    def add_schedule(self, name, payload):
        self.run(
            "INSERT INTO @schedules (schedule_id, cron, wire_name, payload, queue, cursor)"
            f" VALUES (?, '0 0 * * * *', ?, ?, 'default', {self.time()})",
            *(f"hourly-{name}", name, json.dumps(payload).encode()),
        )

    def add_expiring(self, name, seconds):
        [job_id] = self.add(State.QUARANTINED, name, [{}])
        parked_at = self.time(days=-14, seconds=seconds)
        self.run(f"UPDATE @jobs SET terminal_at = {parked_at} WHERE job_id = '{job_id}'")
        return job_id


class BackWaveOnPostgres(BackWave):
    label = "backwave-postgres"
    engine = "postgres"


class BackWaveOnSqlite(BackWave):
    label = "backwave-sqlite"
    engine = "sqlite"


HARNESSES = [BackWaveOnPostgres, BackWaveOnSqlite]
