"""Field case 12."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from jobctl.backends.address import parse_address, place_of
from jobctl.backends.redis.url import parse_route
from jobctl.backends.store import Traits
from jobctl.common import redaction
from jobctl.config.store_discovery import other_stores, store_url
from jobctl.errors import UsageError
from jobctl.model import AppStore, State
from tests.harnesses.table import HARNESSES
from tests.support.command import jobctl
from tests.support.servers import free_port

MARKER = "s3cr3tMARK"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:{0}@127.0.0.1:{1}/db",
        "postgresql+asyncpg://me:p@{0}/#?x=1@127.0.0.1:{1}/db",
        "postgres://me@127.0.0.1:{1}/db?password={0}&bogus=1",
        "postgres://me:{0}",
        "host=127.0.0.1 port={1} password='a {0}' bogus=1",
        "host=127.0.0.1 port={1} password=a {0}",
        "redis://:{0}@127.0.0.1:{1}/0",
        "redis://:a {0}@127.0.0.1:{1}/zero",
        "rediss://127.0.0.1:{1}/0?password={0}&bogus=1",
        "redis://127.0.0.1:{1}/0?password=a&{0}=1",
        "redis://127.0.0.1:{1}/0?password=a&ssl_{0}",
        "host=127.0.0.1 port={1} password=a {0}=1",
        "unix://missing.sock?password={0}",
        "mysql://me:{0}@127.0.0.1/db",
        "me:{0}@127.0.0.1",
        *(f"{scheme}://{{0}}@127.0.0.1:{{1}}/0" for scheme in ("redis", "valkeys", "postgres")),
        "redis://{0}:@127.0.0.1:{1}/0",
        "redis://{0}:rest@127.0.0.1:{1}/0",
        "redis://me%3A{0}@127.0.0.1:{1}/0",
        "unix://{0}@/missing.sock",
        "sentinel://{0}@127.0.0.1:{1};sentinel://{0}@127.0.0.1:{1}",
        "redis+sentinel://{0}@127.0.0.1:{1},{0}@127.0.0.1:{1}/main/0",
        "redis://127.0.0.1:{1},password={0},ssl=True",
        "redis://127.0.0.1:{1}/0?auth={0}",
        "postgres://127.0.0.1:{1}/db&password={0}",
        "postgres://127.0.0.1:{1}/db?options=-c%20app.token%3D{0}",
        "host=127.0.0.1 port={1} dbname=db;password={0}",
        "host=127.0.0.1 port={1} dbname=postgres://me:{0}@127.0.0.1",
        "sqlite+pysqlcipher://:{0}@/queue.db",
        "sqlite:///queue.db?key={0}",
    ],
)
def test_no_failure_shows_the_password(url, monkeypatch):
    monkeypatch.setenv("JOBCTL_DEBUG", "1")
    url = url.format(MARKER, free_port())

    for words in (["status"], ["doctor"], ["check", "--json", "--prometheus", "jobs.prom"]):
        result = jobctl(*words, "--url", url)
        assert result.code in (2, 3)
        assert MARKER not in result.text
    assert MARKER not in Path("jobs.prom").read_text()
    assert MARKER not in jobctl("history", "--url", url).text


def test_a_redis_password_without_its_colon_is_hidden_and_the_colon_is_suggested(redis_url):
    result = jobctl("doctor", "--url", redis_url.replace("://", f"://{MARKER}@"))

    assert result.code == 3
    assert "put a colon before it" in result.text
    assert f"Next: jobctl doctor --url {redis_url}" in result.text
    assert MARKER not in result.text


@pytest.mark.parametrize("secret", [MARKER, MARKER * 10])
def test_postgres_does_not_get_to_repeat_a_user_that_it_refused(postgres_url, secret):
    result = jobctl("doctor", "--url", postgres_url.replace("postgres@", f"{secret}@"))

    assert 'role "***" does not exist' in result.text
    assert MARKER not in result.text


def test_a_user_that_the_server_accepted_is_no_secret(postgres_url):
    next(each for each in HARNESSES if each.engine == "postgres")(postgres_url).close()

    assert "postgres@" in postgres_url
    assert (
        f"Next: jobctl status --url {postgres_url}" in jobctl("doctor", "--url", postgres_url).text
    )


@pytest.mark.parametrize(
    "words", [[], ["status"], ["show"], ["drain-status", "a"], ["list", "--limit"], ["restore"]]
)
@pytest.mark.parametrize("login", [f"me:{MARKER}", MARKER])
def test_a_url_in_the_wrong_place_is_not_repeated(words, login):
    result = jobctl(*words, f"postgres://{login}@127.0.0.1/db")

    assert result.code == 2
    assert MARKER not in result.text


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://postgres:{0}@{1}",
        "postgresql://postgres@{1}?password={0}",
        "postgresql://{0}@{1}?user=postgres&password={0}",
    ],
)
def test_no_success_shows_the_password(postgres_url, journal, form):
    queue = next(each for each in HARNESSES if each.engine == "postgres")(postgres_url)
    [job_id] = queue.add(State.DEAD, "send-email", [{}], error=f"login with {MARKER} failed")
    queue.close()
    url = form.format(MARKER, postgres_url.partition("@")[2])

    for words in (
        *(["status"], ["list"], ["show", job_id], ["doctor"], ["check", "--warn", "dead=0"]),
        ["requeue", "--id", job_id, "--force", "--dry-run"],
        ["history"],
    ):
        for style in ([], ["--json"]):
            result = jobctl(*words, *style, "--url", url)
            assert result.out
            assert MARKER not in result.text, words
    assert jobctl("requeue", "--id", job_id, "--force", "--yes", "--url", url).code == 0
    assert "login with *** failed" in journal.read_text()
    assert MARKER not in journal.read_text()


@pytest.mark.parametrize(
    ("url", "target", "public"),
    [
        (
            "postgres://u:p@ss/w#@h:5/db",
            "postgresql://u:p%40ss%2Fw%23@h:5/db",
            "postgresql://u@h:5/db",
        ),
        (" POSTGRESQL+psycopg2://h/db\r\n", "postgresql://h/db", "postgresql://h/db"),
        ("postgres://h:5/db?user=me@corp", *["postgresql://h:5/db?user=me@corp"] * 2),
        ("redis://:p%40ss@h/2", "redis://:p%40ss@h/2", "redis://h/2"),
        ("host=h password='a b' dbname=x", "host=h password='a b' dbname=x", "host=h dbname=x"),
    ],
)
def test_urls_are_read_as_people_have_them(url, target, public):
    address = parse_address(url)

    assert (address.target, address.public) == (target, public)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://h?database=2", "does not know: database"),
        ("redis://h?tls=true", "does not know: tls"),
        ("redis://h?sslmode=require", "does not know: sslmode"),
        ("rediss://h?ssl_ca_cert=ca.pem", "Did you mean ssl_ca_certs"),
        ("redis://h?ssl=flase", "ssl in the URL must be true or false"),
        ("rediss://h?ssl_check_hostname=nope", "ssl_check_hostname in the URL"),
        ("redis://h/1?db=2", "two databases"),
        ("redis://h?db=1&DB=2", "gives db twice"),
        ("redis+ssh://h", "does not know redis.ssh"),
    ],
)
def test_a_redis_option_that_could_change_the_place_or_its_safety_is_refused(url, message):
    with pytest.raises(UsageError, match=message):
        parse_route(parse_address(url))


def test_a_redis_option_that_tunes_a_client_is_passed_over():
    tuning = "max_connections=5&socket_timeout=1&health_check_interval=9&protocol=3&client_name=a"
    server = parse_route(parse_address(f"redis+tls://h/2?db=2&{tuning}")).server

    assert (server.database, server.tls["ssl_cert_reqs"]) == (2, "required")


def test_tls_options_stay_in_the_public_url():
    url = "postgres://me:pw@h/db?sslmode=verify-full&sslpassword=pw&other=pw"

    assert parse_address(url).public == "postgresql://me@h/db?sslmode=verify-full"


def test_one_store_is_one_place_however_it_is_written():
    def places(*urls):
        return {place_of(parse_address(url).public) for url in urls}

    assert len(places("redis://localhost", "rediss://ops:pw@127.0.0.1:6379/0")) == 1
    assert len(places("postgres://a@h/db", "postgresql://b@h:5432/db?sslmode=require")) == 1
    assert len(places("redis://h", "redis://h/1", "redis://h/10", "redis://h:63790")) == 4


@pytest.mark.parametrize("login", [MARKER, f"{MARKER}:me"])
def test_an_applications_stores_are_listed_without_a_misplaced_password(login):
    here, there = (AppStore("rq", f"redis://{login}@127.0.0.1:1/{db}") for db in (1, 2))
    opened = SimpleNamespace(traits=Traits("rq", "rq", ""), address=parse_address(here.url))

    [gap] = other_stores(opened, [here, there])
    with pytest.raises(UsageError) as choices:
        store_url(None, [here, there])

    for text in (str(gap), str(choices.value)):
        assert "redis://127.0.0.1:1/2" in text
        assert MARKER not in text
    assert store_url("redis://127.0.0.1:1/2", [here, there]) == there.url
