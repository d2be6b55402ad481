"""Redis as companies run it, each set-up real and on loopback."""

import re
import socket
import threading
from contextlib import ExitStack, closing

import pytest
import redis
import trustme

from jobctl.backends.address import parse_address
from jobctl.backends.redis import Recent, RedisServer
from jobctl.errors import StoreDown
from jobctl.model import State
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl
from tests.support.redis_keys import without_receipts
from tests.support.rq_app import deploy, runs, work
from tests.support.servers import Redis, free_port, wait_for

pytestmark = pytest.mark.slow

SECRET, OTHER_SECRET = "marker-of-the-primary", "marker-of-the-sentinel"
# As docs/systems/rq.md gives them.
TO_READ = "~rq:* +@read -keys -memory"
TO_REQUEUE = f"{TO_READ} +eval +hset +zrem +rpush +persist +expire +lpush +sadd +zadd"
TO_DISCARD = f"{TO_REQUEUE} +del +srem +xadd +pexpireat"
TO_REPAIR = f"{TO_DISCARD} +hdel +lset +lrem +pubsub"


def strand(url, namespace=None):
    harness = RqHarness(url, namespace)
    harness.add(State.QUARANTINED, "tasks.send", [{"to": n} for n in range(3)])
    return harness


def count(url, *flags):
    return sum(
        each["count"] for each in jobctl("status", "--json", "--url", url, *flags).json["counts"]
    )


def requeue(url):
    return jobctl("requeue", "--force", "--yes", "--json", "--url", url)


def assert_works(url, *flags):
    assert count(url, *flags) == 3
    assert (
        jobctl("requeue", "--force", "--yes", "--json", "--url", url, *flags).json["requeued"] == 3
    )


def refusal(url, code=3):
    result = jobctl("status", "--url", url)
    assert result.code == code, result.text
    assert "marker" not in result.text
    return result.text


def drain(url):
    return jobctl("drain-status", "never-used", "--quiet-for", "0", "--url", url).code


def connect(url):
    return closing(RedisServer(parse_address(url), 30))


