import os
import sys

import pytest
from hypothesis import settings

from jobctl.formats.unicode import valid_unicode
from tests.support.guard_state import fresh_guard_state  # noqa: F401
from tests.support.servers import Postgres, Redis

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Tests log lone surrogates on purpose, and xdist cannot send a report that holds one."""
    report = yield
    report.sections = [(title, valid_unicode(text)) for title, text in report.sections]
    return report


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def redis_url(redis_server):
    return redis_server.new_database()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/queue.db"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """An empty working folder, a journal of its own and none of the user's settings."""
    for name in list(os.environ):
        if name.startswith(("JOBCTL_", "PG")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("JOBCTL_JOURNAL", str(tmp_path / "journal.jsonl"))
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    # An earlier test's password would be blanked out of this one's output.
    monkeypatch.setattr("jobctl.common.redaction._known", set())
    # Most tests have no worker to wait for.
    monkeypatch.setattr("jobctl.operations.requeue.SHORTEST_WATCH", 0)
    yield
    # Tests reuse module names such as `app` for the code that they write.
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]
