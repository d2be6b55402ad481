import pydantic
import pytest

import jobctl
from tests.support.guard_state import fresh_guard_state  # noqa: F401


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
