"""RQ on Redis. Jobs are built, saved and indexed by RQ's own classes."""

import os
import pickle
import sys
import time
import traceback
import uuid
import zlib
from collections import Counter
from types import SimpleNamespace

import redis
from rq import Queue, SimpleWorker, get_current_job
from rq.job import Job, JobStatus
from rq.serializers import JSONSerializer

from jobctl.common.batches import batched
from jobctl.model import UNFINISHED, State
from tests.harnesses.base import Harness, from_now
from tests.support.redis_keys import snapshot
from tests.support.rq_app import RELEASE
from tests.support.workers import RECORDED, forked_worker

INDEXES = {
    "wip": b"started",
    "scheduled": b"scheduled",
    "deferred": b"deferred",
    "failed": b"failed",
}


def raise_error(message):
    raise RuntimeError(message)


def record_job_failure(job, text, pipe):
    job.set_status(JobStatus.FAILED, pipeline=pipe)
    job._handle_failure(text, pipe)


def lease(job_id):
    """What a queue's registry of started jobs lists for a run of this job."""
    return job_id if RELEASE < (2, 0) else f"{job_id}:{'e' * 32}"


class Prefixed(redis.Connection):
    """Gives RQ another key prefix, which it otherwise takes only once, at import."""

    def __init__(self, *, prefix, **options):
        super().__init__(**options)
        self.prefix = prefix

    def renamed(self, words):
        spelled = (word.encode() if type(word) is str else word for word in words[1:])
        return words[0], *(
            self.prefix + word[2:] if type(word) is bytes and word.startswith(b"rq:") else word
            for word in spelled
        )

    def send_command(self, *words, **options):
        super().send_command(*self.renamed(words), **options)

    def pack_commands(self, commands):
        return super().pack_commands([self.renamed(words) for words in commands])


