"""What ordinary Celery applications do. As a program, it sends the jobs and prints what it saw.

The first word of a task's id is its scenario.
"""

import functools
import gc
import json
import os
import re
import signal
import threading
import time
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import celery
import pydantic
import redis
from celery import chord, group, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request

import jobctl

BROKER, POOL = os.environ["SHOP_BROKER"], os.environ["SHOP_POOL"]
LOG = Path("events.log")

app = celery.Celery("shop", broker=BROKER, backend=os.environ["SHOP_RESULTS"])
app.conf.update(
    # With one connection for many threads, an older worker hangs even without the guard.
    broker_pool_limit=10 if POOL in ("threads", "gevent") and __name__ != "__main__" else 1,
    task_routes={"routed*": {"queue": "mail", "headers": {"team": "mail"}}},
    result_chord_retry_interval=0.1,
)
registry = jobctl.Registry()
if os.environ["SHOP_GUARDED"]:
    from jobctl.guards.celery import install

    install(app, registry)


@registry.payload("pay", version=2, aliases=["old.pay"])
class Pay(pydantic.BaseModel):
    cents: int


@registry.upcaster("pay", 1)
def _(old):
    return {"cents": old["cents"] * 100}


for name in ("routed.typed", "tenanted"):
    registry.payload(name)(pydantic.create_model("Count", n=(int, ...)))


def record(task_id, *event):
    with LOG.open("a") as log:
        log.write(json.dumps([task_id, *event], default=repr) + "\n")


def ran(*seen):
    request = celery.current_task.request
    record(request.id, "ran", request.retries, *seen)


def is_first(mark):
    try:
        Path(mark).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@signals.before_task_publish.connect
def add_trace(body, headers, **_):
    if headers["id"].startswith("trace"):
        body[1]["trace"] = "t1"
    if headers["id"].startswith("broken-signals"):
        raise OSError("before_task_publish")


@signals.task_received.connect
def redact(request, **_):
    request.kwargs.pop("password", None)  # which only the main process loses


@signals.task_postrun.connect
def after(task_id, state, **_):
    record(task_id, "postrun", state)


@signals.task_failure.connect
def failed(task_id, exception, **_):
    record(task_id, "task_failure", type(exception).__name__)


@signals.task_retry.connect
def retried(request, **_):
    record(request.id, "task_retry")


@signals.task_revoked.connect
def revoked(request, expired, **_):
    record(request.id, "task_revoked", expired)


@signals.task_unknown.connect
def unknown(id, **_):
    record(id, "task_unknown")


@app.task(name="echo")
def echo(*args, **kwargs):
    ran(args, kwargs)
    return len(args)


def show_request(self, n):
    request = self.request
    delivery = [request.delivery_info[key] for key in ("routing_key", "priority")]
    ran(n, request.headers, delivery, request.expires, request.timelimit)


for name in ("request", "routed.plain"):
    app.task(name=name, bind=True)(show_request)


@app.task(name="routed.typed", bind=True)
def routed(self, n):
    ran(n, self.request.headers.get("team"), self.request.delivery_info["routing_key"])


def end(self, how):
    ran(how)
    if how == "retry":
        raise self.retry(countdown=0, max_retries=2)
    if how == "retry-then-raise" and not self.request.retries:
        self.retry(countdown=0, throw=False)
        raise KeyError(how)
    if how == "retry-otherwise":
        raise self.retry(kwargs={"how": "succeed"}, args=(), countdown=0)
    if how == "requeue" and is_first(self.request.id):
        raise Reject("later", requeue=True)
    if how == "die" and is_first(self.request.id):
        time.sleep(0.5)  # or the pool may not have read its acceptance, and would run it again
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang" and is_first(self.request.id):
        time.sleep(300)
    if how == "unstorable":
        return object()
    if how == "other-app":
        celery.Celery("other", broker=BROKER)  # which becomes the current one
    if error := {"raise": TypeError(how), "ignore": Ignore(), "reject": Reject("no")}.get(how):
        raise error
    return None


app.task(name="early", bind=True)(end)
app.task(name="late", bind=True, acks_late=True)(end)
app.task(name="insistent", bind=True, acks_late=True, reject_on_worker_lost=True)(end)
app.task(name="unacking", bind=True, acks_late=True, acks_on_failure_or_timeout=False)(end)


@app.task(name="soft", soft_time_limit=1)
def soft():
    try:
        time.sleep(300)
    except SoftTimeLimitExceeded:
        ran("cleaned up")


@app.task(name="flaky", autoretry_for=(Exception,), retry_kwargs={"countdown": 0}, max_retries=2)
def flaky(failures, seen):
    ran(seen)
    seen.append("changed in place")
    if flaky.request.retries < failures:
        raise OSError("passing")


