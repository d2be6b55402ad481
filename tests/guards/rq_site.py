"""The glue of the RQ deployment."""

from tests.guards.deployment import BIN, RedisSite
from tests.support.servers import wait_for


class RqSite(RedisSite):
    registries = ("app", "shop:registry")
    marks = {"queue": "mail", "header": "kept"}  # noqa: RUF012
    glue = """
import os
import redis, rq, shop
from jobctl.guards.rq import Queue

globals().update({handler.__name__: handler for handler in shop.HANDLERS})
connection = redis.Redis.from_url(os.environ["SHOP_URL"])


def send(name, kwargs, marked=False):
    queue = Queue("mail" if marked else "default", connection=connection)
    # With retries, which a job that never reaches its handler must not spend.
    retry = rq.Retry(2) if name != "app.invoice" or marked else None
    meta = {"header": "kept"}
    job = queue.enqueue(name, kwargs=kwargs, retry=retry, failure_ttl=900, meta=meta)
    if marked:
        queue.enqueue("app.follow_up", depends_on=job)
    return job.id


def context():
    job = rq.get_current_job()
    return {"id": job.id, "queue": job.origin, "header": job.meta.get("header")}
"""

    def __init__(self, url, home):
        super().__init__(url, home)
        self.client.execute_command("ACL SETUSER shop reset on >shop ~* &* +@all")

    def worker_command(self):
        return [
            *(BIN / "rq", "worker", "--worker-class", "jobctl.guards.rq.Worker", "default", "mail"),
            *("--url", self.url.replace("//", "//shop:shop@")),
            # So that its upkeep comes round every second.
            *("--worker-ttl", "16", "--maintenance-interval", "1"),
        ]

    def environment(self):
        return {**super().environment(), "JOBCTL_REGISTRY": "app, shop:registry,exec:a:b,c"}

    def stop(self, worker):
        # After its last write, RQ can take a minute to notice that it has unsubscribed.
        worker.terminate()

        def has_left():
            own = (
                k
                for k in self.client.scan_iter("rq:worker:*", _type="hash")
                if self.client.hget(k, "pid") == b"%d" % worker.pid
            )
            return all(self.client.hexists(each, "death") for each in own)

        wait_for(has_left, what="the worker to leave")
        worker.kill()
        # A scheduler that is stopped as it starts leaves its locks for a minute.
        self.client.delete("rq:scheduler-lock:default", "rq:scheduler-lock:mail")

    def break_parking(self):
        self.client.execute_command("ACL SETUSER shop -xadd")

    def mend_parking(self):
        self.client.execute_command("ACL SETUSER shop +xadd")

    def recover(self):
        """RQ fails a job whose lease has run out. It is `crashed`, and someone requeues it."""
        self.client.delete("rq:scheduler-lock:default", "rq:scheduler-lock:mail")
        self.client.delete("rq:jobctl:workers")  # by then, its guard has long been silent
        self.client.zadd(
            "rq:wip:default", dict.fromkeys(self.client.zrange("rq:wip:default", 0, -1), 1)
        )
        [job] = wait_for(lambda: self.jobs("--state", "dead"), what="RQ's upkeep").values()
        assert job["reason"] == "crashed"
        assert 0 < self.client.ttl(f"rq:job:{job['id']}") <= 900
        assert self.requeue("old", "--state", "dead", "--force").json["requeued"] == 1
