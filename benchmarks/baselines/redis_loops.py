"""Each system's jobs as (name, version, state, payload), by someone who knows the key names."""

import base64
import pickle
import zlib

import orjson
import redis

BATCH = 1000


def read(system, url, *, payloads):
    loop = {
        "rq": _rq,
        "headgate": _headgate,
        "bullmq": _bullmq,
        "celery": _celery,
        "dramatiq": _dramatiq,
    }[system]
    return loop(redis.Redis.from_url(url, client_name="baseline"), payloads)


def _hashes(client, prefix, ids, fields):
    for at in range(0, len(ids), BATCH):
        pipe = client.pipeline(transaction=False)
        for job_id in ids[at : at + BATCH]:
            pipe.hmget(prefix + job_id, fields)
        yield from pipe.execute()


def _rq(client, _):
    places = [
        ("ready", client.lrange("rq:queue:default", 0, -1)),
        ("waiting", client.zrange("rq:scheduled:default", 0, -1)),
        ("parked", client.zrange("rq:failed:default", 0, -1)),
    ]
    for state, ids in places:
        for data, meta in _hashes(client, b"rq:job:", ids, ["data", "meta"]):
            name, _, _, payload = pickle.loads(zlib.decompress(data))
            version = pickle.loads(meta).get("payload_version", 1) if meta else 1
            yield name, version, state, payload


def _headgate(client, payloads):
    states = {"available": "ready", "scheduled": "waiting", "retryable": "waiting"}
    fields = ["kind", "schema_version", "payload"][: 2 + payloads]
    for native in (*states, "undecodable", "archived"):
        ids = client.zrange(f"headgate:idx:default:{native}", 0, -1)
        state = states.get(native, "parked")
        for row in _hashes(client, b"headgate:job:", ids, fields):
            yield row[0].decode(), int(row[1]) or 1, state, payloads and orjson.loads(row[2])


def _bullmq(client, payloads):
    places = [
        ("ready", client.lrange("bull:default:wait", 0, -1)),
        ("waiting", client.zrange("bull:default:delayed", 0, -1)),
        ("parked", client.zrange("bull:default:failed", 0, -1)),
    ]
    for state, ids in places:
        for row in _hashes(client, b"bull:default:", ids, ["name", "opts", "data"][: 2 + payloads]):
            version = orjson.loads(row[1]).get("payload_version", 1)
            yield row[0].decode(), version, state, payloads and orjson.loads(row[2])


def _celery(client, payloads):
    def job(message, state):
        headers = message["headers"]
        payload = payloads and orjson.loads(base64.b64decode(message["body"]))[1]
        return headers["task"], headers.get("payload_version", 1), state, payload

    for at in range(0, client.llen("default"), BATCH):
        for raw in client.lrange("default", at, at + BATCH - 1):
            yield job(orjson.loads(raw), "ready")
    for _, raw in client.hscan_iter("unacked", count=BATCH):
        yield job(orjson.loads(raw)[0], "waiting")
    for _, raw in client.hscan_iter("jobctl:celery:parked", count=BATCH):
        yield job(orjson.loads(raw.partition(b"\n")[2]), "parked")


def _dramatiq(client, _):
    for suffix, state in (("", "ready"), (".DQ", "waiting"), (".XQ", "parked")):
        for _, raw in client.hscan_iter(f"dramatiq:default{suffix}.msgs", count=BATCH):
            message = orjson.loads(raw)
            version = message["options"].get("payload_version", 1)
            yield message["actor_name"], version, state, message["kwargs"]
