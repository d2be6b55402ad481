"""A refusal is recognised by the guard's file and method names, which releases must share."""

import pytest

from jobctl.model import State
from jobctl.systems.rq.failures import from_traceback
from tests.support.rq_app import needs_guard

# The first release's guard wrote these on a nearly full Redis. Only the directories are shortened.
NO_HANDLER = """\
Traceback (most recent call last):
  File "/site-packages/rq/utils.py", line 210, in import_attribute
    attribute_owner = getattr(module, attribute_owner_name)
                      ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
AttributeError: module 'handlers' has no attribute ''

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "/site-packages/rq/worker/base.py", line 1685, in perform_job
    return_value = job.perform()
                   ^^^^^^^^^^^^^
  File "/site-packages/rq/job.py", line 1481, in perform
    self._result = self._execute()
                   ^^^^^^^^^^^^^^^
  File "/site-packages/jobctl/systems/rq/guard/delivery.py", line 80, in _admit_and_execute
    self._refuse_unroutable(missing)
  File "/site-packages/jobctl/systems/rq/guard/delivery.py", line 121, in _refuse_unroutable
    self._refuse(Refusal(Verdict.NO_HANDLER, f"{type(error).__name__}: {error}"), error)
  File "/site-packages/jobctl/systems/rq/guard/delivery.py", line 139, in _refuse
    raise error
  File "/site-packages/jobctl/systems/rq/guard/delivery.py", line 109, in _find_handler
    return self.job.func, None
           ^^^^^^^^^^^^^
  File "/site-packages/rq/job.py", line 540, in func
    return import_attribute(func_name)
           ^^^^^^^^^^^^^^^^^^^^^^^^^^^
  File "/site-packages/rq/utils.py", line 212, in import_attribute
    raise ValueError(f'Invalid attribute name: {attribute_name}')
ValueError: Invalid attribute name: gone
"""
UNDECODABLE = """\
Traceback (most recent call last):
  File "/site-packages/rq/worker/base.py", line 1685, in perform_job
    return_value = job.perform()
                   ^^^^^^^^^^^^^
  File "/site-packages/rq/job.py", line 1481, in perform
    self._result = self._execute()
                   ^^^^^^^^^^^^^^^
  File "/site-packages/jobctl/systems/rq/guard/delivery.py", line 85, in _admit_and_execute
    self._refuse(admitted, kind(admitted.error))
  File "/site-packages/jobctl/systems/rq/guard/delivery.py", line 139, in _refuse
    raise error
jobctl.registry.failures.Undecodable: handler takes no argument 'renamed' \
and needs the missing argument 'to'
"""


@pytest.mark.parametrize(
    ("stored", "reason"),
    [(NO_HANDLER, "no-handler"), (UNDECODABLE, "undecodable")],
    ids=["no-handler", "undecodable"],
)
def test_a_refusal_by_the_first_release_is_recognised(stored, reason):
    failure = from_traceback(stored)
    assert (failure.state, failure.reason) == (State.QUARANTINED, reason)


@needs_guard
@pytest.mark.parametrize("name", ["_refuse", "_refuse_unroutable"])
def test_the_guard_keeps_the_names_that_the_first_release_looks_for(name):
    from jobctl.systems.rq.guard.delivery import Delivery

    code = getattr(Delivery, name).__code__
    assert code.co_name == name
    assert code.co_filename.endswith("jobctl/systems/rq/guard/delivery.py")
