"""`decode` warns of jobs that an unguarded Celery worker would throw away."""

from contextlib import closing

import pytest

from tests.support.celery_app import CeleryApp
from tests.support.command import installed
from tests.support.servers import wait_for

WARNING = "will throw these jobs away"


@pytest.mark.slow
def test_decode_warns_of_failing_jobs_while_a_worker_lacks_the_guard(redis_url):
    def decode():
        result = installed("decode", "--url", redis_url, "--registry", "app:app", "--json")
        return result.code, WARNING in " ".join(result.json["caveats"])

    with closing(CeleryApp(redis_url)) as site:
        site.python("note.delay(key='first')")
        assert decode() == (0, False)

        site.python("app.send_task('removed', queue='unread')")
        assert decode() == (1, True)

        site.start("--include", "jobctl.guards.celery_auto")
        site.await_runs("first")
        assert decode() == (1, False)

        site.start()
        wait_for(lambda: decode() == (1, True), what="a warning of the second worker")
