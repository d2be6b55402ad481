import shlex
import sys
from contextlib import closing
from pathlib import Path

import pytest

from jobctl.errors import RegistryError
from jobctl.model import OK, Call, Job, Opaque, Unreadable, Verdict
from tests.registry.helpers import WELCOME, build_checker, load, recorded_judge, rule, write
from tests.support.celery_app import HAS_PYDANTIC
from tests.support.manual import block_starting

HANDLERS = """
def passing(function):
    @jobctl.passes_arguments
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def supplying(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)
    return wrapper

def hiding(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def send(to: str, title: "str | None" = None): pass
async def later(a, /, *, b): pass
@passing
def decorated(to): pass
@supplying
def supplied(session, to): pass
@hiding
def hidden(to): pass
def swallows(to, title="", **rest): pass
def reads(to, title="", **rest): return rest
@jobctl.extra_keywords("trace")
def traced(to, title="", **rest): pass
@passing
@jobctl.extra_keywords("*")
def relays(to, title="", **rest): pass
@passing
@supplying
def stacked(session, to): pass
def anything(*args, **kwargs): pass
class Mailer:
    @staticmethod
    def send(to): pass
"""


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "verdict"),
    [
        ("send", ["a"], {}, "ok"),
        ("send", [1], {}, "ok"),
        ("send", [], {"to": "a", "_v": 2}, "undecodable"),
        ("send", ["a"], {"to": "a"}, "undecodable"),
        ("send", ["a", "b", "c"], {}, "undecodable"),
        ("send", [], {}, "undecodable"),
        ("later", [1], {"b": 1}, "ok"),
        ("later", [], {"a": 1, "b": 1}, "undecodable"),
        ("decorated", ["a"], {}, "ok"),
        ("decorated", [], {}, "undecodable"),
        ("decorated", [], {"address": "a"}, "undecodable"),
        ("supplied", ["a"], {}, "unchecked"),
        ("hidden", ["a"], {}, "unchecked"),
        ("swallows", ["a"], {"subject": "s"}, "lossy"),
        ("swallows", ["a"], {"_v": 2}, "ok"),
        ("reads", ["a"], {"subject": "s"}, "lossy"),
        ("reads", ["a", "t"], {"subject": "s"}, "ok"),
        ("traced", ["a"], {"trace": "t"}, "ok"),
        ("traced", ["a"], {"trace": "t", "subject": "s"}, "lossy"),
        ("relays", ["a"], {"subject": "s"}, "ok"),
        ("stacked", ["a"], {}, "unchecked"),
        ("anything", ["a"], {"b": 1}, "ok"),
    ],
)
def test_a_verdict_predicts_the_call(name, args, kwargs, verdict):
    judge = build_checker(HANDLERS, "app")
    for each in (judge, recorded_judge(judge)):
        assert rule(each, f"app.{name}", Call(args, kwargs)).verdict == verdict
    handler = getattr(sys.modules["app"], name)
    if verdict == "undecodable":
        with pytest.raises(TypeError):
            handler(*args, **kwargs)
    elif hasattr(result := handler(*args, **kwargs), "close"):
        result.close()


def test_hints_are_notes_and_objects_are_unchecked():
    judge = build_checker(HANDLERS, "app")
    assert rule(judge, "app.send", {"to": "a", "title": None}) is OK
    assert (
        "'title' is hinted string or null" in rule(judge, "app.send", {"to": "", "title": 5}).note
    )
    assert rule(judge, "app.send", Call([Opaque("U")], {}, None, True)).verdict == "unchecked"
    assert (
        rule(judge, "app.send", Call([], {"x": Opaque("U")}, None, True)).verdict == "undecodable"
    )
    assert "--registry app:registry" in judge.caveats[0]


