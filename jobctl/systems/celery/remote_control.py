"""Asks the workers about themselves through Celery's remote control, as `celery inspect` does."""

import base64
import math
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import orjson

from jobctl.formats.payload import load_json
from jobctl.formats.unicode import valid_unicode
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.inflight_records import INSPECT_COMMANDS, WORKER_ID_FIELD
from jobctl.systems.celery.job_format import JSON, is_envelope, read_content
from jobctl.systems.celery.keys import Namespace

PATIENCE = 5.0  # seconds
QUEUES = "active_queues"
ABOUT_WORKERS = ("stats", QUEUES, "registered")
ABOUT_TASKS = INSPECT_COMMANDS[1:]  # in the order that a task moves
_LATE_REPLIES_KEPT = 600
_WITH_OPTIONS = re.compile(r" \[\w+=.*\]$")


@dataclass
class Answers:
    """The workers' replies to one round of questions."""

    asked_at: datetime
    listeners: int
    unanswered: int = 0  # how many of them left a question open
    guarded_ids: set[str] = field(
        default_factory=set
    )  # the ids of those whose guard keeps a record
    # From the others, by question: each worker's name and its reply.
    replies: dict[str, list[tuple[str, Any]]] = field(default_factory=lambda: defaultdict(list))

    def tasks(self) -> dict[str, tuple[str, str, dict[str, Any]]]:
        """Return, by task id, its worker, the question that showed it and the worker's report."""
        return {
            valid_unicode(task["id"]): (node, question, task)
            for question in ABOUT_TASKS[1:]
            for node, reply in self.replies[question]
            for entry in as_list(reply)
            if "id" in (task := dict(mapping(mapping(entry).get("request", entry))))
        }

    def handlers(self) -> dict[str, frozenset[str]]:
        """Return the task names of each node. Where workers share a name, those that all have."""
        found: dict[str, frozenset[str]] = {}
        for node, reply in self.replies["registered"]:
            if type(reply) is list:
                names = frozenset(_WITH_OPTIONS.sub("", str(line)) for line in reply)
                found[node] = found.get(node, names) & names
        return found

    def rate_limited(self) -> set[str]:
        """Return the names whose tasks may wait in a worker where no question shows them."""
        lines = (str(line) for _, reply in self.replies[ABOUT_TASKS[0]] for line in as_list(reply))
        return {line.rpartition(" [")[0] for line in lines if "rate_limit=" in line}


def ask(space: Namespace, questions: Sequence[str]) -> Answers:
    """Broadcast inspect commands, and collect the replies for up to PATIENCE seconds."""
    server = space.server
    # Replies come through no exchange, so no binding is left behind, and late ones expire.
    route = f"jobctl-{uuid.uuid4()}.pidbox"
    inbox, asked_at = space.prefix + route.encode(), server.now()
    server.pipeline([("LPUSH", inbox, ""), ("EXPIRE", inbox, _LATE_REPLIES_KEPT)])
    sent = [("PUBLISH", to, _message(each, route)) for each in questions for to in _channels(space)]
    asked = sum(server.pipeline(sent))
    deadline = time.monotonic() + PATIENCE
    while (replied := server.call("LLEN", inbox) - 1) < asked and time.monotonic() < deadline:
        time.sleep(0.02)
    answers = Answers(asked_at, listeners=math.ceil(asked / len(questions)))
    numbers = dict.fromkeys(questions, 0)  # of replies to each question
    for envelope in filter(is_envelope, map(load_json, server.call("LRANGE", inbox, 0, -2))):
        question = str(mapping(envelope.get("headers")).get("ticket"))
        for node, reply in mapping(read_content(envelope)).items():
            if WORKER_ID_FIELD in mapping(reply):
                answers.guarded_ids.add(valid_unicode(reply[WORKER_ID_FIELD]))
            elif question not in numbers or "error" in mapping(reply):
                continue
            else:
                answers.replies[question].append((valid_unicode(node), reply))
            numbers[question] += 1
    if replied >= asked:
        server.call("DEL", inbox)
    answers.unanswered = max(0, answers.listeners - min(numbers.values()))
    return answers


def as_list(reply: object) -> list[Any]:
    """Return a reply that is a list, and an empty list for any other."""
    return reply if type(reply) is list else []


def _channels(space: Namespace) -> Iterator[bytes]:
    """Yield the pub/sub channels on which the workers listen."""
    database = space.server.nodes.first.endpoint.database
    for exchange in {b"celery.pidbox", *space.mailboxes}:
        yield b"%b/%d.%b" % (space.prefix, database, exchange)


def _message(question: str, route: str) -> bytes:
    """Return the Kombu message that asks a question, with `route` as its reply address."""
    command = {
        "method": question,
        "arguments": {"safe": True, "jobctl": True} if question in INSPECT_COMMANDS else {},
        "ticket": question,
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
