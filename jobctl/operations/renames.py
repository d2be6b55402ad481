"""Lists the tasks that a deploy renames, with the edit that moves their stored jobs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.compat.manifest_diff import ManifestChange
from jobctl.compat.renames import find_renames, function_paths
from jobctl.errors import JobctlError
from jobctl.formats.payload_paths import spelled
from jobctl.model import Job, Repair, Selection, State, Verdict
from jobctl.operations.filters import select_payloads
from jobctl.registry.checker import Checker


@dataclass(frozen=True)
class Rename:
    """A wire name that the code no longer has, and the one that seems to replace it."""

    old: str
    new: str
    jobs: int  # unfinished ones that have the old name
    edit: tuple[str, ...] | None  # the words of a dry run that would move them


def renames_of(
    store: Store,
    checker: Checker,
    missing: Iterable[str | None],
    changes: Iterable[ManifestChange] = (),
    selection: Selection | None = None,
) -> list[Rename]:
    """Return the renames among a manifest's `changes`, and among names with `no-handler` jobs."""
    found = {each.wire_name: each.renamed_to for each in changes if each.renamed_to}
    names = frozenset(filter(None, [*found, *missing]))
    if not names:
        return []
    counts, samples = _stored_jobs(store, replace(selection or Selection(), names=names))
    unexplained = {name: job for name, job in samples.items() if name not in found}
    if unexplained:
        with suppress(JobctlError):  # listing a package's functions imports all of it
            found |= _renames_by_payload(checker, unexplained)
    return [
        Rename(old, new, counts[old], _edit(store, samples[old], new) if old in samples else None)
        for old, new in sorted(found.items())
    ]


def _stored_jobs(store: Store, selection: Selection) -> tuple[Counter[str], dict[str, Job]]:
    """Count the selected jobs by name, and return one job of each name."""
    counts: Counter[str] = Counter()
    samples: dict[str, Job] = {}
    for batch in select_payloads(store, selection):
        for job in batch:
            name = job.via if job.via in selection.names else job.wire_name
            if name and not job.host_state:
                counts[name] += 1
                if name not in samples:
                    samples[name] = dispatchers_of(store).stored(job) if name == job.via else job
    return counts, samples


def _renames_by_payload(checker: Checker, samples: Mapping[str, Job]) -> dict[str, str]:
    """Map each name to the handler that resembles it, and that takes its stored job."""
    names = {each.name for app in checker.apps for each in app.listing()}
    names = names or {each.name for each in checker.contracts.values()}

    def fits(old: str, new: str) -> bool:
        [check_result] = checker.check([replace(samples[old], wire_name=new)])
        return check_result.verdict is Verdict.OK

    # A name that the code still has lacks only its dispatcher.
    found = find_renames(
        samples.keys() - names, sorted(names), fits, function_paths(checker, names)
    )
    return {old: new for old, new in found.items() if fits(old, new)}


def _edit(store: Store, job: Job, new: str) -> tuple[str, ...] | None:
    """Return the command that gives such jobs the new name, or None if the system has none."""
    if job.state is State.FINISHED:
        return None
    path = dispatchers_of(store).path_of(job.via)
    if (Repair.PAYLOAD if path else Repair.NAME) not in store.traits.repairs:
        return None
    change = ("--set-arg", f"{spelled(path)}={new}") if path else ("--set-name", new)
    return ("edit", str(job.wire_name), *change, "--dry-run")
