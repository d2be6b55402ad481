"""Plays one history on real workers, and judges the answers that `drain-status` gave."""

import heapq
import itertools
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tests.histories import asking
from tests.histories.drawing import SENDS, draw
from tests.histories.processes import Process
from tests.histories.record import Record
from tests.histories.systems import SETUPS
from tests.support.command import jobctl
from tests.support.servers import Postgres, Redis, wait_for
from tests.support.workers import forking

_PATIENCE = 60  # seconds for what is sure to come
_LINGER = 1.5  # seconds with no run, after which a history is over
_GIVEN_UP_AFTER = 1.5  # seconds of silence
_NOTICED_WITHIN = 3  # seconds, in which a worker may die of a restart
_LOST_AFTER = 5  # seconds with no run, after which the queue has lost what is left
_QUIET_FOR = "1s"
_REPAIRS = (
    "requeue --state dead --state failed --force",
    "requeue --stalled --force",
    "discard --stalled",  # what cannot be requeued, since its arguments went with its worker
)


class Outcome(NamedTuple):
    faults: list[str]
    tally: Counter


def play(label, seed, kinds, folder, blank_postgres):
    """`folder` gets the record and the processes' log."""
    kind, guarded = SETUPS[label]
    dice = random.Random(f"{kind.name}-{seed}")
    history, record = draw(dice, kind, kinds), Record(folder / "record.jsonl")
    with ExitStack() as stack:
        server = stack.enter_context(_server(kind.engine, blank_postgres))
        system = kind(server.url(), history, record, dice, guarded=guarded)
        record.add("drawn", settings=getattr(system, "settings", {}), handlers=history.handlers)
        system.prepare()
        stage = _Stage(system, server, dice)
        stack.callback(stage.close)
        faults = stage.run()
    wrong, tally = dict(wrong_answers(record)), _tally(history, record)
    if not guarded and system.forgets_silent_workers:
        for name in wrong.keys() & _names_of_copies(history, record):
            tally["copies run unseen"] += 1
            del wrong[name]
    return Outcome([*wrong.values(), *faults], tally)


def _server(engine, blank_postgres):
    if engine == "redis":
        return Redis("--appendonly", "yes", "--appendfsync", "no")
    server = Postgres(shared_buffers="8MB")
    server.run("cp", "-a", blank_postgres, server.data)
    return server


def wrong_answers(record):
    promised = {}
    for event in record.events("answer", "began", "ended"):
        name = event["name"]
        if event["what"] != "answer":
            if ways := promised.pop(name, None):
                yield name, f"A run of {name} {event['what']} after 'drained' ({'; '.join(ways)})."
        elif event["code"] == 0:
            promised.setdefault(name, []).append(event["way"])


def _names_of_copies(history, record):
    """What a worker ran after the system had given up on it, and the steps behind that."""
    given_up, names = set(), set()
    for event in record.events("given up", "began", "ended"):
        if event["what"] == "given up":
            given_up.add(event["worker"])
        elif event.get("by") in given_up:
            names.add(event["name"])
    return names.union(*(act.names for act in history.acts if names.intersection(act.names)))


def _tally(history, record):
    tally = Counter(act.kind for act in history.acts)
    tally["runs"] = len(record.events("began"))
    tally.update(f"exit {each['code']}" for each in record.events("answer"))
    tally.update(f"drained at the end {each['way']}" for each in record.events("quiet"))
    return tally


