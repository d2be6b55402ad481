"""Adds everyone's runs, from the shared journal, to the history of the local one."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from jobctl.common.batches import batched
from jobctl.model import Selection
from jobctl.operations.history import (
    History,
    PastRun,
    add_batch,
    changes,
    filters_jobs,
    is_in_period,
    journal_batches,
)
from jobctl.operations.shared_journal import RUNS_PER_READ, Document, SharedJournal


class SharedHistory:
    """Reads the shared journal for one `history`."""

    def __init__(self, shared: SharedJournal, selection: Selection) -> None:
        self._shared, self._selection = shared, selection
        self.unlisted: list[str] = []  # runs with too many jobs for the shared journal to list

    def added_to(self, local: History, limit: int | None) -> History:
        """Return the last `limit` runs of both journals. The local lines of a run prevail."""
        found = {run.run: run for run in local.runs}
        shared_count = 0
        run_ids = self._shared.run_ids(self._selection.since)
        for some in batched(run_ids, RUNS_PER_READ):
            summaries = list(self._shared.summaries(some))
            found |= self._selected([each for each in summaries if each["run"] not in found])
            for summary in summaries:
                if run := found.get(summary["run"]):
                    run.shared, run.archive_shared = True, bool(summary.get("archive_parts"))
                    shared_count += 1
            if limit and shared_count > limit:
                break
        runs = sorted(found.values(), key=lambda run: run.at)[-limit if limit else 0 :]
        local_ids = {run.run for run in runs if run.local}
        local_jobs = (job for job in local.jobs if job["run"] in local_ids)
        jobs = chain(local_jobs, self._jobs([run.run for run in runs if not run.local]))
        return History(runs, local.has_earlier or len(found) > len(runs), jobs)

    def _selected(self, summaries: Sequence[Document]) -> dict[str, PastRun]:
        """Return the runs that the filters take, by id."""
        selection, found = self._selection, dict[str, PastRun]()
        self.unlisted += [each["run"] for each in summaries if not each["has_all_jobs"]]
        if filters_jobs(selection):
            for batch in journal_batches(self._shared.lines([each["run"] for each in summaries])):
                add_batch(found, batch.intent, batch.outcome, selection)
        else:
            for summary in summaries:
                if is_in_period(summary["at"], selection):
                    run = found[summary["run"]] = PastRun.from_line(summary)
                    run.outcomes, run.wire_names = summary["outcomes"], summary["wire_names"]
        for run in found.values():
            run.local = False
        return found

    def _jobs(self, runs: Sequence[str]) -> Iterator[dict[str, Any]]:
        yield from changes(self._shared.lines(runs), self._selection)
