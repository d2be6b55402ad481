"""Headgate's stores, with jobs written and moved by its own Rust drivers."""

import json
import re
import uuid
from collections import Counter, defaultdict
from contextlib import closing, contextmanager

import redis
from psycopg.sql import Identifier

from jobctl.model import State
from tests.harnesses.base import Harness, from_now
from tests.support.headgate import Native, Yielding
from tests.support.redis_keys import snapshot
from tests.support.sql import Sql
from tests.support.workers import run_log

DAY_MS = 86_400_000
LIVE = ("pending", "scheduled", "available", "running", "retryable")
OUTCOMES = {
    State.RUNNING: "hold",
    State.RETRYING: "retry",
    State.QUARANTINED: "undecodable",
    State.DEAD: "retry",
    State.FINISHED: "success",
}
NO_UPCASTER = "no upcast path for schema version 1"


def ms(moment):
    return int(moment.timestamp() * 1000)


class Headgate(Harness):
    system = "headgate"
    states = frozenset(State) - {State.FAILED}
    features = frozenset(
        {"corrupt", "unique", "deadline", "schedule", "expiry", "edit", "cancel", "pause"}
    )
    has_few_repairs = True

    def __init__(self, url, namespace):
        super().__init__(url)
        self.native = Native(url, namespace)
        self.queues = {"default"}

    def close(self):
        self.native.close()

    def enqueue(self, name, payloads, *, queue="default", **fields):
        """Each payload is a dict or bytes. `fields` are those of NewJob in src/requests.rs."""
        self.queues = self.queues | {queue}
        # Headgate's producers refuse other names, but a store can still hold one.
        kind = name if re.fullmatch(r"[\w.:-]+", name, re.ASCII) else "renamed"
        shared = {"kind": kind, "queue": queue, "retention_ms": 30 * DAY_MS, "max_attempts": 25}
        jobs = [
            {
                "id": uuid.uuid4().hex,
                "payload": list(each) if isinstance(each, bytes) else json.dumps(each),
                **shared,
                **fields,
            }
            for each in payloads
        ]
        # The same goes for larger payloads.
        large = {job["id"]: job["payload"] for job in jobs if len(job["payload"]) > 1 << 20}
        self.native(
            "enqueue", jobs=[j | {"payload": "{}"} if j["id"] in large else j for j in jobs]
        )
        for job_id, payload in large.items():
            self.edit(job_id, payload=payload.encode())
        for job in jobs if kind != name else ():
            self.edit(job["id"], kind=name)
        return [job["id"] for job in jobs]

    def take(self, outcome, only=None, *, worker="harness", **more):
        queues = sorted(self.queues)
        taken = self.native(
            "take", queues=queues, outcome=outcome, only=only, worker=worker, **more
        )
        assert only is None or len(taken) == len(only), (taken, only)
        return taken

    def add(self, state, name, payloads, *, error=None, due_at=None, **fields):
        if state in (State.SCHEDULED, State.RETRYING):
            due_at = due_at or from_now(hours=1)
        if state not in OUTCOMES:
            due = {"scheduled_at_ms": ms(due_at)} if due_at else {}
            return self.enqueue(name, payloads, pending=state is State.BLOCKED, **due, **fields)
        ids = self.enqueue(name, payloads, max_attempts=1 if state is State.DEAD else 25, **fields)
        self.take(
            OUTCOMES[state],
            ids,
            worker=fields.get("sticky_worker", "harness"),
            error=error or (NO_UPCASTER if state is State.QUARANTINED else None),
            delay_ms=due_at and ms(due_at) - ms(from_now()),
        )
        return ids

    def add_crashed(self, name, payloads, **fields):
        """Jobs in Headgate's own `quarantined` state. Equal payloads share a fingerprint."""
        ids = self.enqueue(name, payloads, **fields)
        self.take("crash", ids)
        return ids

    def work(self, *, fail=False):
        taken = self.take("undecodable", error=NO_UPCASTER) if fail else self.take("success")
        return [(job_id, json.loads(payload)) for job_id, payload in taken]

    @contextmanager
    def worker(self):
        with run_log() as (log, runs), self.native.start("work", stdout=log):
            yield runs

    def cycle(self, job_id):
        self.edit(job_id, attempt=0)  # each lap spends one
        for outcome in ("snooze", "retry"):
            self.take(outcome, [job_id], delay_ms=1)
            self.await_ready(job_id)
        for outcome in ("undecodable", "skip"):
            self.take(outcome, [job_id])
            self.native("retry", id=job_id)

    def await_ready(self, job_id):
        while (state := self.field(job_id, "state")) != "available":
            assert state in LIVE, state
            self.native("promote")

    def add_corrupt(self, state):
        ids = self.add(state, "send-email", [b'{"to": "a', b"[1]"])
        self.edit(ids[1], schema_version=-1)
        return ids

    def add_unique(self, state, name, key):
        [job_id] = self.add(state, name, [{}])
        # Set afterwards, since no twin can be enqueued while a live job holds the key.
        self.edit(job_id, unique_key=b"\x01G" + key.encode())
        return job_id

    def add_overdue(self, name):
        return self.add(self.stranded, name, [{}], deadline_ms=ms(from_now(minutes=-1)))[0]

    def add_schedule(self, name, payload, *, paused=False):
        self.native("schedule", id=name, kind=name, payload=json.dumps(payload), paused=paused)

    def add_expiring(self, name, seconds):
        return self.add(self.stranded, name, [{}], retention_ms=seconds * 1000)[0]


