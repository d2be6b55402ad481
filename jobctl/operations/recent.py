"""Checks recent traffic against a registry.

A healthy queue is empty, so its backlog says little about a deploy. The finished jobs, events,
results and guards' counts of the last few minutes show what producers send now.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.recent import Sighting
from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import OK, CheckResult, Job, Verdict
from jobctl.operations.decode import Report
from jobctl.operations.verdicts import check_jobs
from jobctl.registry.checker import Checker

SHORTEST_PERIOD = timedelta(minutes=5)

# The gaps of the whole store that can hide recent traffic.
HIDES_TRAFFIC = frozenset({Unseen.STORED_RESULTS, Unseen.GUARD_RECORDS})


@dataclass
class RecentTraffic:
    """What producers have sent since some time, as far as the store shows it."""

    jobs: Sequence[Job]  # a sample of the finished ones
    older: Sequence[Job]  # the newest finished job of each name that has none in `jobs`
    sightings: Sequence[Sighting]  # from events, results and guards' counts
    gaps: Sequence[Gap]

    def names_sent_since(self, since: datetime) -> set[tuple[str, int]]:
        """Return each wire name and version that is known to have been sent after that time."""
        sent = [(job.wire_name, job.version, job.enqueued_at) for job in self.jobs]
        sent += [(each.wire_name, each.version, each.last_at) for each in self.sightings]
        return {(name, version or 1) for name, version, at in sent if name and at and at > since}


def read_recent(store: Store, since: datetime) -> RecentTraffic:
    """Read the store's recent traffic and the guards' counts. The read is bounded."""
    recent = store.recent(since)
    sightings = list(recent.sightings)
    for each in store.guard_records.traffic():
        # Where only the workers have a guard, a delivery is the one sign that a name is sent.
        last_at = each.last_enqueued_at or each.last_dequeued_at
        if last_at and each.wire_name != OTHER_NAMES:
            sightings.append(Sighting(each.wire_name, each.version, None, last_at))
    gaps = [gap for gap in store.evidence().gaps if gap.unseen in HIDES_TRAFFIC]
    gaps += [gap for gap in recent.gaps if not gap.until or gap.until > since]
    return RecentTraffic(
        recent.jobs,
        recent.older,
        [each for each in sightings if each.last_at >= since],
        list(dict.fromkeys(gaps)),
    )


def check_finished(store: Store, checker: Checker, jobs: Iterable[Job]) -> Report:
    """Return the verdicts on some finished jobs."""
    report = Report()
    for batch in job_batches(jobs):
        report.add(batch, check_jobs(store, checker, batch), schedule=False)
    return report


def check_sightings(
    store: Store, checker: Checker, traffic: RecentTraffic
) -> list[tuple[Sighting, CheckResult]]:
    """Return a verdict on each name and version that was sent, and that no finished job shows."""
    decoded = {(job.wire_name, job.version) for job in traffic.jobs}
    decoded |= {(job.wire_name, None) for job in traffic.jobs}
    unique = {(each.wire_name, each.version): each for each in traffic.sightings}
    sightings = [each for key, each in unique.items() if key not in decoded]
    sightings.sort(key=lambda each: (each.wire_name, each.version or 0))
    jobs = [_as_job(checker, each) for each in sightings]
    results = check_jobs(store, checker, jobs)
    if checker.decoder:
        unjudged = [at for at, each in enumerate(results) if each.verdict is Verdict.UNCHECKED]
        answers = _ask_decoder(checker, [jobs[at] for at in unjudged])
        for at, answer in zip(unjudged, answers, strict=True):
            results[at] = answer
    return list(zip(sightings, results, strict=True))


def _as_job(checker: Checker, sighting: Sighting) -> Job:
    """Return a job with no payload. With no version on record, it has one that the code takes."""
    contract = checker.handler_and_contract(sighting.wire_name)[1]
    version = sighting.version or (contract.version if contract else 1)
    return replace(Job.bare(sighting.wire_name, version), queue=sighting.queue)


def _ask_decoder(checker: Checker, jobs: Sequence[Job]) -> list[CheckResult]:
    """Return whether a decoder knows each job's name and version.

    A decoder needs a payload, so it gets an empty one, and a complaint about that is no finding.
    """
    answers = checker.check([replace(job, body=b"{}") for job in jobs])
    about_payload = (Verdict.UNDECODABLE, Verdict.LOSSY)
    return [OK if each.verdict in about_payload else each for each in answers]
