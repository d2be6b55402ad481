"""An application with the habits of real ones. $GUARDED decides whether it has the guard.

Each message names its scenario, and what happens to it is noted under that name.
"""

import functools
import json
import os
import time

import dramatiq
import pydantic
import redis
from dramatiq import Message, middleware
from dramatiq.brokers.redis import RedisBroker
from dramatiq.rate_limits.backends import RedisBackend as Barriers
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

import jobctl
from jobctl.guards.dramatiq import install

notes = redis.Redis.from_url(os.environ["NOTES_URL"])
registry = jobctl.Registry()
QUICK = {"min_backoff": 1, "max_backoff": 2}
SCENARIOS = {}


def note(scenario, *what):
    return notes.rpush(scenario, json.dumps(what, default=repr))


def own(message):
    return message.options.get("scenario")


class Session:
    def __repr__(self):
        return "session"


class Observer(middleware.Middleware):
    """Notes each hook, and fails in the one that a message names."""

    def after_enqueue(self, broker, message, delay):
        self.passes("after_enqueue", message)

    def passes(self, hook, message):
        if message.options.get("observed"):
            note(own(message), hook, message.failed if "nack" in hook else None)
        if message.options.get("fails_in") == hook:
            raise OSError("a passing error")


def observing(hook):
    return lambda self, broker, message, *_, **__: self.passes(hook, message)


HOOKS = ["before_enqueue", "before_process_message", "after_process_message", "after_skip_message"]
for hook in (*HOOKS, "before_ack", "after_ack", "before_nack", "after_nack"):
    setattr(Observer, hook, observing(hook))


class Meddler(middleware.Middleware):
    """Does to the arguments what the message's option `meddle` lists."""

    def before_enqueue(self, broker, message, delay):
        meddle = message.options.get("meddle", ())
        if "tenant" in meddle:
            message.kwargs["tenant"] = "acme"
        if "seal" in meddle:
            sealed = json.dumps(message.kwargs)
            message.kwargs.clear()
            message.kwargs["sealed"] = sealed

    def before_process_message(self, broker, message):
        meddle = message.options.get("meddle", ())
        if "seal" in meddle:
            message.kwargs.update(json.loads(message.kwargs.pop("sealed")))
        if "tenant" in meddle:
            note(own(message), "tenant", message.kwargs.pop("tenant"))
        if "inject" in meddle:
            message.kwargs["session"] = Session()
        if "prepend" in meddle:
            message.args = (Session(), *message.args)
        if "convert" in meddle:
            message.kwargs["cents"] = Session()
        if "replace" in meddle:
            message._message = message.copy(kwargs={**message.kwargs, "session": Session()})
        if "fail" in meddle:
            message.fail()
        if "skip" in meddle:
            raise middleware.SkipMessage

    def after_process_message(self, broker, message, **outcome):
        meddle = message.options.get("meddle", ())
        if "inject" in meddle:
            del message.kwargs["session"]
        if "again" in meddle:
            broker.enqueue(message.copy(kwargs={**message.kwargs, "n": 2}, options={"meddle": []}))


pool = redis.BlockingConnectionPool.from_url(
    os.environ["BROKER_URL"], max_connections=1, timeout=None, client_name=f"app-{os.getpid()}"
)
client = redis.Redis(connection_pool=pool)
backend = RedisBackend(client=client)
broker = RedisBroker(
    client=client,
    middleware=[
        Observer(),
        middleware.AgeLimit(),
        middleware.TimeLimit(interval=50),
        middleware.ShutdownNotifications(),
        middleware.Callbacks(),
        middleware.Pipelines(),
        middleware.Retries(max_retries=1, **QUICK),
        middleware.CurrentMessage(),
        middleware.GroupCallbacks(Barriers(client=client)),
    ],
)
dramatiq.set_broker(broker)
if os.environ["GUARDED"]:
    install(broker, registry)
broker.add_middleware(Meddler())
broker.add_middleware(Results(backend=backend))
if HAS_ASYNC := not os.environ["GEVENT"]:
    broker.add_middleware(middleware.AsyncIO())


class Charge(pydantic.BaseModel):
    cents: int


def contract(name, **options):
    registry.payload(name, version=2, **options)(type(name, (Charge,), {}))

    @registry.upcaster(name, 1)
    def _(old):
        if old["euros"] == 13 and notes.set("the upcaster has failed", 1, nx=True):
            raise OSError("a passing error")
        return {"cents": old["euros"] * 100}


def ran(*args, **kwargs):
    message = middleware.CurrentMessage.get_current_message()
    note(own(message), "ran", args, kwargs, message.options.get("retries", 0))


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def renaming(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(Session(), *args, to=kwargs["address"])

    return wrapper


class SupplyingActor(dramatiq.Actor):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, session=Session(), **kwargs)


@dramatiq.actor(store_results=True)
def anything(*args, **kwargs):
    metrics_registry = b"{}".decode()
    ran(*args, **kwargs)
    return metrics_registry


@dramatiq.actor
def narrow(to):
    ran(to)


@dramatiq.actor
def charge(cents):
    ran(cents)


@dramatiq.actor
def charge_in(session, cents):
    ran(session, cents)


@dramatiq.actor
def charge_maybe_in(cents, session=None):
    ran(session, cents)


@dramatiq.actor
def decodes_for_itself(**kwargs):
    ran(registry.decode("decodes_for_itself", kwargs).cents)


@dramatiq.actor(store_results=True)
def failing(cents):
    ran(cents)
    raise KeyError(cents)


@dramatiq.actor
def failing_in(cents, session):
    failing(cents)