class OnPostgres(Headgate):
    label = "headgate-postgres"
    engine = "postgres"

    def __init__(self, url, namespace=None, *, version=None):
        super().__init__(url, namespace or "")
        self.sql = Sql(url)
        if namespace:
            schema = Identifier(namespace).as_string()
            self.sql(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
        self.native("migrate", version=version)

    def close(self):
        super().close()
        self.sql.close()

    @contextmanager
    def worker(self):
        usual = self.native
        try:
            with super().worker() as runs, closing(Yielding(*usual.place)) as self.native:
                yield runs
        finally:
            self.native = usual

    def edit(self, job_id, **fields):
        for name, value in fields.items():
            self.sql(f"UPDATE headgate_job SET {name} = ? WHERE ulid = ?", value, job_id)

    def field(self, job_id, name):
        return self.sql.column(f"SELECT {name}::text FROM headgate_job WHERE ulid = ?", job_id)[0]

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        cursor = self.sql.connection.execute("SELECT * FROM headgate_job LIMIT 0")
        own = {"id", "ulid", "fingerprint"}
        copied = ", ".join(column.name for column in cursor.description if column.name not in own)
        with self.sql.transaction():
            # The trigger's counters are set below, all at once.
            self.sql("SET LOCAL session_replication_role = replica")
            self.sql(
                f"INSERT INTO headgate_job (ulid, fingerprint, {copied})"
                f" SELECT ulid || '-' || n, md5(ulid || n), {copied}"
                f" FROM headgate_job, generate_series(2, {count}) n WHERE ulid = ?",
                first,
            )
            self.sql(
                f"UPDATE headgate_enqueue_counter SET n = n + {count - 1} WHERE queue = 'default'"
                " AND (counter_kind = 'entered' OR ?)",
                self.field(first, "state") not in LIVE,
            )
        self.sql("ANALYZE headgate_job")

    def snapshot(self):
        return self.sql.everything()

    def verify(self):
        live = self.sql(
            f"SELECT queue, count(*) FROM headgate_job WHERE state IN {LIVE} GROUP BY 1"
        )
        depths = self.sql(
            "SELECT queue, sum(CASE counter_kind WHEN 'entered' THEN n ELSE -n END)"
            " FROM headgate_enqueue_counter GROUP BY 1"
        )
        assert {queue: depth for queue, depth in depths if depth} == dict(live)
        assert not self.sql(
            "SELECT queue, partition_key FROM headgate_job WHERE state = 'available'"
            " EXCEPT SELECT queue, partition_key FROM headgate_active_partition"
        )
        assert not self.sql(
            f"SELECT ulid FROM headgate_job WHERE (state IN {LIVE}) <> (finalized_at_ms IS NULL)"
        )


# KEYS[1]: the prefix. ARGV: the job, the first and last number, then the sorted sets that list it.
CLONE = """
local p, model = KEYS[1], ARGV[1]
local is_live = redis.call('HEXISTS', p .. ':job:' .. model, 'finalized_at_ms') == 0
for n = tonumber(ARGV[2]), tonumber(ARGV[3]) do
  local id = model .. '-' .. n
  local fingerprint = string.sub(redis.sha1hex(id), 1, 32)
  redis.call('COPY', p .. ':job:' .. model, p .. ':job:' .. id)
  redis.call('HSET', p .. ':job:' .. id, 'fingerprint', fingerprint)
  for i = 4, #ARGV do redis.call('ZADD', ARGV[i], redis.call('ZSCORE', ARGV[i], model), id) end
  redis.call('HINCRBY', p .. ':enqueue:default', 'entered', 1)
  if is_live then redis.call('SADD', p .. ':fpi:' .. fingerprint, id)
  else redis.call('HINCRBY', p .. ':enqueue:default', 'exited', 1) end
end
"""


class OnRedis(Headgate):
    label = "headgate-redis"
    engine = "redis"
    features = Headgate.features | {"orphan"}

    def __init__(self, url, namespace=None):
        self.prefix = namespace or "headgate"
        super().__init__(url, self.prefix)
        self.client = redis.Redis.from_url(url)
        self.native("add_queue", queue="default")

    def close(self):
        super().close()
        self.client.close()

    def key(self, *parts):
        return ":".join((self.prefix, *parts))

    def edit(self, job_id, **fields):
        self.client.hset(self.key("job", job_id), mapping=fields)
        if "unique_key" in fields and self.field(job_id, "state") in LIVE:
            self.client.set(self.key("unique", "").encode() + fields["unique_key"], job_id)

    def field(self, job_id, name):
        return self.client.hget(self.key("job", job_id), name).decode()

    def add_orphan(self):
        [job_id] = self.add(self.stranded, "send-email", [{}])
        self.client.delete(self.key("job", job_id))
        return job_id

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        indexes = [
            key
            for key in self.client.scan_iter(count=10_000, _type="zset")
            if self.client.zscore(key, first) is not None
        ]
        for start in range(2, count + 1, 10_000):
            end = min(count, start + 9_999)
            self.client.eval(CLONE, 1, self.prefix, first, start, end, *indexes)

    def snapshot(self):
        return snapshot(self.client)

    def verify(self):
        """The indexes and counters are those that the job hashes call for."""
        store = {
            key.decode(errors="replace").removeprefix(self.key("")): value
            for key, (value, _) in self.snapshot().items()
        }
        expected, depths = defaultdict(set), Counter()
        for key in (key for key in store if key.startswith("job:")):
            job = {name.decode(): v.decode(errors="replace") for name, v in store[key].items()}
            job_id, state = key.removeprefix("job:").encode(), job["state"]
            places = [f"idx:{job['queue']}:{state}", *(f"tag:{t}" for t in json.loads(job["tags"]))]
            part, worker = f"{job['queue']}:{job['partition_key']}", job["sticky_worker"]
            if state in ("available", "scheduled", "retryable"):
                places.append(f"pending:{part}:worker:{worker}" if worker else f"pending:{part}")
                assert (worker or "*").encode() in store[f"pending-routes:{part}"]
                assert job["partition_key"].encode() in store[f"parts:{job['queue']}"]
            if state == "available":
                places.append(f"avail:{part}")
            if job["fingerprint"] and state in (*LIVE, "quarantined"):
                places.append(f"{'fpi' if state in LIVE else 'qjobs'}:{job['fingerprint']}")
            if state not in (*LIVE, "quarantined") and job["retention_ms"] != "0":
                places.append("ret")
            if state in LIVE and job["unique_key"] and job["unique_window_ms"] == "0":
                assert store[f"unique:{job['unique_key']}"] == job_id
            assert ("finalized_at_ms" in job) == (state not in LIVE)
            depths[job["queue"]] += state in LIVE
            for place in places:
                expected[place].add(job_id)
        assert expected == {
            key: value if isinstance(value, set) else {member for member, _ in value}
            for key, value in store.items()
            if key.partition(":")[0] in ("idx", "tag", "pending", "avail", "fpi", "qjobs", "ret")
        }
        for queue, depth in depths.items():
            counter = store.get(f"enqueue:{queue}", {})
            assert int(counter.get(b"entered", 0)) - int(counter.get(b"exited", 0)) == depth


HARNESSES = [OnPostgres, OnRedis]
