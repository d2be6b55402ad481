"""Waits until the workers can take some jobs."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from jobctl.backends.store import Store
from jobctl.errors import StoreDown
from jobctl.model import Job, Selection, Verdict
from jobctl.operations.deployed import Deployed
from jobctl.operations.select import select_counts
from jobctl.operations.verdicts import rule
from jobctl.registry.judge import Judge

OLD_WORKER, NO_WORKER = "old-worker", "no-worker"
_POLL = 1.0


class Kind(NamedTuple):
    queue: str | None
    wire_name: str | None
    version: int | None


class Hindrance(NamedTuple):
    why: str
    detail: str


def hindrance(deployed: Deployed, kind: Kind, *, needs_workers: bool) -> Hindrance | None:
    """Why such a job should not go back yet. With `needs_workers`, a doubt is reason enough."""
    if lacking := deployed.lacking(*kind):
        return Hindrance(OLD_WORKER, lacking)
    if not needs_workers:
        return None
    if not (readers := deployed.readers(kind.queue)):
        unseen = f". {deployed.fleet.gap}" if deployed.fleet.gap else ""
        return Hindrance(NO_WORKER, f"no live worker is seen to read '{kind.queue}'{unseen}")
    # Where no worker publishes, being live is all that any can show.
    publishing = [deployed.publishes(each) for each in readers]
    if any(publishing) and (deployed.fleet.gap or not all(publishing)):
        return Hindrance(OLD_WORKER, f"a worker that may read '{kind.queue}' publishes no manifest")
    return None


def await_workers(
    store: Store,
    code: Judge | None,
    selection: Selection,
    limit: timedelta,
    report: Callable[[str], None],
) -> None:
    """Returns once nothing hinders the selected jobs, or time is up."""
    deadline = time.monotonic() + limit.total_seconds()
    counts = select_counts(store, selection, by_queue=True)
    kinds = [Kind(each.queue, each.wire_name, each.version) for each in counts if each.wire_name]
    if code:  # no deploy of this code will take the jobs that it refuses itself
        rulings = rule(store, code, [Job.bare(*kind[1:]) for kind in kinds])
        hopeful = (Verdict.OK, Verdict.UNCHECKED)
        kinds = [kind for kind, got in zip(kinds, rulings, strict=True) if got.verdict in hopeful]
    while kinds and time.monotonic() < deadline:
        try:
            deployed = Deployed(store)
            hindered = (hindrance(deployed, kind, needs_workers=True) for kind in kinds)
            if not (first := next(filter(None, hindered), None)):
                break
            report(f"Waiting: {first.detail.rstrip('.')}.")
        except StoreDown as error:  # a deploy may restart the store
            report(f"Waiting. {error}")
        time.sleep(max(0, min(_POLL, deadline - time.monotonic())))
        store.renew()
