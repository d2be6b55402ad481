import time

import pytest
import redis

from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.systems.celery.dead_letters import PARKED_KEY
from tests.guards.deployment import BIN, Deployment
from tests.guards.rolling_deploy import rolling_deploy
from tests.support.servers import wait_for

GLUE = """
import os, celery, shop
import jobctl.guards.celery

app = celery.Celery("shop", broker=os.environ["SHOP_URL"])
app.conf.broker_transport_options = {
    "global_keyprefix": "shop:", "unacked_restore_interval": 1, "unacked_restore_throttle": 1
}
jobctl.guards.celery.install(app, shop.registry)
retrying = {"autoretry_for": (RuntimeError,), "max_retries": 2, "default_retry_delay": 0.01}
for handler in shop.HANDLERS:
    app.task(name=f"app.{handler.__name__}", **retrying)(handler)


def send(name, kwargs, marked=False):
    if not marked:
        return app.send_task(name, kwargs=kwargs).id
    first = app.signature(name, kwargs=kwargs, queue="mail", priority=6, headers={"tenant": "t1"})
    return (first | app.signature("app.follow_up")).delay().parent.id


def context():
    request = celery.current_task.request
    delivery = request.delivery_info
    return {
        "id": request.id,
        "queue": delivery["routing_key"],
        "priority": delivery["priority"],
        "headers": request.headers,
    }
"""


class CeleryDeployment(Deployment):
    engine = "redis"
    glue = GLUE
    marks = {"queue": "mail", "priority": 6, "headers": {"tenant": "t1"}}  # noqa: RUF012
    drain_flags = ("--ignore", "schedules")

    def worker_command(self):
        return [BIN / "celery", "-A", "app", "worker", "-c2", "-Qcelery,mail", "--without-mingle"]

    def break_parking(self):
        with redis.Redis.from_url(self.url) as client, client.pipeline() as pipe:
            pipe.rename(f"shop:{PARKED_KEY}", "aside").set(f"shop:{PARKED_KEY}", "").execute()

    def mend_parking(self):
        with redis.Redis.from_url(self.url) as client:
            client.rename("aside", f"shop:{PARKED_KEY}")

    def recover(self):
        with redis.Redis.from_url(self.url) as client:
            [tag] = wait_for(lambda: client.zrange("shop:unacked_index", 0, -1))
            client.zadd("shop:unacked_index", {tag: time.time() - 7200})
            for worker_id, record in client.hgetall(f"shop:{WORKERS_KEY}").items():
                if b'"pid":%d,' % self.workers[0].pid in record:
                    aged = b"%d %b" % (1000 * (time.time() - 7200), record.partition(b" ")[2])
                    client.hset(f"shop:{WORKERS_KEY}", worker_id, aged)


@pytest.mark.slow
def test_a_rolling_deploy(redis_url, tmp_path, request):
    site = CeleryDeployment(redis_url, tmp_path)
    request.addfinalizer(site.close)

    rolling_deploy(site)
