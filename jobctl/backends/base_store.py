"""The base of `SqlStore` and `RedisStore`: it gathers an adapter's gaps in the right order."""

from jobctl.backends.gaps import Evidence, Gap
from jobctl.backends.store import Store
from jobctl.model import Selection, State


class BaseStore(Store):
    """Implements `evidence`. An adapter supplies `drain_gaps`, or else replaces `search`."""

    _known_gaps: list[Gap] | None = None

    def evidence(self, names: frozenset[str] = frozenset()) -> Evidence:
        if self._known_gaps is None:
            self._known_gaps = self.store_gaps()
        counts, met = self.search(names) if names else ([], [])
        return Evidence(counts, [*self._known_gaps, *self.app_gaps, *met])

    def renew(self) -> None:
        self._known_gaps = None

    def store_gaps(self) -> list[Gap]:
        """Return the gaps that hold whatever is asked. Most commands ask, so keep it cheap."""
        return []

    def search(self, names: frozenset[str]) -> Evidence:
        """Count every trace of these names, and then look for the gaps in that count.

        Replace this where a drain needs a more thorough search than a count.
        """
        counts = self.counts(Selection(names=names, states=frozenset(State)), timed=True)
        return Evidence(counts, self.drain_gaps(names))

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        """Return a gap for each place that can hold or make such a job, and that was not read.

        Consider each of these kinds: QUEUES, RUNNING_JOBS, FOLLOW_UP_JOBS, SCHEDULES and
        RECENT_ENQUEUES.
        """
        raise NotImplementedError
