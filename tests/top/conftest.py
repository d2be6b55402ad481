import pytest

from tests.contract.conftest import pytest_generate_tests, queue, registry  # noqa: F401
from tests.support.command import jobctl


@pytest.fixture
def demo(monkeypatch):
    """Work in the folder of `jobctl demo`."""
    jobctl("demo", "--json")
    monkeypatch.chdir("jobctl-demo")
