import pydantic
import pytest

import jobctl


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