@app.task(name="hooked", autoretry_for=(Exception,), retry_kwargs={"countdown": 0}, typing=False)
def hooked(n, user):
    ran(n, user)


@app.task(name="tenanted")
def tenanted(n):
    ran(n)


def take_trace(task_id, kwargs, **_):
    record(task_id, "prerun", kwargs.pop("trace", None))
    if task_id.startswith("broken-signals"):
        raise OSError("task_prerun")


def add_user(kwargs, **_):
    kwargs.setdefault("user", "ann")


signals.task_prerun.connect(add_user, sender=app.tasks["hooked"])
for name in ("hooked", "tenanted"):
    signals.task_prerun.connect(take_trace, sender=app.tasks[name])


class OwnRequest(Request):
    def on_failure(self, exc_info, *args, **options):
        record(self.id, "Request.on_failure")
        super().on_failure(exc_info, *args, **options)


class Hooks(celery.Task):
    Request = OwnRequest
    typing = False

    def before_start(self, task_id, args, kwargs):
        if kwargs.pop("fail_in", None) == "before_start":
            raise OSError("before_start")

    def __call__(self, *args, **kwargs):
        try:
            return self.run("db", *args, **kwargs)
        finally:
            record(self.request.id, "closed")

    def on_success(self, result, task_id, args, kwargs):
        record(task_id, "on_success", args, kwargs)

    def on_failure(self, error, task_id, args, kwargs, einfo):
        record(task_id, "on_failure", type(error).__name__, args, kwargs)


@app.task(name="based", base=Hooks, bind=True)
def based(self, db, n):
    ran(db, n)
    if n == "calls itself wrongly":
        self.run(db, wrong=1)


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, dry_run=False, **kwargs):
        result = function(*args, session="s", **kwargs)
        return len(result) if dry_run else result

    return wrapper


@app.task(name="decorated", typing=False)
@with_session
def decorated(n, session):
    ran(n, session)


@app.task(name="errback")
def errback(request, error, trace):
    record(request.id, "errback", type(error).__name__)


@app.task(name="sent_errback")
def sent_errback(task_id):
    """With one parameter, an errback is sent as a job and not called."""
    ran(task_id)


@app.task(name="calls_back", bind=True)
def calls_back(self, then):
    ran(then)
    app.signature(then).delay()


@app.task(name="replaced", bind=True)
def replaced(self):
    raise self.replace(echo.s("instead"))


@app.task(name="fans_out", acks_late=True, bind=True, ignore_result=True)
def fans_out(self):
    echo.apply_async(task_id=f"{self.request.id} child", ignore_result=True)


@app.task(name="pay")
def pay(cents):
    ran(cents)


def job(task_id, name, *args, **kwargs):
    return app.signature(name, args, kwargs, task_id=task_id)


def send_all():
    later = datetime(2099, 1, 1, tzinfo=UTC)
    ends = ["succeed", "raise", "retry", "retry-then-raise", "retry-otherwise", "requeue"]
    ends += ["ignore", "reject", "unstorable"]
    jobs = [
        *(job(f"{name}-{how}", name, how) for name in ("early", "late") for how in ends),
        job("unacking-raise", "unacking", "raise"),
        job("values", "echo", Decimal("1.5"), later, b"\xff", (1, 2), _v=1, password="p"),
        job("compressed", "echo", 1).set(compression="zlib"),
        job("countdown", "echo").set(countdown=0.2),
        job("expired", "echo").set(expires=-1),
        job("options", "request", 1).set(
            headers={"a": 1}, priority=6, expires=later, time_limit=99
        ),
        job("routes", "routed.plain", 1),
        job("routes-with-a-contract", "routed.typed", 1),
        job("autoretry", "flaky", 2, []),
        job("autoretry-exhausted", "flaky", 9, []),
        job("trace", "hooked", n=1),
        job("trace-with-a-contract", "tenanted", n=1),
        job("broken-signals", "hooked", n=1),
        job("base", "based", n=1, fail_in="nothing"),
        job("base-fails", "based", n=1, fail_in="before_start"),
        job("base-calls-itself", "based", n="calls itself wrongly"),
        job("decorator", "decorated", 1),
        job("decorator-fails-afterwards", "decorated", 1, dry_run=True),
        job("link", "echo", password="p").set(link=job("link next", "echo", "more")),
        job("errback", "early", "raise").set(
            link_error=[errback.s(), job("errback sent", "sent_errback")]
        ),
        job("chain", "echo") | job("chain 2", "flaky", []) | job("chain 3", "echo", password="p"),
        job("broken-chain", "early", "raise") | job("broken-chain 2", "echo"),
        chord([job(f"chord {n}", "echo", *[0] * n) for n in range(3)], job("chord body", "echo")),
        group(job(f"group {n}", "echo", n) for n in range(3)),
        job("passed-signature", "calls_back", job("passed-signature then", "echo")),
        job("replace", "replaced") | job("replace next", "echo"),
        *(job(f"burst {n}", "fans_out") for n in range(30)),
    ]
    if POOL == "prefork":
        jobs.append(job("soft-limit", "soft"))
    for each in jobs:
        each.delay()

    old = celery.Celery(broker=BROKER, set_as_current=False)
    old.send_task("removed", task_id="removed")
    old.send_task("pay", [5], task_id="old-version")
    old.send_task("old.pay", [5], task_id="old-name")
    for name in ("early", "hooked", "based", "decorated"):
        old.send_task(
            name, kwargs={"renamed": 1}, task_id=f"renamed-{name}", link_error=errback.s()
        )
    old.close()
    for each in (job("misfit", "early", wrong=1), job("invalid", "pay", "five")):
        try:
            each.delay()
        except (TypeError, jobctl.Undecodable) as error:
            record(each.id, "refused", type(error).__name__)