@dramatiq.actor(retry_when=lambda retries, error: retries < 2)
def judged():
    ran()
    raise TypeError("judged() is at fault itself")


@dramatiq.actor(throws=KeyError)
def expected():
    ran()
    raise KeyError


@dramatiq.actor
def asks_again():
    ran()
    raise dramatiq.Retry(delay=1)


@dramatiq.actor(time_limit=1000, max_retries=0)
def endless():
    while True:
        time.sleep(0.01)


@dramatiq.actor
def callback(message, outcome):
    note(message["options"]["scenario"], "callback", message["kwargs"], outcome)


@dramatiq.actor(max_retries=0)
def failing_callback(message, outcome):
    callback(message, outcome)
    raise OSError("a passing error")


@dramatiq.actor
def sends_on(cents):
    charge.send_with_options(kwargs={"cents": cents}, scenario="an actor sends")


@dramatiq.actor
@renaming
def decorated(session, to):
    ran(session, to)


@dramatiq.actor
@passing_on
def wrapped(to):
    ran(to)


@dramatiq.actor(actor_class=SupplyingActor)
def of_a_class(cents, session):
    ran(session, cents)


@dramatiq.actor
async def awaited(cents):
    ran(cents)


class Generic(dramatiq.GenericActor):
    def perform(self, cents):
        ran(cents)


contract("charge", aliases=["old_charge"])
for name in ("charge_in", "charge_maybe_in", "decodes_for_itself", "failing", "sends_on"):
    contract(name)
for name in ("failing_in", "of_a_class", "awaited", "Generic"):
    contract(name)


def add(scenario, name, *args, options=(), **kwargs):
    options = {"scenario": scenario, **dict(options)}
    SCENARIOS[scenario] = message = Message("default", name, args, kwargs, options)
    return message


def step(scenario, name, **kwargs):
    return Message("default", name, (), kwargs, {"scenario": scenario}).asdict()


OLD, OBSERVED = {"payload_version": 1}, {"observed": True}
CALLBACKS = {"on_success": "callback", "on_failure": "callback"}

add("plain", "anything", 1, [2], options=OBSERVED | CALLBACKS, a={"b": None})
add("a keyword of its own named _v", "anything", _v=1)
add("a contract", "charge", options=OBSERVED | CALLBACKS, cents=5)
add("positional", "charge", 5)
add("delayed", "charge", options={"delay": 50}, cents=5)
add("retries", "failing", options=CALLBACKS | {"on_retry_exhausted": "callback"}, cents=5)
add("retry_when", "judged")
add("throws", "expected", options=OBSERVED | CALLBACKS)
add("Retry", "asks_again")
add("a time limit", "endless", options={"on_failure": "callback"})
add("a callback fails", "charge", options={"on_success": "failing_callback"}, cents=5)
add("an actor sends", "sends_on", cents=5)
add("a decorator", "decorated", address="a")
add("an actor class", "of_a_class", cents=5)
add("a generic actor", "Generic", cents=5)
add("a pipeline", "anything", options={"pipe_target": step("a pipeline", "narrow")})
add("a broken pipeline", "expected", options={"pipe_target": step("a broken pipeline", "narrow")})
SCENARIOS["too old"] = add("too old", "anything", options=OBSERVED | {"max_age": 1}).copy(
    message_timestamp=1
)
SCENARIOS["a foreign producer"] = add("a foreign producer", "narrow", "a").copy(
    message_id=7, message_timestamp=None
)
for hook in (*HOOKS, "after_enqueue", "after_ack"):
    add(f"an error in {hook}", "charge", options=OBSERVED | {"fails_in": hook}, cents=5)
for meddle in ("tenant", "seal", "convert", "fail", "skip"):
    add(f"middleware: {meddle}", "charge", options=OBSERVED | {"meddle": [meddle]}, cents=5)
for meddle in ("inject", "replace"):
    add(f"middleware: {meddle}", "charge_in", options={"meddle": [meddle]}, cents=5)
add("middleware: inject, retried", "failing_in", options={"meddle": ["inject"]}, cents=5)
add("middleware: prepend", "charge_in", 5, options={"meddle": ["prepend"]})
add("middleware, with no contract", "narrow", options={"meddle": ["tenant", "seal"]}, to="a")
if HAS_ASYNC:
    add("async", "awaited", cents=5)
    add("old, async", "awaited", options=OLD, euros=5)

add("old", "charge", options=OLD, euros=5)
add("old, retried", "failing", options=OLD, euros=5)
add("old, decoded by its actor", "decodes_for_itself", options=OLD, euros=5)
add("old, sealed", "charge", options=OLD | {"meddle": ["seal"]}, euros=5)
add("old, injected", "charge_maybe_in", options=OLD | {"meddle": ["tenant", "inject"]}, euros=5)
add("old, injected, retried", "failing_in", options=OLD | {"meddle": ["inject"]}, euros=5)
add("old, sent again by middleware", "charge", options=OLD | {"meddle": ["again"]}, euros=5)
add("the upcaster fails once", "charge", options=OLD, euros=13)
add("an alias", "old_charge", cents=5)
add("no actor", "gone")
add("a renamed keyword", "narrow", options=CALLBACKS, address="a")
add("a renamed keyword behind a decorator", "wrapped", address="a")
add("invalid", "charge", cents="five")


def send_all():
    for scenario, message in SCENARIOS.items():
        try:
            broker.enqueue(message, delay=message.options.get("delay"))
        except jobctl.Undecodable:
            note(scenario, "refused")
    group = dramatiq.group([anything.message_with_options(scenario="a group") for _ in range(2)])
    group.add_completion_callback(charge.message_with_options(args=(5,), scenario="a group"))
    group.run()
