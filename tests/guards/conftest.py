import pydantic
import pytest

import jobctl
from jobctl.guards.counters import flush_all


@pytest.fixture(autouse=True)
def no_late_counts():
    """A buffered count must not land in the next test's store."""
    yield
    flush_all()


@pytest.fixture
def contracts():
    """`mail` at version 2. RQ knows it by its path."""
    registry = jobctl.Registry()

    @registry.payload("mail", version=2, aliases=["handlers.mail"])
    class Mail(pydantic.BaseModel):
        to: str

    @registry.upcaster("mail", 1)
    def _(old):
        return {"to": old["address"]}

    return registry
