import subprocess
import sys

import rq

from tests.support.rq_app import RELEASE


def test_rq_worker_refuses_the_guard_on_an_older_release_in_one_sentence(redis_url):
    version = rq.VERSION if RELEASE < (2, 3) else "2.2.0"
    command = f"import rq.cli, rq.version; rq.version.VERSION = {version!r}; rq.cli.main()"
    flags = "--burst", "--url", redis_url, "--worker-class", "jobctl.guards.rq.Worker"

    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", command, "worker", *flags],
        capture_output=True,
        text=True,
    )

    assert (done.returncode, done.stderr) == (
        2,
        f"Error: jobctl's guard works with RQ 2.3 and later, and this is RQ {version}.\n",
    )
