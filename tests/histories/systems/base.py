"""What a history needs from a queue system."""

import sys
import time
import types

MODULE = "shop"
STEP = 0.05  # seconds
_WORDS = "audit bill crop dunning export flush greet hash index join lookup mail notify order"
_WORDS += " print quote refund ship thumbnail upload"


class System:
    """An application on one system, with a handler for each name of a history.

    A subclass has a method for each kind of `drawing.SENDS` that the system can do. It is called
    in the producer with the act's names, and `delay` with the seconds too. `cancel` is given
    what `enqueue` or `delay` returned.
    """

    name: str
    engine = "redis"
    has_guard = True
    names = tuple(f"{MODULE}.{word}" for word in _WORDS.split())
    registry: str | None = f"{MODULE}:app"
    asks_workers = False
    drain_flags: tuple[str, ...] = ()  # without which no drain can be told
    has_schedules = False
    # Whether it erases every trace of a worker that it has given up on. With no guard, what such a
    # worker runs when it wakes is unknowable, so that is counted and is not a fault.
    forgets_silent_workers = False
    scheduler = None  # the method that runs it, given `scheduled`, if it is a process of its own

    def __init__(self, url, history, record, dice, *, guarded):
        """`dice` is for settings that differ between applications. This loads no application."""
        self.url, self.history, self.record, self.guarded = url, history, record, guarded

    def prepare(self):
        """Make the empty store ready."""

    def build(self, handlers, scheduled):
        """Return the app, with these functions by wire name. `scheduled` is a name or None."""
        raise NotImplementedError

    def work(self):
        """Be a worker until SIGTERM, and call `is_up` once it takes jobs."""
        raise NotImplementedError

    def give_up_on(self, worker_id):
        """Age what a silent or ended worker left in the store, as the system's timeouts would."""
        raise NotImplementedError

    def rescue(self):
        """With every worker idle, clear up what the system has lost track of."""

    def is_up(self, worker_id=None):
        self.record.add("up", id=worker_id)

    def load(self, scheduled):
        """Become a process of the application, which is the module `shop`."""
        module = sys.modules[MODULE] = types.ModuleType(MODULE)
        handlers = {name: self._handler(name) for name in self.history.handlers}
        vars(module).update({each.__name__: each for each in handlers.values()})
        self.app = module.app = self.build(handlers, scheduled)

    def _handler(self, name):
        behaviour, record = self.history.handlers[name], self.record

        def handler(*args, **kwargs):
            record.add("began", name=name)
            for _ in range(round(behaviour.seconds / STEP)):  # so that a pause gets no work done
                time.sleep(STEP)
            record.add("ended", name=name)
            if len(record.events("ended", name=name)) <= behaviour.failures:
                raise RuntimeError("not yet")

        handler.__module__ = MODULE
        handler.__name__ = handler.__qualname__ = name.rpartition(".")[2]
        return handler
