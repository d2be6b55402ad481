"""The glue of the Dramatiq and Procrastinate deployments."""

import psycopg
import redis

from tests.guards.deployment import BIN, Deployment


class RedisSite(Deployment):
    engine = "redis"

    def __init__(self, url, home):
        super().__init__(url, home)
        self.client = redis.Redis.from_url(url)

    def close(self):
        super().close()
        self.client.close()


class DramatiqSite(RedisSite):
    registries = ("app:broker", "shop:registry")
    marks = {"queue": "mail", "header": "kept"}  # noqa: RUF012
    glue = """
import os
import dramatiq, shop
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage
from jobctl.guards.dramatiq import install

broker = RedisBroker(url=os.environ["SHOP_URL"], maintenance_chance=1_000_000)
dramatiq.set_broker(broker)
install(broker, shop.registry)
broker.add_middleware(CurrentMessage())
broker.declare_queue("mail")
for handler in shop.HANDLERS:
    dramatiq.actor(
        handler, actor_name=f"app.{handler.__name__}", max_retries=2, min_backoff=1, max_backoff=5
    )


def send(name, kwargs, marked=False):
    message = broker.get_actor(name).message(**kwargs)
    if not marked:
        return broker.enqueue(message).message_id
    message = message.copy(queue_name="mail", options={"header": "kept"})
    (message | broker.get_actor("app.follow_up").message()).run()
    return message.message_id


def context():
    message = CurrentMessage.get_current_message()
    header = message.options.get("header")
    return {"id": message.message_id, "queue": message.queue_name, "header": header}
"""

    def worker_command(self):
        return [BIN / "dramatiq", "app", "--processes", "1", "--threads", "2"]

    def environment(self):
        return {**super().environment(), "dramatiq_worker_timeout": "100"}

    def break_parking(self):
        self.client.rename("dramatiq:jobctl:parked:default", "set-aside")
        self.client.set("dramatiq:jobctl:parked:default", "no hash")

    def mend_parking(self):
        self.client.rename("set-aside", "dramatiq:jobctl:parked:default")

    def recover(self):
        for key in self.client.scan_iter("dramatiq:__acks__.*"):
            self.client.zadd("dramatiq:__heartbeats__", {key.split(b".")[1]: 1})


class ProcrastinateSite(Deployment):
    engine = "postgres"
    has_chains = False
    marks = {"queue": "mail", "priority": 7, "lock": "kept"}  # noqa: RUF012
    glue = """
import contextvars, os
import procrastinate, shop
from jobctl.guards.procrastinate import install

current = contextvars.ContextVar("job")


async def remember(call_next, context, worker):
    current.set(context.job)
    return await call_next()


app = procrastinate.App(
    connector=procrastinate.PsycopgConnector(conninfo=os.environ["SHOP_URL"], min_size=1),
    worker_defaults={"worker_middleware": [remember], "fetch_job_polling_interval": 0.1},
)
install(app, shop.registry)
for handler in shop.HANDLERS:
    app.task(name=f"app.{handler.__name__}", retry=2)(handler)


def send(name, kwargs, marked=False):
    options = {"queue": "mail", "priority": 7, "lock": "kept"} if marked else {}
    return app.open().configure_task(name, **options).defer(**kwargs)


def context():
    job = current.get()
    return {"id": str(job.id), "queue": job.queue, "priority": job.priority, "lock": job.lock}
"""

    def __init__(self, url, home):
        super().__init__(url, home)
        from procrastinate.schema import SchemaManager

        self.db = psycopg.connect(url, autocommit=True)
        self.db.execute(SchemaManager.get_schema())

    def close(self):
        super().close()
        self.db.close()

    def worker_command(self):
        return [BIN / "procrastinate", "--app", "app.app", "worker", "--delete-jobs", "always"]

    def break_parking(self):
        self.db.execute("ALTER TABLE jobctl_parked ADD CONSTRAINT broken CHECK (false) NOT VALID")

    def mend_parking(self):
        self.db.execute("ALTER TABLE jobctl_parked DROP CONSTRAINT broken")

    def recover(self):
        """What Procrastinate's manual has a periodic task do about stalled jobs."""
        self.db.execute(
            "SELECT procrastinate_retry_job_v2(id, now(), NULL, NULL, NULL)"
            " FROM procrastinate_jobs WHERE status = 'doing'"
        )
