"""Doubts "drained" if the name or queue may be mistyped, or is found elsewhere in the store."""

from collections.abc import Sequence
from functools import cached_property

from jobctl.backends.gaps import KeySearch
from jobctl.backends.recent import Recent
from jobctl.backends.store import Store
from jobctl.common.formatting import pluralize
from jobctl.common.name_patterns import is_pattern
from jobctl.common.program import program
from jobctl.model import UNFINISHED, Count, Schedule, Selection, State
from jobctl.operations.drain_model import (
    SCHEDULES,
    UNREADABLE,
    UNSEEN,
    Drain,
    Mention,
    Question,
    Terms,
)
from jobctl.operations.drain_search import PayloadSearch
from jobctl.operations.filters import select_payloads, select_schedules
from jobctl.operations.typo_suggestions import known_names, meant_instead, mistyped_queues
from jobctl.registry.checker import Checker

_NO_PATTERNS = "A drain takes no pattern. Ask about each name, or add --exact if this is one."


class NameChecks:
    """Looks for names and queues all over the store. Each read is made once, and only if needed."""

    def __init__(self, store: Store, checker: Checker | None, terms: Terms) -> None:
        self._store, self._checker, self._terms = store, checker, terms

    @cached_property
    def schedules(self) -> list[Schedule]:
        """All the schedules that can be read."""
        return select_schedules(self._store, self._checker, Selection(), unread=[])

    @cached_property
    def _unfinished_and_sample(self) -> tuple[list[Count], Recent]:
        """The counts of the unfinished jobs, and a sample of the finished ones.

        They are read in this order, so that a job which ends meanwhile is in one of them.
        """
        unfinished = self._store.counts(Selection())
        return unfinished, self._store.recent(self._store.now() - self._terms.quiet_for)

    @property
    def recent(self) -> Recent:
        """What came and went within the quiet period."""
        return self._unfinished_and_sample[1] if self._terms.quiet_for else Recent()

    @cached_property
    def _traces(self) -> list[Count]:
        """The names and queues in use. A store may keep too many finished jobs to count them."""
        unfinished, sample = self._unfinished_and_sample
        finished = {(each.wire_name, each.queue) for each in (*sample.jobs, *sample.older)}
        finished |= {(each.wire_name, each.queue) for each in sample.sightings}
        return unfinished + [Count(name, None, State.FINISHED, queue=q) for name, q in finished]

    @cached_property
    def _names_in_use(self) -> set[str | None]:
        return known_names(self._store, self._checker, self._traces)

    @cached_property
    def all_wire_names(self) -> set[str | None]:
        """Every wire name of a job, a schedule or a guard's count. It counts all finished jobs."""
        counts = self._store.counts(Selection(states=frozenset(State)))
        return known_names(self._store, self._checker, counts)

    def undrained_names(self) -> set[str | None]:
        """Return at least each wire name that has a job, a schedule or too recent an enqueue."""
        # A window can reach further back than the sample, and a sample with a gap can miss a name.
        if self._terms.window or self.recent.gaps:
            return self.all_wire_names
        return self._names_in_use

    @cached_property
    def _queues(self) -> set[str | None]:
        """The queues that the store lists, or that a trace, a schedule or a worker names."""
        listed = (each.name for each in self._store.queues())
        read = (queue for each in self._store.fleet().workers for queue in each.queues or ())
        traces = (self._traces, self.schedules)
        return {*(each.queue for trace in traces for each in trace), *listed, *read}

    def _untraced(self, queues: frozenset[str]) -> list[str]:
        """Return the queues that have left no trace, even among jobs that the sample left out."""
        if not (unseen := queues.difference(self._queues)):
            return []
        counts = self._store.counts(Selection(queues=unseen, states=frozenset(State)))
        return sorted(unseen.difference(each.queue for each in counts))

    def check_names(self, drains: Sequence[Drain]) -> None:
        """Doubt each of these names, none of which has left a trace, if it is found elsewhere."""
        drains = [each for each in drains if not self._terms.is_exact(each.question.name)]
        if not drains:
            return
        search = self._search_payloads({name for each in drains for name in each.names})
        for drain in drains:
            if not drain.question.is_known:
                self._check_spelling(drain)
            found = (search.mentions[name] for name in drain.names if name in search.mentions)
            if mention := next(found, None) or self._as_queue(drain.question):
                _doubt_mention(drain, mention)
            elif search.unreadable:
                unread = pluralize(search.unreadable, "payload")
                drain.cannot_see.append(f"{unread} that could not be searched for this name.")

    def _search_payloads(self, names: set[str]) -> PayloadSearch:
        search, ignore = PayloadSearch(names), self._terms.ignore
        if SCHEDULES not in ignore:
            search.read(self.schedules, "schedule")
        if states := UNFINISHED - ignore:
            batches = select_payloads(self._store, Selection(states=states))
            search.read((job for batch in batches for job in batch), "job")
        # Where workers keep up, only finished jobs show what a dispatcher is still given.
        search.read(self.recent.jobs, "recently finished job")
        return search

    def _check_spelling(self, drain: Drain) -> None:
        """Doubt a name that is a pattern, or resembles one that has left a trace."""
        name = str(drain.question.name)
        if is_pattern(name):
            drain.doubts.append(_NO_PATTERNS)
        drain.lookalikes = meant_instead(self._checker, name, self._names_in_use)
        if drain.lookalikes:
            drain.doubts.insert(
                0,
                f"The store has no trace of this name, but has of {', '.join(drain.lookalikes)}. "
                "If the name is right, add --exact.",
            )
        else:
            drain.cannot_see.append("Any trace of this name, so check its spelling.")

    def _as_queue(self, question: Question) -> Mention | None:
        """Return a mention if the name is a queue's, and is not known to be a wire name too."""
        name = str(question.name)
        if question.is_known or name not in self._queues:
            return None
        if self._checker and any(self._checker.handler_and_contract(name)):
            return None
        if self._terms.is_in_manifest(name):
            return None
        return Mention("It is the name of a queue.", Question(None, queues=frozenset([name])))

    def check_queues(self, drain: Drain) -> None:
        """Doubt a --queue that has left no trace, if it resembles a queue or is a wire name."""
        question = drain.question
        if not question.queues or self._terms.is_exact(question.name):
            return
        for queue in self._untraced(question.queues):
            drain.cannot_see.append(f"Any trace of the queue {queue}, so check its spelling.")
            for warning in mistyped_queues(self._store, frozenset([queue]), self._traces):
                drain.doubts.insert(0, f"{warning} If the queue is right, add --exact.")
            if not question.name and queue in self._names_in_use:
                drain.instead = Question(queue)
                drain.doubts.insert(
                    0,
                    f"{queue} is a wire name, and no queue of that name has left a trace. "
                    f"Ask {drain.instead.command()}. If the queue is right, add --exact.",
                )

    def check_unknown_keys(self, drains: Sequence[Drain]) -> None:
        """Doubt each name or queue that is found in a key which jobctl does not read as jobs."""
        if not drains or UNREADABLE in self._terms.ignore:
            return
        search = self._store.search_unknown_keys(frozenset().union(*map(_subjects, drains)))
        for drain in drains:
            self._doubt_unknown_keys(drain, search)

    def _doubt_unknown_keys(self, drain: Drain, search: KeySearch) -> None:
        if found := sorted(_subjects(drain) & search.hits.keys()):
            drain.doubts.insert(
                0,
                f"{found[0]} is in a key that matches {search.hits[found[0]]}, of a kind that "
                f"jobctl does not know. If that key holds no job, add --ignore {UNREADABLE}.",
            )
        elif not search.is_whole:
            what = "The keys of kinds that jobctl does not know hold more than it can search."
            if UNSEEN in self._terms.ignore:
                drain.cannot_see.append(what)
            else:
                drain.doubts.append(
                    f"{what} `{program()} doctor` lists them. "
                    f"If they hold no job, add --ignore {UNSEEN}."
                )


def _subjects(drain: Drain) -> frozenset[str]:
    """Return the names that a drain is about, or its queues if it has no name."""
    return frozenset(drain.names) or drain.question.queues


def _doubt_mention(drain: Drain, mention: Mention) -> None:
    """Put first a doubt that says where the name is, and what to ask instead."""
    # Only `drain-status` has the flag, and it is the one command that takes a typed name.
    otherwise = "add --exact"
    if drain.question.is_known:
        otherwise = f'set exact = true under [names."{drain.question.name}"]'
    drain.instead = mention.question
    drain.doubts.insert(
        0,
        f"No job has this wire name. {mention.where} Ask {mention.question.command()}. "
        f"If that is a coincidence, {otherwise}.",
    )
