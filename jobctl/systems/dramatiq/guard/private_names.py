"""Everything that the guard uses and Dramatiq does not document. `install` checks it all."""

import re
from functools import partial
from types import SimpleNamespace
from typing import Any

from dramatiq import Message, MessageProxy, Worker
from dramatiq.brokers.redis import RedisBroker

from jobctl.guards.startup_checks import PrivateNames

REDIS_ID = "redis_message_id"  # the option that holds a message's key in Redis

_names = partial(PrivateNames, "Dramatiq")


def private_names(broker: Any) -> list[PrivateNames]:
    """Return the private names that the guard needs on this broker. None is looked up in Redis."""
    names = [_names(lambda: MessageProxy(_sample_message()), ("_message", "_exception"))]
    if not isinstance(broker, RedisBroker):
        return names
    return [
        *names,
        _names("dramatiq.common", ("dq_name", "q_name")),
        _names(
            lambda: broker,
            ("broker_id", "namespace", "client", "heartbeat_timeout", "do_enqueue", "do_requeue"),
        ),
        _names(
            lambda: broker.consume("default"),
            ("queued_message_ids", "queue_name", "message_cache", "prefetch"),
        ),
        _names(lambda: Worker(broker), ("work_queue", "consumer_whitelist", "worker_timeout")),
        _names(lambda: _options_of_a_delayed_message(broker), (REDIS_ID, "eta")),
        # The parts of its keys, which the guard's own scripts write too.
        _names(lambda: _words_of_the_script(broker), ("__acks__", "__heartbeats__", "msgs", "XQ")),
    ]


def _sample_message() -> Message[Any]:
    return Message("default", "sample", (), {}, {})


def _options_of_a_delayed_message(broker: Any) -> SimpleNamespace:
    sample: Any = RedisBroker(client=broker.client, middleware=[])  # type: ignore[no-untyped-call]
    sample.do_enqueue = lambda *_: None
    return SimpleNamespace(**sample.enqueue(_sample_message(), delay=1).options)


def _words_of_the_script(broker: Any) -> SimpleNamespace:
    script = broker.scripts["dispatch"].script
    text = script.decode() if isinstance(script, bytes) else script
    return SimpleNamespace(**dict.fromkeys(re.findall(r"\w+", text)))
