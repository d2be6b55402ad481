"""Keeps flows, deduplication ids and job schedulers consistent when a job is changed.

Each change has a function that lists its reads, and one that decides from their replies. The write
repeats those reads as checks, so it goes ahead only while the replies still hold.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, RedisServer, Write, expect
from jobctl.model import Skip, SkipReason, needs_cascade, needs_schedules
from jobctl.systems.bullmq.job_format import SCHEDULER, JobDetails, JobLinks
from jobctl.systems.bullmq.keys import FAILED, PARENTS, JobLocation

_LATEST = 2**53  # milliseconds; Redis would refuse an absurd time halfway through the write
DUPLICATE = Skip(SkipReason.CONFLICT, "another job holds its deduplication id")
_HAS_CHILDREN = Skip(
    SkipReason.PROTECTED,
    "it has unfinished or failed children",
    "Requeue those first, and let them finish. `{jobctl} show ID` lists them.",
)
_PARENT_WENT_ON = Skip(
    SkipReason.PROTECTED,
    "its parent has gone ahead without it",
    "Run this again once the parent has ended.",
)
_HAS_FOLLOW_UP = Skip(
    SkipReason.PROTECTED,
    "a deduplicated job is to follow it, and would be lost",
    "Let it end, with `{jobctl} requeue --stalled` if it is stalled. The other job is made then.",
)
_IN_FLOW = needs_cascade("its flow would go on without it, or never end")
_IS_NEXT_RUN = needs_schedules("it is its job scheduler's next run")


class LinkRules(NamedTuple):
    """How one kind of change treats a job's links."""

    reads: Callable[[JobLocation, JobLinks], dict[str, Command]]
    decide: Callable[[JobLocation, JobLinks, dict[str, Any]], list[Command] | Skip]
    # The skip for a job whose deduplication id changes hands before the write.
    on_new_holder: SkipReason


def plan_links(
    server: RedisServer, jobs: Mapping[str, JobDetails], rules: LinkRules
) -> dict[str, Write | Skip]:
    """Return, by job id, the checks and commands that its links add to a write, or its skip."""
    reads = {job_id: rules.reads(*details) for job_id, details in jobs.items()}
    replies = iter(server.pipeline([read for each in reads.values() for read in each.values()]))
    planned: dict[str, Write | Skip] = {}
    for job_id, (location, links) in jobs.items():
        facts = {name: next(replies) for name in reads[job_id]}
        if isinstance(commands := rules.decide(location, links, facts), Skip):
            planned[job_id] = commands
            continue
        checks = []
        for name, reply in facts.items():
            skip = rules.on_new_holder if name == "holder" else SkipReason.CHANGED
            expected = b"" if reply is None else reply
            checks.append(expect(expected, *reads[job_id][name], otherwise=skip))
        planned[job_id] = Write(checks, commands)
    return planned


def is_claim(command: Command) -> bool:
    """Return whether a command takes a deduplication id."""
    return command[0] == "SET" and isinstance(command[1], bytes) and b":de:" in command[1]


def _discard_reads(location: JobLocation, links: JobLinks) -> dict[str, Command]:
    base, key = location.base, location.key
    reads: dict[str, Command] = {}
    if not links.in_bundle:
        reads["children"] = ("EXISTS", key + b":dependencies")
    if links.parent and not links.in_bundle:
        reads["awaited"] = ("SISMEMBER", links.parent + b":dependencies", key)
        reads["fatal"] = ("ZSCORE", links.parent + b":unsuccessful", key)
    if links.scheduler and not (links.in_bundle and links.in_bundle.needs == SCHEDULER):
        reads["next run"] = ("ZSCORE", base + b"repeat", links.scheduler)
    if links.deduplication:
        reads["holder"] = ("GET", base + b"de:" + links.deduplication)
        reads["follow-up"] = ("EXISTS", base + b"dn:" + links.deduplication)
    return reads


def _restore_reads(location: JobLocation, links: JobLinks) -> dict[str, Command]:
    if links.deduplication and location.state_key != FAILED:
        return {"holder": ("GET", location.base + b"de:" + links.deduplication)}
    return {}


def _requeue_reads(location: JobLocation, links: JobLinks) -> dict[str, Command]:
    key, parent = location.key, links.parent
    reads: dict[str, Command] = {}
    reads["children"] = ("EXISTS", key + b":dependencies", key + b":unsuccessful")
    if links.deduplication:
        reads["holder"] = ("GET", location.base + b"de:" + links.deduplication)
    if parent:
        queue, _, member = parent.rpartition(b":")
        reads["fatal"] = ("ZSCORE", parent + b":unsuccessful", key)
        reads["ignored"] = ("HEXISTS", parent + b":failed", key)
        reads["parent waits"] = ("ZSCORE", queue + b":" + PARENTS, member)
        reads["parent ended"] = ("HEXISTS", parent, "finishedOn")
    return reads


def _relink(location: JobLocation, links: JobLinks, facts: dict[str, Any]) -> list[Command] | Skip:
    """Return the commands that give a returning job back its parent and deduplication id."""
    commands: list[Command] = []
    if facts.get("children"):
        return _HAS_CHILDREN
    if links.parent and (facts.get("fatal") or facts.get("ignored")):
        # A parent that gains a dependency now would run, and then be unable to complete.
        if not (facts["parent waits"] or facts["parent ended"]):
            return _PARENT_WENT_ON
        commands += [
            ("ZREM", links.parent + b":unsuccessful", location.key),
            ("HDEL", links.parent + b":failed", location.key),
            ("SADD", links.parent + b":dependencies", location.key),
        ]
    if links.deduplication and "holder" in facts:
        if facts["holder"] not in (None, location.member):
            return DUPLICATE
        claim = ("SET", location.base + b"de:" + links.deduplication, location.member)
        if not (facts["holder"] or links.throttled_until):
            commands.append(claim)
        elif not facts["holder"] and links.throttled_until > time.time() * 1000:
            commands.append((*claim, "PXAT", min(links.throttled_until, _LATEST)))
    return commands


def _unlink(location: JobLocation, links: JobLinks, facts: dict[str, Any]) -> list[Command] | Skip:
    """Return the commands that free a discarded job's deduplication id, or why it must stay."""
    is_parent = location.state_key == PARENTS or facts.get("children")
    if (is_parent and not links.in_bundle) or facts.get("awaited") or facts.get("fatal"):
        return _IN_FLOW
    if facts.get("next run") and location.member.endswith(b":%d" % float(facts["next run"])):
        return _IS_NEXT_RUN
    if not (links.deduplication and facts["holder"] == location.member):
        return []
    if facts["follow-up"]:
        return _HAS_FOLLOW_UP
    return [("DEL", location.base + b"de:" + links.deduplication)]


REQUEUE = LinkRules(_requeue_reads, _relink, SkipReason.CONFLICT)
RESTORE = LinkRules(_restore_reads, _relink, SkipReason.CONFLICT)
DISCARD = LinkRules(_discard_reads, _unlink, SkipReason.CHANGED)
# An edit, or taking back a stalled job, leaves the links as they are.
UNCHANGED = LinkRules(lambda *_: {}, lambda *_: [], SkipReason.CHANGED)
