"""BullMQ, with jobs written and moved by its own Node package."""

import json
from collections import Counter
from contextlib import contextmanager

import redis

from jobctl.model import State
from tests.harnesses.base import Harness, from_now
from tests.support.bullmq import Native
from tests.support.redis_keys import snapshot
from tests.support.workers import run_log

HOUR_MS = 3_600_000
LISTS = ("wait", "paused", "active")
SORTED = ("prioritized", "delayed", "waiting-children", "failed", "completed")
OUTCOMES = {
    State.RUNNING: "hold",
    State.RETRYING: "fail",
    State.QUARANTINED: "fail",
    State.DEAD: "fail",
    State.FINISHED: "complete",
}
# KEYS[1]: the start of the queue's keys. ARGV: the job, its index and how many copies to make.
CLONE = """
local base, model, index = KEYS[1], ARGV[1], KEYS[1] .. ARGV[2]
local score = ARGV[2] ~= 'wait' and redis.call('ZSCORE', index, model)
for _ = 1, tonumber(ARGV[3]) do
  local id = redis.call('INCR', base .. 'id')
  redis.call('COPY', base .. model, base .. id)
  if score then redis.call('ZADD', index, score, id) else redis.call('LPUSH', index, id) end
end
"""


def ms(moment):
    return int(moment.timestamp() * 1000)


