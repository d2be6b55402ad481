"""The schema, producer and worker of Oban's Python port, through tests/oban_app."""

import uuid
from datetime import timedelta

from jobctl.model import State
from tests.support.attempts import AttemptsHarness
from tests.support.servers import ROOT, skip_outside_ci

APP = ROOT / "tests" / "oban_app"
_LIVE = str(uuid.UUID(int=1))


def python():
    folder = ROOT / ".tools" / "oban"
    if not (folder / "installed").exists():
        skip_outside_ci("Oban is not installed: it needs Python 3.12")
    assert (folder / "installed").exists(), "Oban is not installed: run scripts/setup"
    return str(folder / "bin" / "python")


class Oban(AttemptsHarness):
    label = system = "oban"
    features = frozenset({"expiry", "edit", "cancel", "stall"})
    retention = timedelta(days=1)
    table = "oban_jobs"
    running, blocked = "executing", "suspended"
    completed_at, discarded_at = "completed_at", "discarded_at"
    now = "timezone('UTC', now())"
    taken_by = f"ARRAY['web.1', '{_LIVE}']"
    no_handler = """concat(
        E'Traceback (most recent call last):\\noban.worker.WorkerResolutionError: ',
        'Module ''gone'' not found for worker ''', worker, E'''\\n')"""

    @staticmethod
    def program():
        return (python(), str(APP / "main.py"))

    def add_producer(self, key, node, seen):
        self.sql(
            f"""INSERT INTO oban_producers (uuid, node, queue, started_at, updated_at)
                VALUES (?, ?, 'default', {self.now} - interval '1h', {self.now} + ?)
                ON CONFLICT DO NOTHING""",
            *(key, node, seen),
        )

    def add(self, state, *arguments, **options):
        if state is State.RUNNING:
            self.add_producer(_LIVE, "web.1", timedelta(days=1))
        return super().add(state, *arguments, **options)

    def add_stalled(self, name, payloads):
        # The fault rounds crash Postgres, which would take the proof with it.
        self.sql("ALTER TABLE oban_producers SET LOGGED")
        ids, silent = self.add(State.RUNNING, name, payloads), str(uuid.uuid4())
        self.add_producer(silent, "web.2", timedelta(minutes=-2))
        changes = f"attempted_by = ?, attempted_at = {self.now} - interval '2 minutes'"
        self.update(ids, changes, ["web.2", silent])
        return ids


class ElixirSchema(Oban):
    """The Python schema, with each difference of Elixir's version 14. No Elixir runs on it."""

    no_handler = """concat(
        '** (RuntimeError) unknown worker: ', worker, E'\\n    (oban) lib/oban/worker.ex:1')"""

    def migrate(self):
        super().migrate()
        self.sql(
            """DROP TABLE oban_producers;
            ALTER TABLE oban_leaders RENAME TO oban_peers;
            ALTER TABLE oban_peers RENAME elected_at TO started_at;
            ALTER TABLE oban_jobs DROP errors, ADD errors jsonb[] NOT NULL DEFAULT '{}',
                ALTER id DROP IDENTITY, ALTER attempt TYPE int, ALTER max_attempts TYPE int,
                ALTER priority TYPE int, ALTER meta DROP NOT NULL, ALTER tags DROP NOT NULL,
                ALTER attempted_by DROP NOT NULL, ALTER attempted_by DROP DEFAULT;
            CREATE SEQUENCE oban_jobs_id_seq OWNED BY oban_jobs.id;
            ALTER TABLE oban_jobs ALTER id SET DEFAULT nextval('oban_jobs_id_seq');
            COMMENT ON TABLE oban_jobs IS '14'"""
        )

    def add_producer(self, *_):
        pass


HARNESSES = [Oban]
