"""Draws a history: what is sent, what goes wrong, and when."""

from dataclasses import dataclass, field
from typing import NamedTuple

# A system takes part in each of these for which it has a method.
SENDS = ("enqueue", "delay", "retry", "chain", "fan_in", "callback", "errback", "cancel")
UPSETS = ("deploy", "pause", "long_pause", "kill", "restart")
KINDS = (*SENDS, "schedule", *UPSETS)

_SPAN = 2.5  # seconds, within which every act begins
_RUN_TIMES = (0, 0.1, 0.3, 0.6, 1.5)  # some outlast a question, even on a busy machine
_NAMES_IN = {"chain": 3, "fan_in": 3, "callback": 2, "errback": 2}


class Act(NamedTuple):
    at: float
    kind: str
    names: tuple[str, ...] = ()
    seconds: float = 0  # of a delay or a pause


class Handler(NamedTuple):
    seconds: float = 0
    failures: int = 0  # its first runs raise
    retries: int = 0


@dataclass
class History:
    acts: list[Act] = field(default_factory=list)
    handlers: dict[str, Handler] = field(default_factory=dict)
    scheduled: str | None = None  # the name that recurs, until the act `unschedule`


def draw(dice, system, kinds=KINDS):
    history, unused = History(), list(system.names)

    def new_name(**behaviour):
        name = unused.pop(0)
        history.handlers[name] = Handler(dice.choice(_RUN_TIMES), **behaviour)
        return name

    def add(kind, names=(), seconds=0, after=0):
        at = round(dice.uniform(after, _SPAN), 2)
        history.acts.append(Act(at, kind, tuple(names), round(seconds, 2)))
        return at

    if "schedule" in kinds and system.has_schedules and dice.random() < 0.4:
        history.scheduled = unused.pop(0)
        history.handlers[history.scheduled] = Handler(0.05)
        add("unschedule", after=_SPAN / 2)

    sends = [kind for kind in SENDS if kind in kinds and hasattr(system, kind)]
    for kind in dice.choices(sends, k=6) if sends else ():
        if len(unused) < (count := _NAMES_IN.get(kind, 1)):
            continue
        first = {"retry": {"failures": 1, "retries": 1}, "errback": {"failures": 1}}.get(kind)
        # A job with a retry to spare is run again when its worker is given up on.
        names = [new_name(**(first or {"retries": dice.randrange(2)}))]
        names += [new_name() for _ in range(count - 1)]
        if kind == "cancel":  # while it waits for its time, or else at about when it runs
            seconds = dice.choice((0, 1.5))
            at = add("delay" if seconds else "enqueue", names, seconds)
            history.acts.append(Act(round(at + dice.uniform(0.01, 0.5), 2), kind, tuple(names)))
            continue
        for _ in range(dice.choice((1, 1, 2)) if kind in ("enqueue", "delay") else 1):
            add(kind, names, dice.uniform(0.3, 2) if kind == "delay" else 0)

    upsets = [kind for kind in UPSETS if kind in kinds]
    for kind in dice.choices(upsets, k=dice.randint(1, 3)) if upsets else ():
        add(kind, seconds={"pause": dice.uniform(0.5, 2.5), "long_pause": 4}.get(kind, 0))
    history.acts.sort(key=lambda act: act.at)
    return history
