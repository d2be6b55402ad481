"""Plays one deploy on real workers, and records what jobctl said and what the worker did."""

from dataclasses import dataclass, field

from tests.deploys.drawing import Deploy, arrived_whole, order_payload
from tests.support.command import Result

MANIFEST = "with a manifest"
NO_MANIFEST = "with no manifest"
VOUCHED = "with no manifest and --ignore unseen"


@dataclass
class Outcome:
    deploy: Deploy
    failed: int = 0  # jobs that the new worker did not run
    lost_values: int = 0  # jobs that it ran without one of their values
    preflights: dict[str, Result] = field(default_factory=dict)  # by how it was asked
    check: Result | None = None

    @property
    def broke_a_job(self):
        return bool(self.failed or self.lost_values)


def play(system):
    """Deploy the workers first, as a rollout does, so that producers still send the old payload."""
    deploy = system.deploy
    old, new = system.release("old", "none"), system.release("new", deploy.change)
    written = system.jobctl(old, "manifest", "write", new.folder / "jobs.manifest.json")
    assert written.code == 0, written.text
    # The change's author updates the manifest, with no store at hand. A breaking one is refused.
    system.jobctl(new, "manifest", "write")

    before = [order_payload(number) for number in range(deploy.orders)]
    after = [order_payload(deploy.orders + number) for number in range(deploy.orders)]
    outcome = Outcome(deploy)
    if deploy.traffic == "backlog":
        system.send(old, before)
        outcome.preflights = _ask_preflight(system, new)
        for_new_worker = before + after
    else:
        with system.worker(old):
            system.send(old, before)
            system.wait_until_idle(old)
            assert _count_whole(before, old.orders(), "none") == len(before), "the old code fails"
            outcome.preflights = _ask_preflight(system, new)
        for_new_worker = after

    system.send(old, after)
    with system.worker(new, is_last=True):
        system.wait_until_idle(new)
        outcome.check = system.jobctl(new, "check", "--url", system.url)
    ran = new.orders()
    outcome.failed = len(for_new_worker) - len(ran)
    outcome.lost_values = len(ran) - _count_whole(for_new_worker, ran, deploy.change)
    assert min(outcome.failed, outcome.lost_values) >= 0, "a job ran twice"
    return outcome


def _count_whole(payloads, runs, change):
    return sum(any(arrived_whole(each, run, change) for run in runs) for each in payloads)


def _ask_preflight(system, release):
    """Ask with the manifest, and then without it, so that only the store can show the trouble."""
    command = ("preflight", "--url", system.url)
    answers = {MANIFEST: system.jobctl(release, *command)}
    manifest = release.folder / "jobs.manifest.json"
    put_aside = manifest.rename(manifest.with_suffix(".aside"))
    answers[NO_MANIFEST] = system.jobctl(release, *command)
    if answers[NO_MANIFEST].code == 3:
        answers[VOUCHED] = system.jobctl(release, *command, "--ignore", "unseen")
    put_aside.rename(manifest)
    return answers
