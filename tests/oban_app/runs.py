"""The handler that the fault rounds use."""

from oban import job
from shop import ran


@job()
def record(**payload):
    ran(payload)
