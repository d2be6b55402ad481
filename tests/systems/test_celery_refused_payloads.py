"""Payloads that a Celery task with no guard gave to `Registry.decode`, and that it refused."""

import pytest

from tests.systems.test_celery_results import EXTENDED, app, dropped, run_all  # noqa: F401

pytestmark = pytest.mark.slow

TASKS = """
import jobctl

contracts = jobctl.Registry()

@contracts.payload("order")
class Order(pydantic.BaseModel):
    cents: int

@task(name="order")
def order(cents):
    contracts.decode("order", {"cents": cents})
    raise jobctl.Undecodable("the handler's own error")

@task(name="other")
def other(): ...
"""


@pytest.mark.parametrize("settings", ["", EXTENDED], ids=["plain", "extended"])
def test_they_are_dropped(app, settings):  # noqa: F811
    app.write(TASKS + settings)

    run_all(app, "order.delay('five'); order.delay('six'); order.delay(7)", 3)

    assert (dropped(app), dropped(app, "order"), dropped(app, "other")) == (2, 2, 0)