class RqHarness(Harness):
    label = system = "rq"
    engine = "redis"
    states = UNFINISHED | {State.FINISHED}
    features = frozenset({"corrupt", "orphan", "expiry", "edit", "cancel", "stall"})
    if RELEASE >= (2, 7):  # the first whose `rq cron` publishes its definitions
        features |= {"schedule"}

    def __init__(self, url, namespace=None):
        super().__init__(url, namespace)
        self.prefix = namespace or "rq"
        self.client = self.connection = redis.Redis.from_url(url)
        if self.prefix != "rq":
            self.connection = redis.Redis.from_url(
                url, connection_class=Prefixed, prefix=os.fsencode(self.prefix)
            )
        self.connection.sadd("rq:queues", "rq:queue:default")
        self.tracebacks = {}

    def close(self):
        self.client.close()
        self.connection.close()

    def queue(self, name="default", **options):
        return Queue(name, connection=self.connection, **options)

    def traceback_of(self, function, *arguments):
        """What a worker would store, from really trying the job."""
        if (function, arguments) not in self.tracebacks:
            try:
                Job.create(function, arguments, connection=self.connection).perform()
            except (ValueError, RuntimeError):
                self.tracebacks[function, arguments] = traceback.format_exc()
        return self.tracebacks[function, arguments]

    def missing_handler(self, name):
        return self.traceback_of("absent").replace("name: absent", f"name: {name}")

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        target, ids = self.queue(queue), []
        meta = {} if version == 1 else {"payload_version": version}
        parent = self.add(State.SCHEDULED, "parent", [{}])[0] if state is State.BLOCKED else None
        for batch in batched(payloads, 500):
            with self.connection.pipeline() as pipe:
                pipe.sadd("rq:queues", target.key)
                for payload in batch:
                    job = target.create_job(name, kwargs=payload, meta=meta, depends_on=parent)
                    self.store(job, target, pipe, state, error, due_at)
                    ids.append(job.id)
                pipe.execute()
        return ids

    def store(self, job, queue, pipe, state, error=None, due_at=None):
        if state is State.READY:
            queue._enqueue_job(job, pipeline=pipe)
            if due_at:  # RQ enqueues a job at the time that it falls due
                job.enqueued_at = due_at
                job.save(pipeline=pipe)
            return
        if state is State.BLOCKED:
            job.set_status(JobStatus.DEFERRED, pipeline=pipe)
            job.register_dependency(pipeline=pipe)
            job.save(pipeline=pipe)
            return
        if state is not State.SCHEDULED:
            job.enqueued_at = job.started_at = from_now()
            job.ended_at = None if state is State.RUNNING else from_now()
        job.save(pipeline=pipe)
        if state in (State.SCHEDULED, State.RETRYING):
            queue.schedule_job(job, due_at or from_now(hours=1), pipeline=pipe)
        elif state is State.RUNNING:
            self.start(job, pipe)
        elif state is State.FINISHED:
            job._handle_success(500, pipe)
        elif state is State.QUARANTINED:
            record_job_failure(job, self.missing_handler(job.func_name), pipe)
        elif state is State.DEAD:
            stored = self.traceback_of(raise_error, "boom")
            stored = stored.replace("RuntimeError: boom", error or "RuntimeError: boom")
            record_job_failure(job, stored, pipe)
        else:
            record_job_failure(job, "", pipe)

    def seed(self, state, name, payload, count, *, version=1):
        [model] = self.add(state, name, [payload], version=version)
        # Each copy's id has the shape of RQ's own.
        copy = """
        local prefix, model = ARGV[1], ARGV[2]
        local scores = {}
        for _, index in ipairs({'scheduled', 'deferred', 'failed', 'finished'}) do
          local key = prefix .. index .. ':default'
          scores[key] = redis.call('ZSCORE', key, model) or nil
        end
        for at = 4, #ARGV do
          local id = ARGV[at]
          redis.call('COPY', prefix .. 'job:' .. model, prefix .. 'job:' .. id)
          redis.call('COPY', prefix .. 'results:' .. model, prefix .. 'results:' .. id)
          for key, score in pairs(scores) do redis.call('ZADD', key, score, id) end
          if ARGV[3] == 'ready' then redis.call('RPUSH', prefix .. 'queue:default', id) end
          if ARGV[3] == 'running' then redis.call('ZADD', prefix .. 'wip:default', 'inf', id) end
        end
        """
        for ids in batched((str(uuid.uuid4()) for _ in range(count - 1)), 5000):
            self.client.eval(copy, 0, f"{self.prefix}:", model, str(state), *ids)

    def queue_names(self):
        members = self.connection.smembers("rq:queues")
        return sorted(key.decode().removeprefix(f"{self.prefix}:queue:") for key in members)

    def start(self, job, pipe):
        job.prepare_for_execution("worker", pipe)
        pipe.zadd(f"rq:wip:{job.origin}", {lease(job.id): from_now(hours=1).timestamp()})

    def run(self, job, how):
        """Start a job in one step, and end it in another."""
        with self.connection.pipeline() as pipe:
            self.start(job, pipe)
            pipe.execute()
            job.ended_at = from_now()
            pipe.zrem(f"rq:wip:{job.origin}", lease(job.id))
            how(pipe)
            pipe.execute()

    def work(self, *, fail=False):
        done = []
        for name in self.queue_names():
            while job_id := self.connection.lpop(f"rq:queue:{name}"):
                job = Job.fetch(job_id.decode(), connection=self.connection)

                def finish(pipe, job=job):
                    if fail:
                        record_job_failure(job, self.missing_handler(job.func_name), pipe)
                    else:
                        job._handle_success(500, pipe)

                self.run(job, finish)
                done.append((job.id, {k: v for k, v in job.kwargs.items() if k != "_v"}))
        return done

    def worker(self):
        def serve(record):
            def handler(**payload):
                record(get_current_job().id, payload)

            module, function = RECORDED.split(".")
            sys.modules[module] = SimpleNamespace(**{function: handler})
            # RQ's other worker differs only in forking for each job, which is slow.
            SimpleWorker([self.queue()], connection=self.connection).work(logging_level="ERROR")

        return forked_worker(serve)

    def cycle(self, job_id):
        job = Job.fetch(job_id, connection=self.connection)
        queue = self.queue(job.origin)
        # A worker on several queues pops an id before it records it anywhere.
        queue.remove(job)
        self.run(job, lambda pipe: queue.schedule_job(job, from_now(), pipeline=pipe))
        with self.connection.pipeline() as pipe:
            queue._enqueue_job(job, pipeline=pipe)
            queue.scheduled_job_registry.remove(job, pipeline=pipe)
            pipe.execute()
        queue.remove(job)
        stored = self.missing_handler(job.func_name)
        self.run(job, lambda pipe: record_job_failure(job, stored, pipe))
        queue.failed_job_registry.requeue(job)

    def snapshot(self):
        return snapshot(self.client)

    def verify(self):
        store = {key.decode(): value for key, (value, _) in self.snapshot().items()}
        places = Counter()
        for name in self.queue_names():
            for job_id in store.get(f"{self.prefix}:queue:{name}", ()):
                places[job_id.decode(), b"queued", name] += 1
            for index, status in INDEXES.items():
                for member, _ in store.get(f"{self.prefix}:{index}:{name}", ()):
                    places[member.decode().partition(":")[0], status, name] += 1
        jobs = Counter(
            (key.removeprefix(f"{self.prefix}:job:"), job[b"status"], job[b"origin"].decode())
            for key, job in store.items()
            if key.startswith(f"{self.prefix}:job:") and isinstance(job, dict)
            if job[b"status"] != b"finished"
        )
        assert not jobs - places
        assert {job_id for job_id, *_ in places - jobs} <= set(self.orphans)

    orphans = ()

    def add_corrupt(self, state):
        ids = self.add(state, "corrupt", [{}, {}])
        truncated = JSONSerializer.dumps(["corrupt", None, [], {"to": "a"}])[:-5]
        for job_id, data in zip(ids, (truncated, pickle.dumps(42)), strict=True):
            self.connection.hset(Job.key_for(job_id), "data", zlib.compress(data))
        return ids

    def add_orphan(self):
        [job_id] = self.add(State.QUARANTINED, "gone", [{}])
        self.connection.delete(Job.key_for(job_id), f"rq:results:{job_id}")
        self.orphans += (job_id,)
        return job_id

    def add_stalled(self, name, payloads):
        ids = self.add(State.RUNNING, name, payloads)
        self.connection.zadd("rq:wip:default", {lease(each): time.time() - 5 for each in ids})
        return ids

    def add_schedule(self, name, payload):
        from rq.cron import CronJob, CronScheduler

        scheduler = CronScheduler(self.connection, name=uuid.uuid4().hex)
        definition = CronJob(queue_name="default", func_name=name, kwargs=payload, interval=3600)
        scheduler._cron_jobs.append(definition)
        scheduler.register_birth()

    def add_expiring(self, name, seconds):
        queue = self.queue()
        job = queue.create_job(name, kwargs={}, failure_ttl=int(seconds))
        with self.connection.pipeline() as pipe:
            self.store(job, queue, pipe, State.QUARANTINED)
            pipe.execute()
        return job.id


HARNESSES = [RqHarness]