class _Stage:
    def __init__(self, system, server, dice):
        self.system, self.server, self.dice = system, server, dice
        self.history, self.record = system.history, system.record
        self.scheduled = self.history.scheduled  # in the latest release
        self.processes, self.workers, self.askers, self.scheduler = [], [], [], None
        self.agenda, self.order = [], itertools.count()
        self.stirrings = self.stirred_at = 0
        self.unsent = Counter(
            name for act in self.history.acts if act.kind != "cancel" for name in act.names
        )

    def close(self):
        for process in self.processes:
            process.kill()

    def run(self):
        self._open()
        for act in self.history.acts:
            self._later(act.at, self._perform, act)
        self._wait(lambda: not self.agenda, "the last act")
        self._wait(lambda: not any(each.is_ending for each in self._deployed()), "a deploy to end")
        self._let_all_run()
        for asker in self.askers:
            asker.kill()
        self.askers = []
        faults = self._names_left_undrained() if self.system.guarded else []
        self._wait(self._is_quiet, "the last run")
        return faults

    def _open(self):
        if isinstance(self.server, Redis):
            time.sleep(1)  # its uptime is in whole seconds, and its start is to pass for no restart
        count = self.dice.choice((1, 2))
        for _ in range(count):
            self._add_worker()
        self.orders, theirs = forking.Pipe()
        self.producer = self._fork(_produce, self.system, theirs)
        theirs.close()
        self._wait(lambda: len(self.record.events("up")) >= count, "the workers")
        self._start_askers()
        self._wait(lambda: len(self.record.events("asking")) >= len(self.askers), "the askers")
        if self.scheduled:
            if self.system.scheduler:
                self.scheduler = self._fork(self.system.scheduler, self.scheduled)
            self._wait(lambda: self.record.events("began"), "the schedule")
            self.record.add("sent", name=self.scheduled)

    def _fork(self, function, *arguments):
        self.processes.append(Process(self.system, self.scheduled, function, *arguments))
        return self.processes[-1]

    def _add_worker(self):
        self.workers.append(self._fork(self.system.work))

    def _start_askers(self):
        for asker in self.askers:
            asker.kill()
        self.askers = [
            self._fork(asking.keep_asking, self.system, way, random.Random(way))
            for way in asking.ways_to_ask(self.system)
        ]

    def _later(self, seconds, function, *arguments):
        entry = (time.monotonic() + seconds, next(self.order), partial(function, *arguments))
        heapq.heappush(self.agenda, entry)

    def _wait(self, condition, what):
        wait_for(lambda: self._tend() or condition(), _PATIENCE, what)

    def _tend(self):
        while self.agenda and self.agenda[0][0] <= time.monotonic():
            heapq.heappop(self.agenda)[2]()
        for worker in [each for each in self.workers if each.has_exited or each.is_overdue]:
            self.workers.remove(worker)
            if not worker.is_ending:  # as a supervisor would
                self._add_worker()
            worker.kill()
            self.record.add("exited", worker=worker.pid, cleanly=worker.has_left_cleanly)
            if not worker.has_left_cleanly:
                self._later(_GIVEN_UP_AFTER, self._give_up_on, worker)
        if self.scheduler and (self.scheduler.has_exited or self.scheduler.is_overdue):
            self.scheduler.kill()
            self.scheduler = self._fork(self.system.scheduler, self.scheduled)
        assert not any(each.has_exited for each in self.askers), "drain-status broke down"
        # The registry is the code that is deployed: it has the schedule while any process has.
        if any(each.scheduled for each in self.askers) and not any(
            each.scheduled and not each.has_exited for each in self._deployed()
        ):
            self._start_askers()

    def _perform(self, act):
        self.record.add("act", kind=act.kind, names=act.names, seconds=act.seconds)
        if act.kind not in SENDS:
            getattr(self, f"_{act.kind}")(act)
            return
        self.orders.send(act)
        assert self.orders.poll(_PATIENCE), "the producer hangs"
        self.orders.recv()
        if act.kind == "delay":
            self._later(act.seconds, lambda: None)  # the history lasts until then
        for name in act.names if act.kind != "cancel" else ():
            self.unsent[name] -= 1
            if not self.unsent[name]:
                self.record.add("sent", name=name)

    def _deployed(self):
        return [*self.workers, *filter(None, [self.scheduler])]

    def _serving(self):
        return [each for each in self.workers if not (each.is_paused or each.is_ending)]

    def _victim(self):
        """The worker that last began a job, or else any that is not paused."""
        awake = [each for each in self.workers if not each.is_paused]
        last = [each.get("by") for each in self.record.events("began")[-1:]]
        return next((each for each in awake if each.pid in last), awake[0] if awake else None)

    def _deploy(self, _):
        for worker in [each for each in self.workers if not each.is_ending]:
            self._add_worker()
            self._stop(worker)

    def _stop(self, worker):
        """Once it is up, since before that SIGTERM is no more than a kill."""
        worker.is_ending = True
        if self.record.events("up", by=worker.pid) or worker.has_exited:
            worker.stop()
        else:
            self._later(0.1, self._stop, worker)

    def _unschedule(self, act):
        self.scheduled = None
        if self.scheduler:
            self.scheduler.stop()
        self._deploy(act)

    def _pause(self, act):
        if worker := self._victim():
            self.record.add("paused", worker=worker.pid)
            worker.pause()
            self._later(act.seconds, self._resume, worker)
        return worker

    def _resume(self, worker):
        self.record.add("resumed", worker=worker.pid)
        worker.resume()

    def _long_pause(self, act):
        """So long that the system gives the worker's jobs to another."""
        if worker := self._pause(act):
            self._later(_GIVEN_UP_AFTER, self._give_up_on, worker)
            if not self._serving():
                self._add_worker()

    def _kill(self, _):
        if worker := self._victim():
            self.record.add("killed", worker=worker.pid)
            if not worker.is_ending:
                self._add_worker()
            worker.kill()

    def _give_up_on(self, worker):
        self.record.add("given up", worker=worker.pid)
        for up in self.record.events("up", by=worker.pid)[-1:]:
            self.system.give_up_on(up["id"])

    def _restart(self, _):
        is_redis = isinstance(self.server, Redis)
        self.server.stop(signal.SIGKILL if is_redis else signal.SIGQUIT)
        self.server.start()
        if is_redis:
            wait_for(self.server.has_loaded)
        self.record.add("restarted")

    def _is_quiet(self, seconds=_LINGER):
        stirrings = len(self.record.events("began", "ended", "up", "resumed", "given up"))
        if self.agenda or stirrings != self.stirrings:
            self.stirrings, self.stirred_at = stirrings, time.monotonic()
        return time.monotonic() - self.stirred_at > seconds

    def _let_all_run(self):
        """The workers' own record says when all has run, so that a blind jobctl cannot."""
        cancelled = {act.names[0] for act in self.history.acts if act.kind == "cancel"}
        owed = set(self.history.handlers) - cancelled

        def is_over():
            events = self.record.events("began")
            has_all_run = owed <= {each["name"] for each in events}
            return self._is_quiet(_LINGER if has_all_run else _LOST_AFTER)

        self._wait(is_over, "quiet")

    def _names_left_undrained(self):
        operator = self._fork(_clear_up, self.system)
        self._wait(lambda: operator.has_exited, "the last answers")
        assert operator.has_left_cleanly, "the last questions broke down"
        return [
            f"{each['name']} was not called drained once all was quiet: {each['why']}"
            for each in self.record.events("stuck")
        ]


