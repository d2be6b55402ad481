"""What the guard uses of RQ and redis-py beyond their documented interfaces."""

from typing import Any

import redis

from jobctl.common.supported_releases import RQ
from jobctl.guards.startup_checks import PrivateNames, check_support
from jobctl.systems.rq.release_differences import installed_version, one_line_refusal


def _job() -> Any:
    from rq.job import Job

    return Job(connection=redis.Redis())  # which never connects


PRODUCER_NAMES = (
    PrivateNames("RQ", "rq.job", ("UNEVALUATED",)),
    PrivateNames("RQ", "rq.exceptions", ("DeserializationError",)),
    PrivateNames("RQ", "rq.timeouts", ("BaseTimeoutException",)),
    PrivateNames("RQ", "rq:Queue", ("redis_queues_keys", "create_job", "schedule_job")),
    PrivateNames("RQ", _job, ("_data",)),
    PrivateNames("redis-py", lambda: redis.Redis().pipeline(), ("command_stack",)),
)

WORKER_NAMES = (
    PrivateNames("RQ", _job, ("_execute", "_func_name", "_args", "_kwargs", "_failure_callback")),
    PrivateNames("RQ", "rq.job:Job", ("should_retry", "dependents_key", "dependencies_key")),
    PrivateNames("RQ", "rq.results:Result", ("create_failure",)),
    PrivateNames("RQ", "rq:Worker", ("register_birth", "register_death", "teardown", "is_horse")),
    PrivateNames("RQ", "rq:Worker", ("execute_job", "monitor_work_horse", "perform_job")),
    PrivateNames("RQ", "rq:Worker", ("prepare_job_execution", "cleanup_execution")),
    PrivateNames("RQ", "rq:Worker", ("handle_exception", "handle_job_failure")),
)

# Checked on import, since the guard's other modules import names that some releases lack.
with one_line_refusal():
    SUPPORT = check_support(RQ, installed_version(), PRODUCER_NAMES)
