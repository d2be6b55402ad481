"""Every test here runs on every harness. `@needs` narrows that by feature, state or engine."""

import os
from pathlib import Path

import pytest

from tests.harnesses import all_harnesses

REGISTRY = """
import pydantic
import jobctl

registry = jobctl.Registry()


@registry.payload("send-email", version=2, aliases=["mail"])
class Email(pydantic.BaseModel):
    to: str
    subject: str = ""


@registry.upcaster("send-email", 1)
def _(old):
    return old


@registry.payload("resize")
class Resize(pydantic.BaseModel):
    width: int
"""


def _abilities(harness):
    server = () if harness.engine == "sqlite" else ("server",)
    repairs = () if harness.has_few_repairs else ("every-repair",)
    return {*harness.features, *harness.states, harness.engine, *server, *repairs}


def pytest_generate_tests(metafunc):
    if "queue" in metafunc.fixturenames:
        needs = {each for mark in metafunc.definition.iter_markers("needs") for each in mark.args}
        able = [each for each in all_harnesses() if needs <= _abilities(each)]
        metafunc.parametrize("queue", able, ids=[each.label for each in able], indirect=True)


@pytest.fixture
def queue(request, monkeypatch):
    """An empty queue, which jobctl finds from JOBCTL_URL alone."""
    harness = request.param(request.getfixturevalue(f"{request.param.engine}_url"))
    monkeypatch.setenv("JOBCTL_URL", harness.url)
    yield harness
    harness.close()


@pytest.fixture
def registry(monkeypatch):
    """Knows `send-email` (versions 1 and 2, once called `mail`) and `resize`."""
    Path("contracts_of_app.py").write_text(REGISTRY)
    monkeypatch.setenv("JOBCTL_REGISTRY", "contracts_of_app:registry")


@pytest.fixture
def journal():
    return Path(os.environ["JOBCTL_JOURNAL"])
