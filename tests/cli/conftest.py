import pytest

from tests.contract.conftest import journal, registry  # noqa: F401
from tests.harnesses.table import HARNESSES


@pytest.fixture
def queue(sqlite_url, monkeypatch):
    """A SQLite jobs table, for rules that do not depend on the system."""
    [harness] = [each(sqlite_url) for each in HARNESSES if each.engine == "sqlite"]
    monkeypatch.setenv("JOBCTL_URL", sqlite_url)
    yield harness
    harness.close()
