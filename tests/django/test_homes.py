"""An app or a broker gives the store, with or without Django."""

import ssl
import uuid
from pathlib import Path
from textwrap import dedent

import pytest
import redis
import trustme

from tests.connections.test_redis import OTHER_SECRET, SECRET, Sentinel
from tests.support.command import installed, jobctl
from tests.support.servers import Redis, free_port

pytestmark = pytest.mark.slow


def registry(source):
    name = f"app_{uuid.uuid4().hex}"
    Path(f"{name}.py").write_text(dedent(source))
    return f"{name}:app"


def celery_app(send=True, **settings):
    return registry(f"""
        from celery import Celery

        app = Celery("shop", set_as_current=False)
        app.conf.update({settings!r})

        @app.task(name="send", shared=False)
        def send(to): ...

        if {send}:
            # A pooled connection would remember a queue that an earlier test has declared.
            with app.connection_for_write() as connection:
                app.send_task("send", ["someone"], connection=connection)
    """)


def dramatiq_app(arguments):
    return registry(f"""
        import dramatiq, redis
        from dramatiq.brokers.redis import RedisBroker

        app = RedisBroker({arguments})

        @dramatiq.actor(broker=app)
        def send(to): ...

        send.send("someone")
    """)


def store_of(app, *flags):
    """The store in which `decode` finds the one job that the app has sent."""
    result = jobctl("decode", "--registry", app, "--json", *flags)
    assert (result.code, result.json["checked"]) == (0, 1), result.text
    assert "marker" not in result.text
    return result.json["store"]


def refusal(app):
    result = jobctl("status", "--registry", app)
    assert result.code == 2, result.text
    assert "marker" not in result.text
    return result.text


@pytest.fixture(scope="module")
def server():
    with Redis("--requirepass", SECRET, "--unixsocket", "redis.sock") as server:
        yield server


@pytest.fixture
def locked(server):
    with redis.Redis("127.0.0.1", server.port, password=SECRET) as client:
        client.flushall()
    return server


@pytest.mark.parametrize("name", ["broker_url", "BROKER_URL"])
def test_celery_gives_its_broker_in_either_spelling(locked, name):
    app = celery_app(**{name: f"redis://:{SECRET}@127.0.0.1:{locked.port}/3"})
    assert store_of(app) == {"system": "celery", "url": locked.url(3), "namespace": ""}


def test_celery_merges_a_broker_given_in_parts(locked):
    app = celery_app(
        broker_url="redis://127.0.0.1", broker_port=locked.port, broker_password=SECRET
    )
    assert store_of(app)["url"] == locked.url()


def test_celery_on_a_socket(locked):
    path = locked.folder / "redis.sock"
    app = celery_app(broker_url=f"redis+socket://:{SECRET}@{path}?virtual_host=2")
    assert store_of(app)["url"] == f"unix://{path}?db=2"


def test_each_celery_app_of_one_server_gives_its_own_prefix(redis_url):
    for prefix in ("shop:", ""):
        app = celery_app(
            broker_url=redis_url, broker_transport_options={"global_keyprefix": prefix}
        )
        assert store_of(app)["namespace"] == prefix


