"""One rolling deploy, which every system with a guard must pass: call `rolling_deploy`."""

from collections import Counter

from jobctl.model import IN_FLIGHT
from tests.support.servers import wait_for


def rolling_deploy(site):
    """`site` is a Deployment."""
    old = site.start("old")
    site.send("old", ("welcome", {"address": "before"}))
    wait_for(lambda: site.events("run", "before"), what="the old worker")
    [guard] = [each for each in site.ask("doctor").json["findings"] if each["topic"] == "guard"]
    assert guard["level"] == "ok"

    invoices = [_survives_a_kill(site, old)]
    old = site.workers[-1]
    invoices.append(_survives_a_failing_parking(site))
    marked, version_2 = _new_producers_meet_old_workers(site)
    invoices.append(marked)
    assert _quarantined(site) == dict.fromkeys(invoices, "no-handler")
    assert site.requeue("old").json["skipped"] == {"no-handler": 3}

    site.stop(old)
    *_, doomed = site.send(
        "old",
        ("welcome", {"address": "late"}),
        ("flaky", {"euros": 3}),
        ("doomed", {"key": "doomed"}),
    )
    site.start("new")
    _wait_until_only(site, {**dict.fromkeys(invoices, "quarantined"), doomed: "dead"})
    for key in version_2:
        assert [(run["release"], run["locale"]) for run in site.events("run", key)] == [
            ("new", "fr")
        ]
    assert [run["locale"] for run in site.events("run", "late")] == ["en"]
    # Each retry stored version 1 again, and so was upcast exactly once.
    assert [run["cents"] for run in site.events("run", "flaky")] == [300] * 3
    dead = site.jobs()[doomed]
    assert (dead["reason"], len(site.events("run", "doomed"))) == ("exhausted", 3)
    assert "no luck on run 3" in site.ask("show", doomed).json["job"]["error"]

    result = site.requeue("new")
    assert (result.code, result.json["requeued"]) == (0, 3), result.text
    _wait_until_only(site, {doomed: "dead"})
    [run] = site.events("run", "marked")
    assert run["context"] == {"id": marked, **site.marks}
    if site.has_chains:
        wait_for(lambda: site.events("run", "follow-up"), what="the chain's next step")

    assert site.requeue("new", "--state", "dead").json["requeued"] == 1
    doomed_runs = 3 + site.runs_after_requeue
    wait_for(lambda: len(site.events("run", "doomed")) >= doomed_runs, what="the requeued job")
    _wait_until_only(site, {doomed: "dead"})
    assert f"no luck on run {doomed_runs}" in site.ask("show", doomed).json["job"]["error"]

    site.stop(site.workers[-1])
    once = ["before", "late", "killed", "unparked", "marked", *version_2]
    once += ["follow-up"] * site.has_chains
    runs = Counter(run["key"] for run in site.events("run"))
    assert runs == {**dict.fromkeys(once, 1), "flaky": 3, "doomed": doomed_runs}
    _the_counts_outlive_the_jobs(site)


def _quarantined(site):
    return {job_id: job["reason"] for job_id, job in site.jobs("--state", "quarantined").items()}


def _wait_until_only(site, states):
    def is_settled():
        return {job_id: job["state"] for job_id, job in site.jobs().items()} == states

    # A running job may be in no key, so one look can be too early.
    wait_for(lambda: is_settled() and _has_run(site, states) and is_settled(), what=str(states))


def _has_run(site, states):
    runs = Counter(run["key"] for run in site.events("run"))
    keys = ["late", "v2-0", "v2-1", "v2-2"]
    keys += [] if "quarantined" in states.values() else ["killed", "unparked", "marked"]
    return runs["flaky"] >= 3 and all(runs[key] for key in keys)


def _survives_a_kill(site, worker):
    (site.home / "kill").touch()
    [job_id] = site.send("new", ("invoice", {"key": "killed"}))
    assert worker.wait(60) == -9
    assert site.jobs()[job_id]["state"] in IN_FLIGHT
    site.start("old")
    site.recover()
    wait_for(lambda: job_id in _quarantined(site), what="the killed worker's job")
    assert list(site.jobs()) == [job_id]
    return job_id


def _survives_a_failing_parking(site):
    site.break_parking()
    tries = len(site.events("parking"))
    [job_id] = site.send("new", ("invoice", {"key": "unparked"}))
    wait_for(lambda: len(site.events("parking")) >= tries + 2, what="a second try at parking")
    assert wait_for(lambda: site.jobs().get(job_id))["state"] in IN_FLIGHT
    site.mend_parking()
    wait_for(lambda: job_id in _quarantined(site), what="the parking to succeed")
    return job_id


def _new_producers_meet_old_workers(site):
    keys = ["v2-0", "v2-1", "v2-2"]
    marked, invalid, *_ = site.send(
        "new",
        ("invoice", {"key": "marked"}, {"marked": True}),
        ("welcome", {"email": "secret-value", "locale": 7}),
        *(("welcome", {"email": key, "locale": "fr"}) for key in keys),
    )
    assert "locale" in invalid["refused"]
    assert "secret-value" not in invalid["refused"]

    def has_been_put_off():
        return site.traffic().get(("app.welcome", 2), {}).get("dequeued", 0) > len(keys)

    wait_for(has_been_put_off, what="version 2 to be put off and tried again")
    wait_for(lambda: marked in _quarantined(site), what="the new name to be quarantined")
    assert [run["key"] for run in site.events("run")] == ["before"]
    return marked, keys


def _the_counts_outlive_the_jobs(site):
    enqueued = {key: each["enqueued"] for key, each in site.traffic().items()}
    assert (enqueued["app.welcome", 1], enqueued["app.welcome", 2]) == (2, 3)
    assert (enqueued["app.flaky", 1], enqueued["app.invoice", 1]) == (1, 3)
    assert site.traffic()["app.flaky", 1]["dequeued"] == 3
    question = ("drain-status", "app.welcome", "--version", "1", *site.drain_flags)
    assert site.ask(*question).json["drained"] is False
    assert site.ask(*question, "--quiet-for", "0").json["drained"] is True
