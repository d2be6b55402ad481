"""River's own schema, client and worker, through the program in tests/river_app."""

from datetime import timedelta

from tests.support.attempts import AttemptsHarness
from tests.support.servers import ROOT, skip_outside_ci

_DEFAULT_UNIQUE_STATES = "11110101"  # all but cancelled and discarded


def built(name):
    path = ROOT / ".tools" / "river" / name
    if not path.exists():
        skip_outside_ci("the River program is not built: it needs Go")
    assert path.exists(), "the River program is not built: run scripts/build-river-app"
    return str(path)


class River(AttemptsHarness):
    label = system = "river"
    features = frozenset({"unique", "expiry", "edit", "cancel", "pause"})
    retention = timedelta(days=7)
    table = "river_job"
    running, blocked = "running", "pending"
    completed_at = discarded_at = "finalized_at"
    taken_by = "attempted_by || 'web_1'::text"
    no_handler = "'job kind is not registered in the client''s Workers bundle: ' || kind"

    @staticmethod
    def program():
        return (built("river-app"),)

    def add_unique(self, state, name, key):
        [job_id] = self.add(state, name, [{}])
        changes = f"unique_key = sha256(?), unique_states = '{_DEFAULT_UNIQUE_STATES}'"
        self.update([job_id], changes, key.encode())
        return job_id


HARNESSES = [River]
