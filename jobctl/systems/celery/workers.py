"""Asks the workers what they are running, as `celery inspect active` does."""

import base64
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from jobctl.backends.redis import text
from jobctl.backends.store import BlindSpot
from jobctl.errors import StoreError
from jobctl.formats.payload import load_json
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.messages import JSON, is_envelope, read_content
from jobctl.systems.celery.namespace import Namespace
from jobctl.values import counted

PATIENCE = 5.0  # seconds
_LATE_REPLIES_KEPT = 600


@dataclass
class Answers:
    # What each running task's worker says of it. A guard adds the whole `envelope`.
    running: list[dict[str, Any]] = field(default_factory=list)
    # Why more may be running.
    doubt: str | None = None

    def blind_spots(self) -> Iterator[BlindSpot]:
        if self.doubt:
            yield BlindSpot("running", self.doubt, "Try again, or add --ignore running.")
        unguarded = [each for each in self.running if "envelope" not in each]
        if untold := sum(bool(each.get("acknowledged")) for each in unguarded):
            what = (
                f"{counted(untold, 'task')} running without the guard, whose workers do not tell "
                "what is chained after them."
            )
            remedy = "If this name is never a step or a callback, add --ignore running."
            yield BlindSpot("running", what, remedy)


def ask_workers(space: Namespace) -> Answers:
    server = space.server
    if server.is_replica or server.nodes.is_cluster:
        return Answers(doubt="Workers can only be asked through the server that they use.")
    # Replies come through no exchange, so no binding is left behind, and late ones expire.
    route = f"jobctl-{uuid.uuid4()}.pidbox"
    inbox = space.prefix + route.encode()
    server.pipeline([("LPUSH", inbox, ""), ("EXPIRE", inbox, _LATE_REPLIES_KEPT)])
    asked = sum(server.call("PUBLISH", each, _question(route)) for each in _channels(space))
    deadline = time.monotonic() + PATIENCE
    while (replied := server.call("LLEN", inbox) - 1) < asked and time.monotonic() < deadline:
        time.sleep(0.02)
    answers, answered = Answers(), 0
    for tasks in _tasks_by_worker(server.call("LRANGE", inbox, 0, -2)):
        answered += 1
        answers.running += [each for each in tasks if isinstance(each, dict)]
    if replied >= asked:
        server.call("DEL", inbox)
    if answered < asked:
        answers.doubt = f"{asked - answered} of {counted(asked, 'worker')} did not answer."
    else:
        answers.doubt = _unasked(space, answered)
    return answers


def _channels(space: Namespace) -> Iterator[bytes]:
    database = space.server.nodes.first.endpoint.database
    for exchange in {b"celery.pidbox", *space.exchanges}:
        if exchange.endswith(b".pidbox") and not exchange.startswith(b"reply."):
            yield b"%b/%d.%b" % (space.prefix, database, exchange)


def _question(route: str) -> bytes:
    command = {
        "method": "active",
        "arguments": {"safe": True, "jobctl": True},
        "ticket": route,
        "reply_to": {"exchange": "", "routing_key": route},
    }
    properties = {
        "body_encoding": "base64",
        "delivery_tag": str(uuid.uuid4()),
        "delivery_info": {"exchange": "celery.pidbox", "routing_key": ""},
    }
    body = base64.b64encode(orjson.dumps(command)).decode()
    content = {"body": body, "content-type": JSON, "content-encoding": "utf-8"}
    return orjson.dumps({**content, "headers": {}, "properties": properties})


def _tasks_by_worker(replies: list[bytes]) -> Iterator[list[Any]]:
    for envelope in filter(is_envelope, map(load_json, replies)):
        yield from (each for each in mapping(read_content(envelope)).values() if type(each) is list)


def _unasked(space: Namespace, answered: int) -> str | None:
    """A worker that is shutting down, or has remote control off, shows only as a connection."""
    link = space.server.nodes.first
    try:
        lines = text(link.call("CLIENT", "LIST", "TYPE", "normal")).splitlines()
    except StoreError:  # hosted services remove CLIENT
        silence = "No worker answered, and without CLIENT LIST that does not show that none runs."
        return None if answered else silence
    clients = [dict(each.partition("=")[::2] for each in line.split()) for line in lines]
    here = str(link.endpoint.database)
    readers = sum(each.get("cmd") == "brpop" and each.get("db") == here for each in clients)
    if readers <= answered:
        return None
    return (
        f"{counted(answered, 'worker')} answered, but Redis shows {counted(readers, 'client')} "
        "reading queues: one may be shutting down, or have remote control turned off."
    )
