"""Celery on Redis, with the guard. Celery writes the messages, and the guard parks them."""

import base64
import json
import time
import traceback
import uuid
from collections import Counter
from functools import cached_property
from types import SimpleNamespace

import celery
import celery.worker
import redis

from jobctl.common.batches import batched
from jobctl.formats.guard_records import STATS_KEY, FailureRecord
from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.guards.admission import CORRUPT, NO_HANDLER
from jobctl.guards.celery import install
from jobctl.guards.counters import Increment
from jobctl.guards.heartbeat import Heartbeat
from jobctl.model import PARKED, UNFINISHED, State
from jobctl.systems.celery.dead_letters import (
    ENQUEUED_AT,
    FOLLOWED_KEY,
    PARKED_KEY,
    REQUEUED_AS,
    made_up_id,
)
from jobctl.systems.celery.guard.broker_commands import BrokerCommands, PoppedMessage
from jobctl.systems.celery.guard.inflight_tracker import InflightTracker
from jobctl.systems.celery.guard.retention import Retention
from jobctl.systems.celery.inflight_records import TRACKED_AT, InflightRecord, TaskSummary
from tests.harnesses.base import Harness, from_now
from tests.support.redis_keys import snapshot
from tests.support.workers import RECORDED, forked_worker


class CeleryHarness(Harness):
    label = system = "celery"
    keeps_finished = False
    engine = "redis"
    states = UNFINISHED - {State.FAILED}
    features = frozenset({"corrupt", "deadline", "schedule", "edit", "cancel", "stall"})
    drain_flags = ("--ignore", "unseen")  # only the app shows beat's schedule

    def __init__(self, url, namespace=None):
        super().__init__(url, namespace)
        self.prefix = namespace or ""
        self.client = redis.Redis.from_url(url)
        self.app = celery.Celery(broker=url, set_as_current=False)
        self.app.conf.broker_transport_options = {"global_keyprefix": self.prefix}
        self.app.conf.update(redbeat_redis_url=url, redbeat_redis_options={})
        self.connection = self.app.connection_for_write()
        self.producer = self.app.amqp.Producer(self.connection)
        self.queues = set()
        self.declare("default")
        self.broker = BrokerCommands(self.app, Retention())
        self.broker.stats.announce()
        self.client.hset(self.key(STATS_KEY), TRACKED_AT, int(from_now(hours=1).timestamp() * 1000))

    def close(self):
        self.connection.close()
        self.app.close()
        self.client.close()

    def key(self, name):
        return self.prefix + name

    def declare(self, queue):
        self.queues = self.queues | {queue}
        self.app.amqp.queues[queue](self.producer.channel).declare()

    def message(self, name, payload, *, queue="default", **options):
        """What Celery pushes for a task, caught on its way to the list."""
        pushed = []
        self.producer.channel._put = lambda queue, message, **_: pushed.append(message)
        options[ENQUEUED_AT] = time.time()
        self.app.send_task(
            name, kwargs=payload, queue=queue, producer=self.producer, ignore_result=True, **options
        )
        return pushed[0]

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        self.declare(queue)
        options = {"headers": {} if version == 1 else {"payload_version": version}, "queue": queue}
        if state in (State.SCHEDULED, State.RETRYING):
            due_at = due_at or from_now(hours=1)
        ids, pipe = [], self.client.pipeline(transaction=False)
        for payload in payloads:
            ids.append(str(uuid.uuid4()))
            if state is State.BLOCKED:
                step = self.app.signature(name, kwargs=payload, immutable=True)
                chain = [dict(step.set(task_id=ids[-1], **options))]
                message = self.message("parent", {}, eta=from_now(hours=1), chain=chain)
            else:
                retries = {State.RETRYING: 1, State.DEAD: 3}.get(state, 0)
                message = self.message(
                    name, payload, task_id=ids[-1], eta=due_at, retries=retries, **options
                )
            self.store(message, state, pipe, error)
        pipe.execute()
        self.broker.stats._add([Increment(name, version, len(ids), 0, 0, None)])
        return ids

    def store(self, message, state, pipe, error=None):
        queue = message["properties"]["delivery_info"]["routing_key"]
        if state is State.READY:
            pipe.lpush(self.key(queue), json.dumps(message))
        elif state is State.QUARANTINED:
            self.park(message, NO_HANDLER.failure_record())
        elif state is State.DEAD:
            trace = "".join(traceback.format_stack(limit=1))
            self.park(
                message, FailureRecord(state, "exhausted", error or "RuntimeError: boom", trace)
            )
        else:
            self.hold(message, self.holder)

    @cached_property
    def holder(self):
        """A guarded worker that reads no queue, and stays live without a beat."""
        return self.guarded_worker(from_now(hours=1))

    def guarded_worker(self, seen_at):
        tracker = InflightTracker(self.broker, SimpleNamespace(hostname="w@test", app=self.app))
        tracker.connected(self.producer.channel)
        self.producer.channel.do_restore = False
        Heartbeat(tracker, tracker.worker_id, tuple, None)._post()
        self.last_seen(tracker, seen_at)
        return tracker

    def last_seen(self, tracker, at):
        record = self.client.hget(self.key(WORKERS_KEY), tracker.worker_id).partition(b" ")[2]
        stamped = b"%d %b" % (at.timestamp() * 1000, record)
        self.client.hset(self.key(WORKERS_KEY), tracker.worker_id, stamped)

    def hold(self, message, tracker):
        """Claim it as the guard does."""
        headers, properties = message["headers"], message["properties"]
        queue = properties["delivery_info"]["routing_key"]
        job = TaskSummary(headers["id"], headers["task"], headers.get("payload_version", 1), queue)
        return tracker.claim(
            self.producer.channel.message_to_python(message),
            queue.encode(),
            InflightRecord(properties["delivery_tag"], job, []),
            has_eta=bool(headers.get("eta")),
        )

    def add_stalled(self, name, payloads):
        silent = self.guarded_worker(from_now(minutes=-10))
        messages = [self.message(name, payload) for payload in payloads]
        for message in messages:
            self.hold(message, silent)
        return [message["headers"]["id"] for message in messages]

    def claim(self, message, client):
        properties = message["properties"]
        tag, queue = properties["delivery_tag"], properties["delivery_info"]["routing_key"]
        client.zadd(self.key("unacked_index"), {tag: time.time()})
        client.hset(self.key("unacked"), tag, json.dumps([message, "", queue]))

    def acknowledge(self, message):
        self.client.zrem(self.key("unacked_index"), message["properties"]["delivery_tag"])
        self.client.hdel(self.key("unacked"), message["properties"]["delivery_tag"])

    def park(self, message, failure_record):
        properties = message["properties"]
        queue, followed_as = properties["delivery_info"]["routing_key"], properties.get(REQUEUED_AS)
        entry = (queue.encode(), json.dumps(message).encode(), message["headers"]["id"])
        delivery = PoppedMessage(
            *entry, tag=properties["delivery_tag"], followed_as=followed_as or ""
        )
        assert self.broker.park(delivery, failure_record)

    def seed(self, state, name, payload, count, *, version=1):
        [model] = self.add(state, name, [payload], version=version)
        if state is State.READY:
            key, stored = self.key("default"), self.client.lindex(self.key("default"), 0)
        else:
            key = self.key(PARKED_KEY if state in PARKED else "unacked")
            [stored, *_] = (v for _, v in self.client.hscan_iter(key) if model.encode() in v)
        tag = stored.partition(b'"delivery_tag": "')[2][:36]
        for numbers in batched(range(count - 1), 5000):
            copies = {}
            for _ in numbers:
                new_id, new_tag = (str(uuid.uuid4()).encode() for _ in range(2))
                copy = stored.replace(model.encode(), new_id).replace(tag, new_tag)
                copies[new_id if state in PARKED else new_tag] = copy
            if state is State.READY:
                self.client.lpush(key, *copies.values())
                continue
            self.client.hset(key, mapping=copies)
            if state not in PARKED:
                self.client.zadd(self.key("unacked_index"), dict.fromkeys(copies, time.time()))

    def work(self, *, fail=False):
        done = []
        for queue in sorted(self.queues):
            while raw := self.client.rpop(self.key(queue)):
                message = json.loads(raw)
                self.claim(message, self.client)
                if fail:
                    self.park(message, NO_HANDLER.failure_record())
                else:
                    self.acknowledge(message)
                    self.broker.report(message["headers"]["id"], is_retrying=False)
                _, kwargs, _ = json.loads(base64.b64decode(message["body"]))
                done.append((message["headers"]["id"], kwargs))
        return done

    def worker(self):
        def serve(record):
            app = celery.Celery(broker=self.url)
            app.conf.broker_transport_options = self.app.conf.broker_transport_options
            # A late acknowledgement keeps a job in the store until it has run. With a limit on
            # prefetching, the solo pool would pause for a second each time that it got there.
            app.conf.update(task_acks_late=True, worker_prefetch_multiplier=0)
            install(app)

            @app.task(name=RECORDED, bind=True, shared=False)
            def handler(task, **payload):
                record(task.request.id, payload)

            alone = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
            app.WorkController(queues=["default"], pool="solo", concurrency=1, **alone).start()

        return forked_worker(serve)

    def cycle(self, job_id):
        """As with acks_late: a task that is acknowledged early is in no key while it runs."""
        for queue in self.queues:
            for raw in self.client.lrange(self.key(queue), 0, -1):
                if job_id.encode() in raw and self.client.lrem(self.key(queue), 1, raw):
                    message = json.loads(raw)
                    self.claim(message, self.client)
                    retry = {**message, "properties": {**message["properties"]}}
                    retry["properties"]["delivery_tag"] = str(uuid.uuid4())
                    self.store(retry, State.READY, self.client)
                    self.acknowledge(message)
                    return

    def snapshot(self):
        return snapshot(self.client)

    def verify(self):
        store = {key.decode(): value for key, (value, _) in self.snapshot().items()}
        claimed = store.get(self.key("unacked"), {})
        assert claimed.keys() == dict(store.get(self.key("unacked_index"), ())).keys()
        messages = [
            json.loads(raw) for queue in self.queues for raw in store.get(self.key(queue), ())
        ]
        messages += [json.loads(raw)[0] for raw in claimed.values()]
        live = Counter(message["headers"]["id"].encode() for message in messages)
        places = live + Counter(list(store.get(self.key(PARKED_KEY), ())))
        assert set(places.values()) <= {1}
        assert store.get(self.key(FOLLOWED_KEY), {}).keys() <= live.keys()
        assert self.key(STATS_KEY) in store

    def add_corrupt(self, state):
        truncated = self.message("corrupt", {"to": "a"})
        truncated["body"] = base64.b64encode(base64.b64decode(truncated["body"])[:-5]).decode()
        self.store(truncated, state, self.client)
        if state is State.READY:
            self.client.lpush(self.key("default"), b"42")
        else:
            self.broker.park(
                PoppedMessage(b"default", b"42", made_up_id(b"42")), CORRUPT.failure_record()
            )
        return [truncated["headers"]["id"], made_up_id(b"42")]

    def add_overdue(self, name):
        message = self.message(name, {"to": "a"}, expires=from_now(hours=-1))
        self.store(message, State.QUARANTINED, self.client)
        return message["headers"]["id"]

    def add_schedule(self, name, payload):
        from redbeat import RedBeatSchedulerEntry

        every_hour = celery.schedules.schedule(3600, app=self.app)
        RedBeatSchedulerEntry(
            f"hourly-{name}", name, every_hour, kwargs=payload, app=self.app
        ).save()


HARNESSES = [CeleryHarness]
