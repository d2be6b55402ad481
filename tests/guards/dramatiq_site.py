"""The glue of the Dramatiq deployment."""

from tests.guards.deployment import BIN, RedisSite


class DramatiqSite(RedisSite):
    registries = ("app:broker", "shop:registry")
    marks = {"queue": "mail", "header": "kept"}  # noqa: RUF012
    drain_flags = ("--ignore", "unseen")  # no worker is left to publish its callbacks
    glue = """
import os
import dramatiq, shop
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage, Pipelines, Retries
from jobctl.guards.dramatiq import install

broker = RedisBroker(
    url=os.environ["SHOP_URL"], maintenance_chance=1_000_000, middleware=[Pipelines(), Retries()]
)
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
            worker, records = key.split(b".")[1], "dramatiq:jobctl:workers"
            record = self.client.hget(records, worker).partition(b" ")[2]
            self.client.hset(records, worker, b"1 " + record)
            self.client.zadd("dramatiq:__heartbeats__", {worker: 1})