def _produce(system, orders):
    sent = {}
    while act := orders.recv():
        send = getattr(system, act.kind)
        if act.kind == "cancel":
            send(sent[act.names])
        else:
            sent[act.names] = send(*act.names, *[act.seconds] * (act.kind == "delay"))
        orders.send(None)


def _was_cut_off(record):
    """Whether a worker ended before the store was back from a restart.

    If it could not sign off, only its operator can tell it from one that is paused.
    """
    deaths = record.events("exited")
    return any(
        death["at"] < restart["at"] + _NOTICED_WITHIN
        for restart in record.events("restarted")
        for death in deaths
    )


def _clear_up(system):
    """Requeue what is parked or stalled, as jobctl advises, until each name is called drained."""
    flags = ("--registry", system.registry, "--quiet-for", _QUIET_FOR)
    left, deadline = dict.fromkeys(system.history.handlers), time.monotonic() + _PATIENCE / 2
    while left and time.monotonic() < deadline:
        last_run = system.record.events("began", "ended", "rescue")[-1:]
        if all(time.monotonic() - each["at"] > _LOST_AFTER for each in last_run):
            system.record.add("rescue")
            system.rescue()
        for name in list(left):
            result = asking.ask(system, name, *flags)
            left[name], way = asking.why(result), "plainly"
            if result.code == 3 and "restarted" in left[name] and _was_cut_off(system.record):
                result, way = asking.ask(system, name, *flags, "--ignore", "unseen"), "vouched for"
            if result.code == 0:
                del left[name]
                system.record.add("answer", name=name, way=way, code=0)
                system.record.add("quiet", name=name, way=way)
        for repair in _REPAIRS if left else ():
            result = jobctl(*repair.split(), "--yes", "--json", "--url", system.url)
            system.record.add("repair", which=repair, code=result.code, said=result.text[:900])
        time.sleep(0.5 if left else 0)
    for name, why in left.items():
        system.record.add("stuck", name=name, why=why)