def test_a_package_answers_only_for_its_own_names():
    write("", "shop/__init__.py")
    write(HANDLERS, "shop/mail/tasks.py")
    write("raise ImportError('no driver')", "shop/broken.py")
    for name in ("shop/__main__.py", "shopping.py"):
        write("open('ran', 'w')", name)
    judge = load("shop")
    for name, verdict in {
        "shop.mail.tasks.send": "ok",
        "shop.mail.tasks.Mailer.send": "ok",
        "shop.mail.tasks.gone": "no-handler",
        "shop.gone.send": "no-handler",
        "shop.__main__.run": "no-handler",
        "shopping.send": "unchecked",
        "send": "unchecked",
    }.items():
        assert rule(judge, name, {"to": "a"}).verdict == verdict, name
    assert not Path("ran").exists()
    with pytest.raises(RegistryError, match="no driver"):
        rule(judge, "shop.broken.f", {})


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "ap:registry", "neither a file nor a module"),
        ("", "app:registy", "--registry app:registry"),
        ("", "app:jobctl.Registry", "is a type"),
        ("", "app.py", "such as app"),
        ("", "jobs.manifest.json", "Cannot read"),
        ("import sys; sys.exit(0)", "app", "SystemExit"),
        ("import missing_driver", "app", "missing_driver"),
        ("def (", "app", "SyntaxError"),
        ("raise OSError('redis://u:hunter22@h')", "app", r"u:\*\*\*@"),
        ("", "exec:no-such-program", "cannot be started"),
    ],
)
def test_a_registry_that_cannot_load_says_why(source, spec, message):
    with pytest.raises(RegistryError, match=message):
        build_checker(source, spec)


def test_an_import_cannot_write_to_standard_output(capfd):
    build_checker("import os; print('a'); os.write(1, b'b')", "app")
    assert capfd.readouterr().out == ""


PROCRASTINATE = """
import procrastinate, procrastinate.testing
app = procrastinate.App(connector=procrastinate.testing.InMemoryConnector(), import_paths=["more"])

@app.task(name="email:welcome", aliases=["hello"], pass_context=True)
async def welcome(context, email, locale): pass

@app.periodic(cron="0 3 * * *", periodic_id="night", task_kwargs={"days": 3})
@app.task(name="purge", queue="slow")
def purge(days): pass
"""


def test_a_procrastinate_app():
    write("from app import app\n@app.task(name='more')\ndef more(): pass", "more.py")
    judge = build_checker(PROCRASTINATE, "app:app")
    assert rule(judge, "hello", {"email": "a", "locale": "en"}) is OK
    assert rule(judge, "hello", {"email": "a", "locale": "en", "_v": 3}, 3).verdict == "undecodable"
    assert rule(judge, "more", {}) is OK
    assert rule(judge, "procrastinate.builtin_tasks.remove_old_jobs", {"max_hours": 1}) is OK
    assert judge.names_of("email:welcome") == ["email:welcome", "hello"]
    [schedule] = judge.schedules()
    assert (schedule.wire_name, schedule.queue, schedule.spec) == ("purge", "slow", "0 3 * * *")
    assert "takes no argument 'timestamp'" in rule(judge, "purge", schedule.body).detail


def test_the_app_routes_and_the_registry_decodes():
    write("", "more.py")
    judge = build_checker(WELCOME + PROCRASTINATE, "app:app", "app:registry")
    for name, payload, version, verdict in [
        ("email:welcome", {"address": "a"}, 1, "ok"),
        ("hello", {"email": "a", "_v": 2}, 2, "ok"),
        ("email:welcome", {"email": 1, "locale": "en"}, 3, "undecodable"),
        ("welcome-email", {"address": "a"}, 1, "no-handler"),
        ("purge", {"days": 1}, 1, "ok"),
        ("purge", {}, 1, "undecodable"),
    ]:
        assert rule(judge, name, payload, version).verdict == verdict


