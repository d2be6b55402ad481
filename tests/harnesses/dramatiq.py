"""Dramatiq on Redis. Messages are built, enqueued, claimed and parked by its own broker."""

import time
import traceback
import uuid
from contextlib import contextmanager

import dramatiq
import redis
from dramatiq import Message, MessageProxy
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage

from jobctl.common.batches import batched
from jobctl.formats.guard_records import FailureRecord
from jobctl.guards.admission import NO_HANDLER
from jobctl.guards.dramatiq import install
from jobctl.model import UNFINISHED, State
from jobctl.systems.dramatiq.guard.delivery import Admission
from tests.harnesses.base import Harness, from_now
from tests.support.dramatiq_app import usual_middleware, working
from tests.support.redis_keys import snapshot
from tests.support.workers import RECORDED

WEEK_MS = 7 * 86400 * 1000


def milliseconds(moment):
    return int(moment.timestamp() * 1000)


class Dramatiq(Harness):
    label = system = "dramatiq"
    engine = "redis"
    states = UNFINISHED
    features = frozenset({"corrupt", "orphan", "deadline", "expiry", "edit", "cancel", "stall"})
    stranded = State.FAILED
    remembers_enqueues = False
    keeps_finished = False
    drain_flags = ("--ignore", "unseen")

    def __init__(self, url, namespace=None):
        super().__init__(url, namespace)
        self.prefix = namespace or "dramatiq"
        self.client = redis.Redis.from_url(url)
        self.broker = self.new_broker()
        self.broker.do_qsize("default")
        self.queues, self.orphans = {"default"}, set()

    def new_broker(self):
        return RedisBroker(
            client=self.client,
            namespace=self.prefix,
            maintenance_chance=0,
            middleware=usual_middleware(),
        )

    def close(self):
        self.client.close()

    def key(self, name):
        return f"{self.prefix}:{name}"

    def traceback_of(self, state, error):
        """What a retry would store, from really calling an actor."""

        def handler():
            raise RuntimeError("boom")

        actor = dramatiq.actor(handler, broker=self.broker, actor_name=uuid.uuid4().hex)
        try:
            actor(**{"renamed": 1} if state is State.QUARANTINED else {})
        except Exception as raised:
            lines = traceback.format_exception(raised.with_traceback(raised.__traceback__.tb_next))
        return "".join(lines).replace("RuntimeError: boom", error or "RuntimeError: boom")

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        options = {} if version == 1 else {"payload_version": version}
        if state in (State.RETRYING, State.DEAD, State.QUARANTINED):
            options |= self.options_after_retries(state, error)
        messages = [Message(queue, name, (), payload, options) for payload in payloads]
        if state is State.READY and due_at:
            messages = [each.copy(message_timestamp=milliseconds(due_at)) for each in messages]
        if state is State.BLOCKED:
            pipes = [
                {"pipe_target": m.copy(options={"pipe_ignore": True}).asdict()} for m in messages
            ]
            hosts = [Message(queue, "parent", (), {}, options) for options in pipes]
            return [f"{self.store(State.SCHEDULED, host).message_id}#1" for host in hosts]
        return [self.store(state, each, error, due_at).message_id for each in messages]

    def options_after_retries(self, state, error):
        return {"retries": 2, "traceback": self.traceback_of(state, error)}

    def store(self, state, message, error=None, due_at=None):
        self.queues.add(message.queue_name)
        if state in (State.SCHEDULED, State.RETRYING):
            delay = milliseconds(due_at or from_now(hours=1)) - milliseconds(from_now())
            return self.broker.enqueue(message, delay=delay)
        if state is State.READY:
            return self.broker.enqueue(message)
        # As if enqueued and fetched, but with no moment at which another thread could take it.
        redis_id, queue = str(uuid.uuid4()), message.queue_name
        message = message.copy(options={"redis_message_id": redis_id})
        with self.client.pipeline() as pipe:
            pipe.hset(self.key(f"{queue}.msgs"), redis_id, message.encode())
            pipe.sadd(self.key(f"__acks__.{self.broker.broker_id}.{queue}"), redis_id).execute()
        if state is not State.RUNNING:
            self.park(self.broker.consume(queue), MessageProxy(message), state, error)
        return message

    def park(self, consumer, message, state, error=None):
        consumer.nack(message)

    def seed(self, state, name, payload, count, *, version=1):
        [model] = self.add(state, name, [payload], version=version)
        hashes = self.client.scan_iter(self.key("default*.msgs"))
        key, field, raw = next(
            (key, field, raw)
            for key in hashes
            for field, raw in self.client.hscan_iter(key, count=1000)
            if model.partition("#")[0].encode() in raw
        )
        index, records = key.removesuffix(b".msgs"), self.key("jobctl:parked:default")
        score = self.client.zscore(index, field) if index.endswith(b".XQ") else None
        record = self.client.hget(records, field)
        for batch in batched(range(count - 1), 5000):
            ids = [str(uuid.uuid4()).encode() for _ in batch]
            own = model.partition("#")[0].encode()
            copies = {each: raw.replace(field, each).replace(own, each[::-1]) for each in ids}
            self.client.hset(key, mapping=copies)
            if record:
                self.client.hset(records, mapping=dict.fromkeys(ids, record))
            if score:
                self.client.zadd(index, dict.fromkeys(ids, score))
            elif state is State.RUNNING:
                self.client.sadd(self.key(f"__acks__.{self.broker.broker_id}.default"), *ids)
            else:
                self.client.rpush(index, *ids)

    def work(self, *, fail=False):
        done = []
        for queue in sorted(self.queues):
            consumer = self.broker.consume(queue)
            while fetched := self.broker.do_fetch(queue, 50):
                for message in map(Message.decode, fetched):
                    if fail:
                        self.park(consumer, MessageProxy(message), self.stranded)
                    else:
                        consumer.ack(message)
                    done.append((message.message_id, message.kwargs))
        return done

    @contextmanager
    def worker(self):
        runs = []
        self.broker.actors.pop(RECORDED, None)

        @dramatiq.actor(broker=self.broker, actor_name=RECORDED)
        def handler(**payload):
            runs.append((CurrentMessage.get_current_message().message_id, payload))

        if not any(isinstance(each, CurrentMessage) for each in self.broker.middleware):
            self.broker.add_middleware(CurrentMessage())
        with working(self.broker):
            yield runs.copy

    def claim(self, queue, job_id):
        """A fetch of one chosen message."""
        for field, raw in self.client.hscan_iter(self.key(f"{queue}.msgs"), count=1000):
            if job_id.encode() in raw:
                with self.client.pipeline() as pipe:
                    pipe.lrem(self.key(queue), 1, field)
                    pipe.sadd(
                        self.key(f"__acks__.{self.broker.broker_id}.{queue}"), field
                    ).execute()
                return Message.decode(raw)
        raise AssertionError(f"{job_id} is not in {queue}")

    def cycle(self, job_id):
        running = self.claim("default", job_id)
        self.broker.enqueue(running.copy(options={"retries": 1}), delay=0)
        self.broker.consume("default").ack(running)
        delayed = self.claim("default.DQ", job_id)
        due = delayed.copy(queue_name="default")
        del due.options["eta"]
        self.broker.enqueue(due)
        self.broker.consume("default.DQ").ack(delayed)

    def snapshot(self):
        return snapshot(self.client)

    def verify(self):
        store = {key.decode(): value for key, (value, _) in self.snapshot().items()}
        everywhere = []
        hashes = (key.removeprefix(self.key("")) for key in store if key.endswith(".msgs"))
        for queue in self.queues | {key.partition(".")[0] for key in hashes if ":" not in key}:
            for part in (queue, f"{queue}.DQ"):
                placed = list(store.get(self.key(part), ()))
                for key, claimed in store.items():
                    if key.startswith(self.key("__acks__.")) and key.split(".", 2)[2] == part:
                        placed += claimed
                assert sorted(placed) == sorted(store.get(self.key(f"{part}.msgs"), ()))
                everywhere += placed
            dead = {field for field, _ in store.get(self.key(f"{queue}.XQ"), ())}
            assert dead - self.orphans == set(store.get(self.key(f"{queue}.XQ.msgs"), ()))
            assert set(store.get(self.key(f"jobctl:parked:{queue}"), ())) <= dead
            everywhere += dead
        assert len(everywhere) == len(set(everywhere))

    def add_raw(self, state, name, **options):
        """The hash that holds a new message, and its Redis id."""
        message = self.store(state, Message("default", name, (), {}, options))
        part = "" if state is State.READY else ".XQ"
        return self.key(f"default{part}.msgs"), message.options["redis_message_id"], message

    def add_corrupt(self, state):
        ids = []
        for raw in (b'{"queue_name":"default","actor_na', b"[42]"):
            key, redis_id, _ = self.add_raw(state, "corrupt")
            self.client.hset(key, redis_id, raw)
            ids.append(redis_id)
        return ids

    def add_orphan(self):
        key, redis_id, _ = self.add_raw(self.stranded, "gone")
        self.client.hdel(key, redis_id)
        self.orphans.add(redis_id.encode())
        return redis_id

    def add_stalled(self, name, payloads):
        ids, gone = [], str(uuid.uuid4())
        for payload in payloads:
            redis_id = str(uuid.uuid4())
            message = Message("default", name, (), payload, {"redis_message_id": redis_id})
            self.client.hset(self.key("default.msgs"), redis_id, message.encode())
            self.client.sadd(self.key(f"__acks__.{gone}.default"), redis_id)
            ids.append(message.message_id)
        self.client.zadd(self.key("__heartbeats__"), {gone: milliseconds(from_now(hours=-1))})
        return ids

    def add_overdue(self, name):
        message = Message("default", name, (), {}, {"max_age": 1000}, message_timestamp=10**12)
        return self.store(self.stranded, message).message_id

    def add_expiring(self, name, seconds):
        _, redis_id, message = self.add_raw(self.stranded, name)
        parked_at = time.time() * 1000 - WEEK_MS + seconds * 1000
        self.client.zadd(self.key("default.XQ"), {redis_id: int(parked_at)})
        return message.message_id


class GuardedDramatiq(Dramatiq):
    label = "dramatiq-guarded"
    states = UNFINISHED - {State.FAILED}
    features = Dramatiq.features - {"expiry"}
    stranded = State.QUARANTINED
    remembers_enqueues = True

    def new_broker(self):
        broker = super().new_broker()
        install(broker)
        [admission] = [each for each in broker.middleware if isinstance(each, Admission)]
        self.counters = admission._stats.counters
        return broker

    def options_after_retries(self, state, error):
        return {} if state is State.QUARANTINED else {"retries": 2}

    def park(self, consumer, message, state, error=None):
        if state is State.QUARANTINED:
            message.jobctl_refusal = NO_HANDLER
            consumer.nack(message)
        else:
            failure_record = FailureRecord(State.DEAD, "exhausted", error or "RuntimeError: boom")
            consumer._park(message.options["redis_message_id"], message.actor_name, failure_record)

    def snapshot(self):
        self.counters.flush()
        return super().snapshot()

    def close(self):
        self.counters.flush()
        super().close()


HARNESSES = [Dramatiq, GuardedDramatiq]