class BullMQ(Harness):
    label = system = "bullmq"
    engine = "redis"
    states = frozenset(State) - {State.FAILED}
    features = frozenset(
        {"corrupt", "orphan", "unique", "schedule", "expiry", "edit", "cancel", "stall", "pause"}
    )
    has_few_repairs = True

    def __init__(self, url, namespace=None, *, release=6):
        super().__init__(url)
        self.prefix, self.queues = namespace or "bull", {"default"}
        self.native, self.client = Native(url, self.prefix, release), redis.Redis.from_url(url)
        self.native("open", queue="default")

    def close(self):
        self.native("close")
        self.client.close()

    def key(self, rest):
        return f"{self.prefix}:{rest}"

    def enqueue(self, name, payloads, *, queue="default", child=None, **options):
        """`options` are BullMQ's own. With a `child`, each job is the parent of one such."""
        self.queues = self.queues | {queue}
        texts = [json.dumps(each, separators=(",", ":"), ensure_ascii=False) for each in payloads]
        request = {"name": name, "payloads": texts, "options": options, "child": child}
        return [f"{queue}:{each}" for each in self.native("add", queue=queue, **request)]

    def take(self, outcome, ids, *, error=None):
        queue, only = ids[0].partition(":")[0], [each.partition(":")[2] for each in ids]
        taken = self.native("take", queue=queue, only=only, outcome=outcome, error=error)
        assert sorted(each for each, _ in taken) == sorted(only)
        return ids

    def on_queue(self, method, *words, queue="default"):
        self.native("onQueue", queue=queue, method=method, words=words)

    def on_job(self, job_id, method, *words):
        queue, _, own = job_id.partition(":")
        self.native("onJob", queue=queue, id=own, method=method, words=words)

    def add(self, state, name, payloads, *, version=1, error=None, due_at=None, **options):
        options |= {"payload_version": version} if version != 1 else {}
        delay = ms(due_at) - ms(from_now()) if due_at else HOUR_MS
        if state is State.BLOCKED:
            options["child"] = {"name": "parent", "opts": {"delay": HOUR_MS}}
        elif state is State.RETRYING:
            options |= {"attempts": 5, "backoff": delay}
        elif state is State.SCHEDULED:
            options |= {"delay": delay} if delay > 0 else {"delay": 1, "timestamp": ms(due_at)}
        elif due_at:
            options["timestamp"] = ms(due_at)
        ids = self.enqueue(name, payloads, **options)
        if state in OUTCOMES and ids:
            error = None if state is State.QUARANTINED else error or "boom"
            self.take(OUTCOMES[state], ids, error=error)
        return ids

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        base, member = self.key("default:"), first.partition(":")[2]
        index = next((each for each in SORTED if self.client.zscore(base + each, member)), "wait")
        for done in range(1, count, 10_000):
            self.client.eval(CLONE, 1, base, member, index, min(10_000, count - done))

    def work(self, *, fail=False):
        outcome = "fail" if fail else "complete"
        return [
            (f"{queue}:{member}", {k: v for k, v in json.loads(data).items() if k != "_v"})
            for queue in sorted(self.queues)
            for member, data in self.native("take", queue=queue, outcome=outcome)
        ]

    @contextmanager
    def worker(self, *, queue="default", module=None, **options):
        with run_log() as (log, runs):
            self.native("start", queue=queue, log=log.name, module=module, options=options)
            try:
                yield runs
            finally:
                self.native("stop")

    def cycle(self, job_id):
        self.take("delay", [job_id])
        self.on_job(job_id, "promote")
        self.take("fail", [job_id])
        self.on_job(job_id, "retry")

    def snapshot(self):
        return snapshot(self.client)

    def verify(self):
        for queue in self.queues:
            base, pipe = self.key(f"{queue}:"), self.client.pipeline()
            for index in LISTS:
                pipe.lrange(base + index, 0, -1)
            for index in SORTED:
                pipe.zrange(base + index, 0, -1)
            *indexes, keys = pipe.keys(base + "*").execute()
            places = Counter(member.decode() for index in indexes for member in index)
            names = {key.decode().removeprefix(base) for key in keys}
            assert set(places.values()) <= {1}, "a job is in two places"
            assert places.keys() <= names, "an index lists a job that is gone"
            assert {name for name in names if name.isdecimal()} <= places.keys(), "a job is lost"

    def add_corrupt(self, state):
        ids = self.add(state, "send-email", [{}, {}])
        self.client.hset(self.key(ids[0]), "data", '{"to": "a')
        self.client.hset(self.key(ids[1]), "opts", "[1]")
        return ids

    def add_orphan(self):
        [job_id] = self.add(self.stranded, "send-email", [{}])
        self.client.delete(self.key(job_id))
        return job_id

    def add_unique(self, state, name, key):
        # No twin can be added while a live job holds the id, so this one comes as if before it.
        claim = self.key(f"default:de:{key}")
        holder = self.client.getdel(claim)
        [job_id] = self.add(state, name, [{}], deduplication={"id": key})
        if holder:
            self.client.set(claim, holder)
        return job_id

    def add_stalled(self, name, payloads):
        return self.take("stall", self.enqueue(name, payloads))

    def add_schedule(self, name, payload):
        template = {"name": name, "data": payload}
        self.on_queue("upsertJobScheduler", name, {"pattern": "0 0 29 2 *"}, template)

    def add_expiring(self, name, seconds):
        return self.add(self.stranded, name, [{}], removeOnFail={"age": seconds})[0]


class Bull:
    """Bull 4's own producer and worker. jobctl only reads its queues, so it is no Harness."""

    def __init__(self, url, prefix="bull", queue="legacy"):
        self.native, self.client = Native(url, prefix, "bull"), redis.Redis.from_url(url)
        self.queue, self.base = queue, f"{prefix}:{queue}:"

    def close(self):
        self.native("close")
        self.client.close()

    def on_queue(self, method, *words):
        return self.native("onQueue", queue=self.queue, method=method, words=words)

    def enqueue(self, name, payload, **options):
        return f"{self.queue}:{self.on_queue('add', name, payload, options)}"

    def size(self, index):
        count = self.client.llen if index in LISTS else self.client.zcard
        return count(self.base + index)

    @contextmanager
    def worker(self, *names):
        self.native("start", queue=self.queue, names=names)
        try:
            yield
        finally:
            self.native("stop")


HARNESSES = [BullMQ]
