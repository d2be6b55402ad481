"""Asks `drain-status` all along, as the command line does."""

import time
from unittest.mock import patch

from jobctl.model import State
from jobctl.operations import drain_rules
from tests.support.command import jobctl

_REST = 0.05  # seconds between two questions


def ways_to_ask(system):
    """The flags of each, by label."""
    ways = {"url": ()}
    if system.registry:
        ways["app"] = ("--registry", system.registry)
    if system.asks_workers:
        ways |= {f"{way}, asking": (*flags, "--ask-workers") for way, flags in ways.items()}
    return ways


def ask(system, name, *flags):
    result = jobctl(
        "drain-status", name, "--url", system.url, "--json", *system.drain_flags, *flags
    )
    assert result.code in (0, 1, 3) and "This is a bug" not in result.text, result.text
    return result


def keep_asking(system, way, dice):
    """About each name that has no producer left, until it has been called drained.

    The first such answer promises the most. No quiet period or doubt about spelling softens it.
    """
    record, flags = system.record, ("--quiet-for", "0", "--exact", *ways_to_ask(system)[way])
    ask(system, system.names[0], *flags)  # the first takes longer than most jobs do
    record.add("asking")
    while True:
        settled = {each["name"] for each in record.events("answer", way=way, code=0)}
        names = sorted({each["name"] for each in record.events("sent")} - settled)
        if names:
            # A job is most easily missed as it moves, so those about the latest run come up more.
            latest = {each["name"] for each in record.events("began")[-1:]}
            near = {n for act in system.history.acts if latest & set(act.names) for n in act.names}
            [name] = dice.choices(names, [5 if each in near else 1 for each in names])
            began = round(time.monotonic(), 3)
            result = ask(system, name, *flags)
            record.add("answer", name=name, way=way, code=result.code, began=began, why=why(result))
        time.sleep(_REST)


def why(result):
    document = result.json if result.out else {}
    if "reasons" not in document:
        return result.text
    return " ".join(document["reasons"] + document["doubts"])


def _without_state(state):
    count = drain_rules.over_queues
    return patch.object(
        drain_rules, "over_queues", lambda s: [e for e in count(s) if e.state != state]
    )


# Each takes one source of evidence away, to show that the histories notice.
BLINDFOLDS = {
    "steps": lambda: _without_state(State.BLOCKED),
    "running": lambda: _without_state(State.RUNNING),
    "schedules": lambda: patch.object(drain_rules, "select_schedules", lambda *_: []),
    "gaps": lambda: patch.object(drain_rules.StoreSnapshot, "_open_gaps", lambda *_: ()),
}
