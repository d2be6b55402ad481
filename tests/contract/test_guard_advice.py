"""The advice to install a guard is of use to someone who cannot edit the application."""

from importlib.util import find_spec

import pytest

from jobctl.formats.guard_records import STATS_KEY
from tests.harnesses import all_harnesses
from tests.support.command import jobctl


@pytest.mark.parametrize("system", ["celery", "dramatiq", "procrastinate"])
def test_doctor_names_the_guard_that_needs_no_change_to_the_code(system, request):
    [harness] = [each for each in all_harnesses() if each.label == system]
    queue = harness(request.getfixturevalue(f"{harness.engine}_url"))
    request.addfinalizer(queue.close)
    if system == "celery":  # whose harness leaves the mark of a guarded worker
        queue.client.delete(STATS_KEY)

    advice = jobctl("doctor", "--url", queue.url, "--json").out

    assert find_spec(module := f"jobctl.guards.{system}_auto")
    assert module in advice
