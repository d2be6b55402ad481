"""Answers `drain-status`: can this handler or upcaster be deleted, and if not, when?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta

from jobctl.backends.store import Store
from jobctl.common.formatting import format_duration
from jobctl.errors import StoreDown
from jobctl.operations.drain_blockers import add_paused_queues
from jobctl.operations.drain_model import Drain, Question, Terms, Watch
from jobctl.operations.drain_rules import StoreSnapshot
from jobctl.registry.checker import Checker

_PAUSE_BETWEEN_PASSES = 0.05  # seconds
_PASSES_FOR_WHERE = 3  # the read of payloads can miss a moving job on any store
_SHORTEST_POLL, _LONGEST_POLL = 0.2, 5.0


def drain_status(
    store: Store,
    checker: Checker | None,
    questions: Sequence[Question],
    terms: Terms,
    watch: Watch | None = None,
) -> list[Drain]:
    """Answer each question, in order.

    A store in which a read can miss a moving job is read several times, and the worst answer holds.
    `watch` carries what earlier calls have seen.
    """
    answers: dict[Question, Drain] = {}
    watch, passes = watch or Watch(), store.traits.drain_passes
    if any(question.where for question in questions):
        passes = max(passes, _PASSES_FOR_WHERE)
    for number in range(passes):
        undecided = [q for q in questions if q not in answers or not answers[q].reasons]
        if not undecided:
            break
        if number:
            time.sleep(_PAUSE_BETWEEN_PASSES)
        snapshot = StoreSnapshot(store, checker, undecided, terms, watch)
        for drain in snapshot.answers():
            earlier = answers.get(drain.question)
            if earlier is None or earlier.drained or not drain.drained:
                answers[drain.question] = drain
    for drain in answers.values():
        add_paused_queues(store, drain)
    return [answers[each] for each in questions]


def wait_for_drain(
    store: Store,
    checker: Checker | None,
    question: Question,
    terms: Terms,
    limit: timedelta,
    report: Callable[[Drain], None],
) -> Drain:
    """Ask until the name has been seen idle for the whole quiet period, or time is up."""
    idle_since = time.monotonic()
    deadline = idle_since + limit.total_seconds()
    poll = (terms.quiet_for or limit).total_seconds() / 20
    poll = min(max(poll, _SHORTEST_POLL), _LONGEST_POLL)
    watch = Watch()
    while True:
        began = time.monotonic()
        try:
            [drain] = drain_status(store, checker, [question], terms, watch)
        except StoreDown:
            # A deploy may restart the store, and what happened meanwhile was not seen.
            if began >= deadline:
                raise
            time.sleep(poll)
            store.renew()
            idle_since, watch = time.monotonic(), Watch(last_enqueues=watch.last_enqueues)
            continue
        if drain.counts:
            idle_since = time.monotonic()
            # The name is right, even if its jobs leave no trace when they finish.
            terms = replace(terms, is_exact=lambda _name: True)
        elif drain.drained:
            _require_idle_time(drain, timedelta(seconds=began - idle_since), terms)
        # Waiting settles a lagging replica, but not the wrong question.
        is_misnamed = drain.drained is None and (drain.lookalikes or drain.instead)
        if drain.drained or is_misnamed or began >= deadline:
            return drain
        report(drain)
        store.renew()
        # Rest at least as long as the count took, to leave a struggling store half its time.
        now = time.monotonic()
        time.sleep(max(0, min(max(poll, now - began), deadline - now)))


def _require_idle_time(drain: Drain, watched: timedelta, terms: Terms) -> None:
    """Turn a yes into a no while the name has been watched for less than the quiet period."""
    if watched < terms.quiet_for:
        drain.reasons.append(
            f"It has been seen idle for {format_duration(max(watched, timedelta()))} of the "
            f"{format_duration(terms.quiet_for)} that --quiet-for asks."
        )