def test_celery_with_broker_use_ssl(tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pem = str(tmp_path / "ca.pem"), str(tmp_path / "both.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = ("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-ca-cert-file", ca)
    with Redis("--tls-port", str(port), *files):
        tls = {"ssl_cert_reqs": int(ssl.CERT_REQUIRED), "ssl_ca_certs": ca, "ssl_certfile": pem}
        url = store_of(celery_app(broker_url=f"redis://127.0.0.1:{port}/0", broker_use_ssl=tls))[
            "url"
        ]
        assert url.startswith("rediss://") and "ssl_cert_reqs=required" in url


@pytest.fixture(scope="module")
def sentinel(server):
    with Sentinel(server) as sentinel:
        yield sentinel


def test_celery_behind_sentinels(locked, sentinel):
    url = f"sentinel://:{SECRET}@127.0.0.1:{sentinel.port}/1"
    options = {"master_name": "jobs", "sentinel_kwargs": {"password": OTHER_SECRET}}
    app = celery_app(broker_url=f"{url};{url}", broker_transport_options=options)
    assert store_of(app)["url"].endswith("/1?master_name=jobs")


@pytest.mark.parametrize(
    ("settings", "sentence"),
    [
        ({}, "sets no broker_url"),
        ({"broker_url": "amqp://u:marker-1@127.0.0.1:1//"}, "broker is amqp"),
        ({"broker_url": "memory://"}, "only on Redis"),
        ({"broker_url": "redis://127.0.0.1:1/0;redis://127.0.0.1:2/0"}, "several brokers"),
        ({"broker_url": "redis://:marker/2@127.0.0.1:1/0"}, "cannot be read"),
        (
            {"broker_url": "redis://127.0.0.1:1/0", "broker_write_url": "redis://127.0.0.1:2/0"},
            "writes another",
        ),
    ],
)
def test_a_celery_broker_that_gives_no_store_says_why_and_yields_to_url(
    redis_url, settings, sentence
):
    app = celery_app(send=False, **settings)
    assert sentence in refusal(app)
    store_of(celery_app(broker_url=redis_url))
    assert store_of(app, "--url", redis_url)["url"] == redis_url


def test_dramatiq_gives_its_url_and_namespace(locked):
    url = f"redis://:{SECRET}@127.0.0.1:{locked.port}/4"
    parts = f"host='127.0.0.1', port={locked.port}, db=4, password={SECRET!r}"
    for namespace, arguments in {"one": f"url={url!r}", "two": parts}.items():
        app = dramatiq_app(f"{arguments}, namespace={namespace!r}")
        assert store_of(app) == {"system": "dramatiq", "url": locked.url(4), "namespace": namespace}


def test_dramatiq_behind_sentinels(locked, sentinel):
    watchers = f"[('127.0.0.1', {sentinel.port})], sentinel_kwargs={{'password': {OTHER_SECRET!r}}}"
    app = dramatiq_app(f"client=redis.Sentinel({watchers}).master_for('jobs', password={SECRET!r})")
    assert store_of(app)["url"] == f"sentinel://127.0.0.1:{sentinel.port}/0?master_name=jobs"


def test_dramatiq_on_another_broker_says_so():
    app = registry("from dramatiq.brokers.stub import StubBroker; app = StubBroker()")
    assert "The Dramatiq broker is a StubBroker" in refusal(app)


def procrastinate_app(connector):
    return registry(f"""
        import procrastinate

        app = procrastinate.App(connector=procrastinate.{connector})

        @app.task(name="send")
        def send(to): ...
    """)


def test_procrastinate_gives_its_connectors_database(postgres, postgres_url, monkeypatch):
    import procrastinate

    app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector(conninfo=postgres_url))
    with app.open():
        app.schema_manager.apply_schema()
        app.configure_task("send").defer(to="someone")
    name = postgres_url.rpartition("/")[2]
    parts = {"host": "127.0.0.1", "port": postgres.port, "user": "postgres", "dbname": name}
    more = {"password": "marker p@ss/#", "autocommit": True}
    for connector in (
        f"PsycopgConnector(conninfo={postgres_url!r}, min_size=1)",
        f"SyncPsycopgConnector(kwargs={parts | more!r})",
    ):
        assert store_of(procrastinate_app(connector))["url"] == postgres_url
    on_socket = parts | {"host": str(postgres.folder), "options": "-c search_path=public"}
    assert store_of(procrastinate_app(f"PsycopgConnector(kwargs={on_socket!r})"))["namespace"]

    bare = procrastinate_app("PsycopgConnector()")
    assert "names no database" in refusal(bare)
    for variable, value in zip(("HOST", "PORT", "USER", "DATABASE"), parts.values(), strict=True):
        monkeypatch.setenv(f"PG{variable}", str(value))
    assert installed("decode", "--registry", bare, "--json").json["checked"] == 1