@functools.cache
def control_connection():
    """Asking takes two connections, and the application's pool has one."""
    return app.connection_for_write()


def await_quiet(client):
    """Until nothing waits or runs, and nothing has happened since the same was last seen."""
    ask = app.control.inspect(["worker@test"], timeout=2, connection=control_connection())
    sizes = []
    while len(sizes) < 3 or len(set(sizes[-3:])) > 1:
        is_busy = any(answer != {"worker@test": []} for answer in (ask.active(), ask.reserved()))
        is_busy = is_busy or client.exists("celery", "celery\x06\x166", "mail", "unacked")
        sizes = [] if is_busy else [*sizes, LOG.stat().st_size]
        time.sleep(0.1)


def whose_connections(client, monitor):
    """A guard's has sent EVAL, which Kombu never does. Its last command can be any."""
    database = BROKER.rpartition("/")[2]
    # The server is shared with earlier tests, which may have left connections open.
    newest_of_others = int(os.environ["SHOP_CONNECTIONS_AFTER"])
    own = [each for each in client.client_list() if int(each["id"]) > newest_of_others]
    ports = [each["addr"].rpartition(":")[2] for each in own if each["db"] == database]
    client.echo("counted" + database)
    of_guards = set()
    # The raw lines, since redis-py 4.6 misreads one that holds a script.
    while f'"ECHO" "counted{database}"' not in (line := str(monitor.connection.read_response())):
        of_guards.update(re.findall(r':(\d+)] "EVAL"', line))
    return ["guard" if port in of_guards else "app" for port in ports]


def send_the_first_jobs(client):
    senders = [threading.Thread(target=job(f"threads {n}", "echo").delay) for n in range(10)]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    await_quiet(client)
    job("first", "fans_out").delay()
    # An answer that is sent while the job sends its own would take a second connection.
    while '["first", "postrun"' not in LOG.read_text():
        time.sleep(0.05)
    await_quiet(client)


def observe():
    client = redis.Redis.from_url(BROKER)
    LOG.touch()
    while not app.control.ping(["worker@test"], timeout=1, connection=control_connection()):
        pass
    with client.monitor() as monitor:
        send_the_first_jobs(client)
        connections = whose_connections(client, monitor)
    send_all()
    await_quiet(client)
    # One at a time: what the pool makes of two deaths at once depends on their order.
    fatal = [job(f"{name}-die", name, "die") for name in ("early", "late", "insistent")]
    fatal += [job(f"{name}-hang", name, "hang").set(time_limit=2) for name in ("late", "unacking")]
    for each in fatal if POOL == "prefork" else ():
        each.delay()
        while f'["{each.id}", "ran"' not in LOG.read_text():
            time.sleep(0.05)
        await_quiet(client)
    job("other-app", "early", "other-app").delay()
    await_quiet(client)
    job("other-app afterwards", "echo").delay()
    await_quiet(client)

    seen = defaultdict(list)
    events = [json.loads(line) for line in LOG.read_text().splitlines()]
    events += [[each, "result", app.AsyncResult(each).state] for each in {e[0] for e in events}]
    for task_id, *event in sorted(events, key=json.dumps):
        scenario, _, part = task_id.partition(" ")
        seen[scenario].append([part, *event] if part else event)
    print(json.dumps({**seen, "connections": connections}))


if __name__ == "__main__":
    gc.disable()  # a result that is collected inside redis-py 5.3's pool deadlocks on its lock
    observe()