def test_tls_with_a_private_ca_and_a_client_certificate(tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pem = tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = ("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", ca)
    with Redis("--tls-port", str(port), *files) as server:
        strand(server.url())
        url = f"rediss://127.0.0.1:{port}/0?ssl_certfile={pem}"
        assert "ssl_ca_certs" in refusal(url)
        assert "mismatch" in refusal(f"{url}&ssl_ca_certs={ca}".replace("127.0.0.1", "localhost"))
        assert "cannot read" in refusal(f"{url}&ssl_ca_certs=absent.pem", code=2)
        assert "ssl_ca_certs" in refusal(f"{url}&ssl_ca_cert={ca}", code=2)
        assert "rediss://" in refusal(f"redis://127.0.0.1:{port}")
        assert "Cannot reach" in refusal(f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}")
        assert count(f"{url}&ssl_cert_reqs=CERT_NONE") == 3
        assert_works(f"{url}&ssl_ca_certs={ca}")


def test_the_hint_for_a_self_signed_certificate_works(tmp_path):
    own, port, pem = trustme.CA(), free_port(), tmp_path / "self-signed.pem"
    pem.write_bytes(own.private_key_pem.bytes() + own.cert_pem.bytes())
    files = ("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
    with Redis("--tls-port", str(port), *files) as server:
        strand(server.url())
        url = f"rediss://127.0.0.1:{port}"

        [option] = re.findall(r"\?ssl_cert_reqs=\w+", refusal(url))

        assert_works(url + option)


def test_a_unix_socket_a_database_and_a_password_file(tmp_path):
    with Redis("--unixsocket", "redis.sock", "--requirepass", SECRET) as server:
        strand(f"redis://:{SECRET}@127.0.0.1:{server.port}/2")
        path = server.folder / "redis.sock"
        assert "needs a password" in refusal(f"unix://{path}?db=2")
        assert "refused the login" in refusal(f"unix://:marker-wrong@{path}?db=2")
        assert "No queue found" in refusal(f"unix://:{SECRET}@{path}?db=3")
        assert "no database 99" in refusal(f"unix://:{SECRET}@{path}?db=99")
        assert count(f"redis+socket://{path}?virtual_host=2&password={SECRET}") == 3
        (tmp_path / "password").write_text(f"{SECRET}\n")
        assert_works(f"unix://{path}?db=2", "--password-file", "password")


def test_valkey():
    with Redis(binary="valkey-server") as server:
        strand(server.url())
        url = f"valkey://127.0.0.1:{server.port}"
        assert "Valkey" in jobctl("doctor", "--url", url).text
        assert_works(url)


@pytest.fixture
def acl(redis_url):
    """A stranded queue, and a way to get the URL of a user with given rules."""
    harness = strand(redis_url)

    def user(rules):
        harness.client.execute_command(
            "ACL", "SETUSER", "ops", "reset", "on", f">{SECRET}", *rules.split()
        )
        return redis_url.replace("//", f"//ops:{SECRET}@")

    yield harness, user
    harness.client.acl_deluser("ops")


def test_least_privileges(acl):
    harness, user = acl
    before = harness.snapshot()
    url = user(TO_READ)
    [job, *_] = jobctl("list", "--json", "--url", url).json["jobs"]
    for command in (
        ["status"],
        ["show", job["id"]],
        ["export"],
        ["requeue", "--force", "--dry-run"],
    ):
        assert jobctl(*command, "--url", url).code == 0
    assert drain(url) == 0
    assert "+eval" in jobctl("doctor", "--url", url).text
    assert "EVAL" in requeue(url).text

    url = user(TO_DISCARD)
    assert (
        jobctl("discard", "tasks.send", "--yes", "--archive", "saved.jsonl", "--url", url).code == 0
    )
    assert count(url) == 0
    assert jobctl("restore", "saved.jsonl", "--yes", "--url", url).code == 0
    assert without_receipts(harness.snapshot()) == before
    assert "Can read and requeue" in jobctl("doctor", "--url", user(TO_REQUEUE)).text
    assert_works(url)


@pytest.mark.parametrize("command", ["hset", "zrem", "rpush", "persist"])
def test_a_denied_write_is_named_before_anything_changes(acl, command):
    harness, user = acl
    before, url = harness.snapshot(), user(f"{TO_REQUEUE} -{command}")
    result = requeue(url)
    assert result.code == 3
    assert f"+{command}" in result.text
    assert f"grant +{command} on" in jobctl("doctor", "--url", url).text
    assert harness.snapshot() == before


def test_a_denied_read_is_named(acl):
    _, user = acl
    assert "SCAN" in refusal(user(f"{TO_READ} -scan"))
    assert "HMGET" in refusal(user(f"{TO_READ} -hmget"))
    assert "on a key" in refusal(user("~rq:queues +@read"))


class Sentinel(Redis):
    def __init__(self, primary):
        super().__init__()
        (self.folder / "sentinel.conf").write_text(
            f"requirepass {OTHER_SECRET}\n"
            f"sentinel monitor jobs 127.0.0.1 {primary.port} 1\n"
            f"sentinel auth-pass jobs {SECRET}\n"
        )

    def command(self):
        program, *_ = super().command()
        return [
            program,
            "sentinel.conf",
            "--sentinel",
            "--port",
            str(self.port),
            "--bind",
            "127.0.0.1",
        ]


def test_sentinel_and_primary_with_different_passwords():
    with (
        Redis("--requirepass", SECRET) as primary,
        Sentinel(primary) as sentinel,
        socket.socket() as down,
    ):
        down.bind(("127.0.0.1", 0))
        strand(f"redis://:{SECRET}@127.0.0.1:{primary.port}/1")
        dead, live = f"127.0.0.1:{down.getsockname()[1]}", f"127.0.0.1:{sentinel.port}"
        login = f"sentinel_password={OTHER_SECRET}"
        text = refusal(f"sentinel://:{SECRET}@{live}/1?sentinel_password=marker-wrong")
        assert f"Sentinel at {live} refused the login" in text
        text = refusal(f"sentinel://:marker-wrong@{live}/1?{login}")
        assert f"primary at 127.0.0.1:{primary.port} refused the login" in text
        assert "watches jobs" in refusal(f"sentinel://{live}?{login}&master_name=other", code=2)
        assert "sentinel://" in refusal(f"redis://:{OTHER_SECRET}@{live}", code=2)
        assert count(f"sentinel://:{SECRET}@{dead}/1;sentinel://:{SECRET}@{live}/1?{login}") == 3
        assert count(f"redis+sentinel://:{SECRET}@{live}/jobs/1?{login}") == 3
        assert_works(f"sentinel://:{SECRET}@{dead},{live}/1?master_name=jobs&{login}")


def test_a_replica_is_read_and_trusted_only_while_it_is_current():
    with Redis("--repl-diskless-sync-delay", "0") as primary:
        harness = strand(primary.url())
        with Redis("--replicaof", "127.0.0.1", str(primary.port)) as replica:
            wait_for(lambda: drain(replica.url()) == 0, what="a current replica")
            assert count(replica.url()) == 3
            result = requeue(replica.url())
            assert result.code != 0
            assert "replica" in result.text
            # Cut off from its primary, it still answers reads.
            harness.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
            harness.client.client_kill_filter(_type="replica")
            harness.add(State.READY, "never-used", [{}])
            assert drain(replica.url()) == 3
            assert jobctl("check", "never-used", "--url", replica.url()).code == 3


@pytest.fixture
def cluster():
    """Two primaries, each with half of the slots."""
    with ExitStack() as stack:
        buses = [str(free_port()) for _ in range(2)]
        nodes = [
            stack.enter_context(Redis("--cluster-enabled", "yes", "--cluster-port", bus))
            for bus in buses
        ]
        clients = [redis.Redis(port=node.port, host="127.0.0.1") for node in nodes]
        for half, client in enumerate(clients):
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", half * 8192, half * 8192 + 8191)
        clients[0].execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        wait_for(
            lambda: all(c.cluster("INFO")["cluster_state"] == "ok" for c in clients),
            what="a cluster",
        )
        yield nodes


def test_a_cluster_moves_jobs_that_share_a_hash_tag(cluster):
    owner, other = cluster if redis.crc.key_slot(b"{rq}") < 8192 else reversed(cluster)
    strand(owner.url(), "{rq}")
    assert_works(other.url())
    deploy("def send(to):\n    record(to)\n")
    work(owner.url(), RQ_KEY_PREFIX="{rq}")
    assert runs() == ["0", "1", "2"]


def test_a_receipt_is_in_the_slot_of_its_queue(cluster):
    owner, other = cluster if redis.crc.key_slot(b"{rq}") < 8192 else reversed(cluster)
    client, url = strand(owner.url(), "{rq}").client, ("--url", other.url())

    assert jobctl("discard", "tasks.send", "--yes", "--archive", "saved.jsonl", *url).code == 0
    assert jobctl("restore", "saved.jsonl", *url).code == 0

    [receipt] = client.scan_iter("{rq}:jobctl:receipt:*")
    assert client.hget(receipt, "0") == b"RRR"


def test_a_cluster_without_a_hash_tag_is_read_whole_and_not_changed(cluster, redis_url):
    source = strand(redis_url)
    source.add(State.READY, "tasks.send", [{}] * 40)
    spread = redis.RedisCluster("127.0.0.1", cluster[0].port)
    for key in source.client.scan_iter():
        spread.restore(key, 0, source.client.dump(key))
    assert [count(node.url()) for node in cluster] == [43, 43]
    result = requeue(cluster[0].url())
    assert result.code != 0
    assert "Cluster" in result.text
    assert spread.zcard("rq:failed:default") == 3


def test_an_eviction_policy_that_drops_jobs_is_a_problem():
    with Redis("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru") as server:
        strand(server.url())
        assert "allkeys-lru drops jobs" in jobctl("doctor", "--url", server.url()).text


def test_a_write_whose_reply_is_lost_is_not_sent_again(redis_server, redis_url):
    def relay(listener):
        """Pass each connection on, and hang up once the server has answered a script."""
        with (
            listener.accept()[0] as near,
            socket.create_connection(("127.0.0.1", redis_server.port)) as far,
        ):
            while request := near.recv(1 << 16):
                far.sendall(request)
                reply = far.recv(1 << 16)
                if b"EVAL" in request:
                    return
                near.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        with (
            connect(f"redis://127.0.0.1:{listener.getsockname()[1]}") as server,
            pytest.raises(StoreDown, match="may have been applied"),
        ):
            server.script("return redis.call('INCR', KEYS[1])", b"runs", ())
    assert redis.Redis.from_url(redis_url).get("runs") == b"1"


def test_a_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        result = jobctl("status", "--url", url, "--timeout", "1")
    assert result.code == 3
    assert "--timeout" in result.text


def test_a_connection_dropped_while_idle_is_opened_again(redis_url):
    admin = redis.Redis.from_url(redis_url)
    admin.set("key", "value")
    with connect(redis_url) as server:
        admin.client_kill_filter(_id=server.nodes.first.call("CLIENT", "ID"))
        assert server.call("GET", b"key") == b"value"


def test_a_prefix_is_not_taken_for_a_glob(redis_url):
    kept = [b"a[1]*:%d" % n for n in range(3000)]
    redis.Redis.from_url(redis_url).mset(dict.fromkeys([*kept, "a1:other"], 1))
    with connect(redis_url) as server:
        assert sorted(server.keyspace.starting(b"a[1]*:")) == sorted(kept)


def test_what_redis_repeats_as_a_table_shrinks_is_given_once(redis_url):
    client = redis.Redis.from_url(redis_url)
    kept, filler = [f"kept{n}".encode() for n in range(250)], [f"filler{n}" for n in range(4000)]

    def scan_with_repeats():
        client.delete("set")
        client.sadd("set", *kept, *filler)
        cursor, first = client.sscan("set", 0, count=1000)
        client.srem("set", *filler)
        client.smismember("set", kept * 20)  # each look-up moves the shrinking on
        pages = [first]
        while cursor:
            cursor, page = client.sscan("set", cursor, count=50)
            pages.append(page)
        given = [member for page in pages for member in page]
        kept[:] = [member + b"+" for member in kept]  # other buckets for the next try
        return len(given) > len(set(given)) and (pages, set(given))

    pages, distinct = wait_for(scan_with_repeats, what="a scan that repeats a member")
    seen = Recent()
    assert sorted(member for page in pages for member in seen.fresh(page)) == sorted(distinct)
