"""Drain checks while one job goes round and round through every state."""

import threading
from collections import Counter
from datetime import timedelta

from jobctl.model import State
from jobctl.operations.drain import drain_status
from jobctl.operations.drain_model import Question, Terms
from tests.support.stores import opened


def drain_answers(queue, checks):
    """How often each answer came, with no quiet period to fall back on."""
    [job_id] = queue.add(State.READY, "send-email", [{}])
    # What the store cannot see must not hide a job that it has missed.
    terms = Terms(frozenset({"unseen"}), quiet_for=timedelta(0))
    stop, laps = threading.Event(), []

    def is_drained(store):
        return drain_status(store, None, [Question("send-email")], terms)[0].drained

    def cycle():
        while not stop.is_set():
            queue.cycle(job_id)
            laps.append(1)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        with opened(queue.url, ask_workers="--ask-workers" in queue.drain_flags) as store:
            answers = Counter(is_drained(store) for _ in range(checks))
            assert thread.is_alive()
            stop.set()
            thread.join()
            # The same question must be able to say yes.
            queue.work()
            assert is_drained(store)
    finally:
        stop.set()
        thread.join()
    assert laps
    return answers
