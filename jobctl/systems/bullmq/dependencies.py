"""Keeps flows, deduplication ids and job schedulers true as a job moves.

The same reads serve the plan and the write, which goes ahead only while their replies hold.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, RedisServer, Write, expect
from jobctl.model import Action, Edit, SkipReason
from jobctl.systems.bullmq.keys import FAILED, PARENTS, Entry
from jobctl.systems.bullmq.reader import Ties


class Refusal(NamedTuple):
    skip: SkipReason
    why: str


_LATEST = 2**53  # milliseconds; Redis would refuse an absurd time halfway through the write
TWIN = Refusal(SkipReason.CONFLICT, "another job holds its deduplication id")
_PROTECTIONS = {
    "children": "it has unfinished or failed children; requeue those first, and let them finish",
    "parent": "its parent has gone ahead without it; requeue it once the parent has ended",
    "flow": "its flow would go on without it, or never end; remove the flow in BullMQ",
    "follow-up": "a deduplicated job is to follow it, and would be lost",
    "scheduler": "it is its job scheduler's next run; remove the scheduler in BullMQ",
}


def settle(
    server: RedisServer, jobs: Sequence[tuple[Entry, Ties]], edit: Edit
) -> list[Write | Refusal]:
    """For each job, what its ties add to its write, or why they forbid it."""
    questions = [_questions(*each, edit) for each in jobs]
    replies = iter(server.pipeline([read for each in questions for read in each.values()]))
    settled: list[Write | Refusal] = []
    for (entry, ties), asked in zip(jobs, questions, strict=True):
        facts = {name: next(replies) for name in asked}
        decide = _removal if edit.to is Action.DELETE else _revival
        if isinstance(commands := decide(entry, ties, facts), Refusal):
            settled.append(commands)
            continue
        checks = []
        for name, reply in facts.items():
            is_claim = name == "holder" and edit.to is not Action.DELETE
            skip = SkipReason.CONFLICT if is_claim else SkipReason.CHANGED
            checks.append(expect(b"" if reply is None else reply, *asked[name], otherwise=skip))
        settled.append(Write(checks, commands))
    return settled


def _questions(entry: Entry, ties: Ties, edit: Edit) -> dict[str, Command]:
    asked: dict[str, Command] = {}
    base, key, parent = entry.base, entry.key, ties.parent
    if edit.to is Action.DELETE:
        asked["children"] = ("EXISTS", key + b":dependencies")
        if parent:
            asked["awaited"] = ("SISMEMBER", parent + b":dependencies", key)
            asked["fatal"] = ("ZSCORE", parent + b":unsuccessful", key)
        if ties.scheduler:
            asked["next run"] = ("ZSCORE", base + b"repeat", ties.scheduler)
        if ties.deduplication:
            asked["holder"] = ("GET", base + b"de:" + ties.deduplication)
            asked["follow-up"] = ("EXISTS", base + b"dn:" + ties.deduplication)
    elif edit.to is Action.RESTORE:
        if ties.deduplication and entry.place != FAILED:
            asked["holder"] = ("GET", base + b"de:" + ties.deduplication)
    elif edit.to is Action.QUEUE and not edit.takes_back:
        asked["children"] = ("EXISTS", key + b":dependencies", key + b":unsuccessful")
        if ties.deduplication:
            asked["holder"] = ("GET", base + b"de:" + ties.deduplication)
        if parent:
            queue, _, member = parent.rpartition(b":")
            asked["fatal"] = ("ZSCORE", parent + b":unsuccessful", key)
            asked["ignored"] = ("HEXISTS", parent + b":failed", key)
            asked["parent waits"] = ("ZSCORE", queue + b":" + PARENTS, member)
            asked["parent ended"] = ("HEXISTS", parent, "finishedOn")
    return asked


def _revival(entry: Entry, ties: Ties, facts: dict[str, Any]) -> list[Command] | Refusal:
    commands: list[Command] = []
    if facts.get("children"):
        return _protected("children")
    if ties.parent and (facts.get("fatal") or facts.get("ignored")):
        # A parent that gains a dependency now would run, and then be unable to complete.
        if not (facts["parent waits"] or facts["parent ended"]):
            return _protected("parent")
        commands += [
            ("ZREM", ties.parent + b":unsuccessful", entry.key),
            ("HDEL", ties.parent + b":failed", entry.key),
            ("SADD", ties.parent + b":dependencies", entry.key),
        ]
    if ties.deduplication and "holder" in facts:
        if facts["holder"] not in (None, entry.member):
            return TWIN
        claim = ("SET", entry.base + b"de:" + ties.deduplication, entry.member)
        if not (facts["holder"] or ties.throttled_until):
            commands.append(claim)
        elif not facts["holder"] and ties.throttled_until > time.time() * 1000:
            commands.append((*claim, "PXAT", min(ties.throttled_until, _LATEST)))
    return commands


def _removal(entry: Entry, ties: Ties, facts: dict[str, Any]) -> list[Command] | Refusal:
    if entry.place == PARENTS or any(map(facts.get, ("children", "awaited", "fatal"))):
        return _protected("flow")
    if facts.get("next run") and entry.member.endswith(b":%d" % float(facts["next run"])):
        return _protected("scheduler")
    if not (ties.deduplication and facts["holder"] == entry.member):
        return []
    if facts["follow-up"]:
        return _protected("follow-up")
    return [("DEL", entry.base + b"de:" + ties.deduplication)]


def _protected(by: str) -> Refusal:
    return Refusal(SkipReason.PROTECTED, _PROTECTIONS[by])