CELERY = """
import celery
app = celery.Celery(include=["more"], backend="redis://localhost:1/2", set_as_current=False)
app.autodiscover_tasks(["shop"])
app.conf.broker_transport_options = {"global_keyprefix": "shop:", "visibility_timeout": 5}
app.conf.beat_schedule = {"night": {"task": "add", "schedule": 60, "args": [1]}}

class Order(BaseModel):
    n: int
    note: str = ""

@app.task(name="add", bind=True, autoretry_for=(Exception,))
def add(self, a: int, b: int): pass
@app.task(name="lax", pydantic=True, bind=True, autoretry_for=(OSError,))
def lax(self, order: Order | None, count: int = 0): pass
@app.task(name="strict", pydantic=True, pydantic_strict=True)
def strict(order: Order): pass
"""


def test_a_celery_app():
    write("", "shop/__init__.py")
    for name in ("more.py", "shop/tasks.py"):
        write("from app import app\n@app.task\ndef found(): pass", name)
    judge = build_checker(CELERY, "app:app")
    tasks = sys.modules["app"].app.tasks
    for name, args, verdict in [
        ("more.found", [], "ok"),
        ("shop.tasks.found", [], "ok"),
        ("add", [1, "x"], "ok"),
        ("add", [1], "undecodable"),
        ("lax", [{"n": "1"}, "x"], "ok"),
        ("lax", [None], "ok"),
        ("lax", [{"n": "x"}], "undecodable" if HAS_PYDANTIC else "ok"),
        ("lax", [{"n": 1, "remark": ""}], "lossy" if HAS_PYDANTIC else "ok"),
        ("strict", [{"n": "1"}], "undecodable" if HAS_PYDANTIC else "ok"),
    ]:
        assert rule(judge, name, Call(args, {})).verdict == verdict, (name, args)
        if verdict == "undecodable":
            with pytest.raises((TypeError, ValueError)):
                tasks[name](*args)
        else:
            tasks[name](*args)
    assert rule(judge, "add", Call([1], {}, result_at=0)) is OK
    assert rule(judge, "add", Call([1, 2], {}, result_at=0)).verdict == "undecodable"
    assert rule(judge, "strict", Call([], {}, result_at=0)) is OK
    recorded = rule(recorded_judge(judge), "strict", Call([{"n": 1}], {}))
    assert recorded.verdict == ("unchecked" if HAS_PYDANTIC else "ok")
    assert [(each.id, each.body) for each in judge.schedules()] == [("night", Call((1,), {}))]
    options = {"global_keyprefix": "shop:", "result_backend": "redis://localhost:1/2"}
    options["visibility_timeout"] = 5
    assert (judge.store_options("celery"), judge.store_options("rq")) == (options, {})


def test_a_dramatiq_broker():
    source = """
        import dramatiq
        from dramatiq.brokers.redis import RedisBroker
        mine = RedisBroker(port=1, dead_message_ttl=90_000)

        @dramatiq.actor(broker=mine)
        async def add(a, b): pass
        class Generic(dramatiq.GenericActor):
            class Meta:
                broker = mine
            def perform(self, to): pass

        @registry.payload("add")
        class Add(BaseModel):
            a: int
            b: int
    """
    judge = build_checker(source, "app:mine")
    assert rule(judge, "add", Call([1], {}, result_at=-1)) is OK
    assert rule(judge, "add", Call([1], {})).verdict == "undecodable"
    assert rule(judge, "add", None) is OK
    assert rule(judge, "Generic", Call(["a"], {})) is OK
    assert rule(judge, "Generic", Call([], {"x": 1})).verdict == "undecodable"
    assert judge.store_options("dramatiq") == {"dead_message_ttl": 90}
    both = load("app:mine", "app:registry")
    assert rule(both, "add", Call([1], {}, result_at=-1)) is OK
    assert rule(both, "add", Call(["1"], {}, result_at=-1)).verdict == "undecodable"


def test_a_list_of_names_settles_only_routing():
    lines = "\ufeffsend-email => Shop.Jobs+Send`1[[A, B]]\r\n\r\na => b => Shop.B\r\n"
    Path("jobs.manifest").write_bytes(lines.encode())
    judge = load("jobs.manifest")
    for name, verdict in {
        "send-email": "unchecked",
        "a => b": "unchecked",
        "a": "no-handler",
    }.items():
        assert rule(judge, name, {}).verdict == verdict
    for text, message in [("", "lists no wire names"), ("a => B\nnonsense", "line 2")]:
        Path("jobs.manifest").write_text(text)
        with pytest.raises(RegistryError, match=message):
            load("jobs.manifest")


ANSWERS_THE_PROBE = """
import sys, json, time
input()
print('{"verdict": "no-handler"}')
"""


def decoder(source, timeout=30, header=""):
    write(source, "decode.py", header=header)
    return closing(load(f"exec:{shlex.quote(sys.executable)} decode.py", timeout=timeout))


def test_the_decoder_in_the_manual_works_and_streams():
    with decoder(block_starting("registry.md", "python", "# decode.py")) as judge:
        cases = [
            ("send-email", 1, b'{"to": "%s"}' % (b"a" * 200), "ok"),
            ("send-email", 1, Call((), {"to": "a"}), "ok"),
            ("send-email", 1, Unreadable(Verdict.UNCHECKED, "encrypted", b'{"to": "a"}'), "ok"),
            ("send-email", 1, Unreadable(Verdict.UNCHECKED, "too large"), "unchecked"),
            ("send-email", None, b"\xff", "undecodable"),
            ("send-email", 2, "{}", "future-version"),
            ("gone", 1, "{}", "no-handler"),
        ] * 1000
        for _ in range(2):
            rulings = judge.check([Job.bare(n, v, body) for n, v, body, _ in cases])
            assert [each.verdict for each in rulings] == [case[3] for case in cases]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sys.exit(4)", "exit status 4"),
        ('input(); print(\'{"verdict": "ok"}\')', "ended before"),
        ("time.sleep(60)", "no answer"),
        ("for line in sys.stdin: print(line)", "not JSON with a verdict"),
        ('for line in sys.stdin: print(\'{"verdict": "fine"}\')', "not JSON with a verdict"),
        ('input(); print(\'{"verdict": "ok"}\\n\' * 3); input(); input()', "answers no job"),
    ],
)
def test_a_broken_decoder_is_never_ok(source, message):
    timeout = 1 if "sleep" in source else 30
    with (
        pytest.raises(RegistryError, match=message),
        decoder(source, timeout, ANSWERS_THE_PROBE) as judge,
    ):
        judge.check([Job.bare("a", 1, "{}")] * 2)


def test_a_celery_app_says_where_redbeat_keeps_its_schedules():
    source = """
        import celery
        app = celery.Celery(set_as_current=False)
        app.conf.redbeat_redis_url = "redis://127.0.0.1:1/3"
        app.conf.broker_transport_options = {"visibility_timeout": 60}
    """

    options = build_checker(source, "app:app").store_options("celery")

    assert options == {"redbeat_redis_url": "redis://127.0.0.1:1/3", "visibility_timeout": 60}


def test_a_hint_that_only_a_type_checker_knows_hides_nothing_else():
    # From Python 3.14 on, a hint is not evaluated until it is read.
    header = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    write("def send(to: str, user: User = None): pass", header=header)
    judge = load("app")

    assert "'to' is hinted string" in rule(judge, "app.send", {"to": 1, "user": 1}).note
    assert rule(judge, "app.send", {"user": 1}).verdict == "undecodable"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@jobctl.decodes\nclass Task: pass", "below the queue's own decorator"),
        ("@jobctl.extra_keywords\ndef send(**rest): pass", "Name the keywords"),
    ],
)
def test_a_misplaced_declaration_is_refused(source, message):
    with pytest.raises(RegistryError, match=message):
        build_checker(source, "app")
