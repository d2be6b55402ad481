"""The shared journal's limits, its failures, and what it may not be trusted with."""

import json
import os
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import emails, ids
from tests.harnesses import all_harnesses
from tests.support.command import answered, jobctl
from tests.support.machines import Machine
from tests.support.servers import free_port
from tests.support.sql import new_role


class Stored:
    """Reads and writes the parts of a shared journal as another client of the store could."""

    def __init__(self, queue):
        self.queue, self.is_redis = queue, queue.engine == "redis"

    def parts(self):
        """Return each part by (run, kind, number)."""
        if self.is_redis:
            fields = self.queue.client.hgetall("rq:jobctl:journal:parts")
            return {tuple(name.decode().split(":")): data for name, data in fields.items()}
        rows = self.queue.sql("SELECT run, kind, number, data FROM jobctl_journal WHERE run <> ''")
        return {(run, kind, str(number)): bytes(data) for run, kind, number, data in rows}

    def text(self, run, kind, number="0"):
        return zlib.decompress(self.parts()[run, kind, number]).decode()

    def put(self, run, kind, data):
        if self.is_redis:
            self.queue.client.hset("rq:jobctl:journal:parts", f"{run}:{kind}:0", data)
        else:
            where = "run = ? AND kind = ? AND number = 0"
            self.queue.sql(f"UPDATE jobctl_journal SET data = ? WHERE {where}", data, run, kind)

    def rewrite(self, run, kind, change):
        """Replace each JSON line of a part by what `change` makes of it in place."""
        lines = list(map(json.loads, self.text(run, kind).splitlines()))
        for line in lines:
            change(line)
        self.put(run, kind, zlib.compress("\n".join(map(json.dumps, lines)).encode()))

    def set_settings(self, data):
        if self.is_redis:
            self.queue.client.hset("rq:jobctl:journal:runs", "settings", data)
        else:
            self.queue.sql("UPDATE jobctl_journal SET data = ? WHERE run = ''", data)

    def backdate(self, run, days):
        if self.is_redis:
            entry = json.loads(self.queue.client.hget("rq:jobctl:journal:runs", run))
            entry["at"] = float(entry["at"]) - days * 86400
            self.queue.client.hset("rq:jobctl:journal:runs", run, json.dumps(entry))
        else:
            earlier = f"written_at - {days * 86400}"
            self.queue.sql(f"UPDATE jobctl_journal SET written_at = {earlier} WHERE run = ?", run)


def on(*labels):
    return pytest.mark.parametrize("queue", labels, indirect=True)


each_engine = on("table-sqlite", "table-postgres", "rq")


@pytest.fixture
def queue(request, monkeypatch):
    """A queue with a shared journal."""
    [kind] = [h for h in all_harnesses() if h.label == getattr(request, "param", "table-sqlite")]
    with closing(kind(request.getfixturevalue(f"{kind.engine}_url"))) as harness:
        monkeypatch.setenv("JOBCTL_URL", harness.url)
        assert jobctl("journal", "init").code == 0
        yield harness


@pytest.fixture
def ana():
    return Machine("ana")


@pytest.fixture
def ben():
    return Machine("ben")


def discard_new(queue, machine, payloads, state=State.DEAD, **more):
    queue.add(state, "send-email", payloads, **more)
    return machine("discard", "--state", state, "--yes", "--json")


def noise(size):
    return [{"to": os.urandom(size).hex()}]


@each_engine
def test_errors_and_payloads_are_only_in_archives(queue, ana):
    run = discard_new(queue, ana, [{"to": "payload-value"}], error="error words").json["run"]

    parts = {key: zlib.decompress(data) for key, data in Stored(queue).parts().items()}

    assert b"error words" in parts.pop((run, "archive", "0"))
    assert len(parts) == 3
    assert not any(b"payload-value" in each or b"error words" in each for each in parts.values())


@each_engine
def test_old_runs_go_by_age_and_then_by_size(queue, ana, ben):
    jobctl("journal", "init", "--keep", "2d")
    assert jobctl("journal", "init", "--max-size", "100kb", "--json").json["keep_seconds"] == 172800
    old = discard_new(queue, ana, emails(1)).json["run"]
    Stored(queue).backdate(old, 3)

    runs = [discard_new(queue, ana, noise(15_000)).json["run"]]
    assert [each["run"] for each in ben.runs()] == runs
    runs += [discard_new(queue, ana, noise(15_000)).json["run"] for _ in range(7)]

    kept = [each["run"] for each in ben.runs()]
    assert 2 < len(kept) < 8 and kept == runs[-len(kept) :]
    assert sum(map(len, Stored(queue).parts().values())) <= 100_000
    assert {run for run, _, _ in Stored(queue).parts()} == set(kept)


@each_engine
def test_an_archive_of_many_parts_comes_back_whole(queue, ana, ben):
    payloads = [*noise(1_500_000), *noise(1_500_000), *noise(1_500_000)]
    run = discard_new(queue, ana, payloads).json["run"]

    assert ben.change("restore", run)["restored"] == 3

    jobctl("requeue", "--state=dead", "--force", "--yes")
    assert sorted(each["to"] for _, each in queue.work()) == sorted(p["to"] for p in payloads)


def test_a_large_archive_stays_local_and_history_says_who_has_it(queue, ana, ben):
    jobctl("journal", "init", "--max-size", "100kB")
    queue.add(State.DEAD, "send-email", noise(40_000))

    done = ana("discard", "--state=dead", "--yes")

    [run] = ben.runs()
    assert (done.code, "too large" in done.text) == (0, True)
    assert f"To undo: jobctl restore {run['archive']}" in done.text
    assert f"not shared; {run['who']} has it in {run['archive']}" in ben("history").text
    refused = ben("restore", run["run"], "--yes")
    assert (refused.code, run["who"] in refused.err) == (1, True)
    assert ana.change("restore", run["run"])["restored"] == 1


def test_a_run_with_too_many_jobs_to_list_is_still_counted(queue, ana, ben):
    jobctl("journal", "init", "--max-size", "100kB")
    queue.seed(State.DEAD, "send-email", {}, 9000)

    done = ana("requeue", "--state=dead", "--force", "--yes")

    history = ben("history", "--json").json
    assert (done.code, "too many jobs" in done.text) == (0, True)
    assert history["runs"][0]["outcomes"] == {"requeued": 9000}
    assert {job["outcome"] for job in history["jobs"]} == {"requeued"}
    assert "only the first jobs" in history["shared_journal"]["problems"][0]


@on("rq")
def test_no_archive_is_shared_while_redis_is_nearly_full(queue, ana, ben):
    queue.client.setrange("ballast", 30_000_000, "x")
    queue.client.config_set("maxmemory", int(queue.client.info()["used_memory"] / 0.95))
    try:
        done = discard_new(queue, ana, emails(1))
    finally:
        queue.client.config_set("maxmemory", 0)
        queue.client.delete("ballast")

    assert (done.json["discarded"], "nearly full" in done.err) == (1, True)
    assert [each["archive_shared"] for each in ben.runs()] == [False]


@on("rq")
def test_a_user_who_is_denied_hdel_still_frees_old_runs(queue, ana, ben):
    old = discard_new(queue, ana, emails(1)).json["run"]
    Stored(queue).backdate(old, 31)
    queue.add(State.DEAD, "send-email", emails(1))
    queue.client.execute_command("ACL SETUSER ops reset on >pw ~rq:* +@all -hdel")
    url = ("--url", queue.url.replace("//", "//ops:pw@"))
    try:
        done = ana("requeue", "--state=dead", "--force", "--yes", *url)
        advice = jobctl("doctor", *url).text
    finally:
        queue.client.acl_deluser("ops")

    assert (done.err, [each["action"] for each in ben.runs()]) == ("", ["requeue"])
    assert not any(data for (run, _, _), data in Stored(queue).parts().items() if run == old)
    assert "~rq:jobctl:journal:* +hdel" in advice


@on("table-postgres")
@pytest.mark.parametrize("grants", [(), ("SELECT ON jobctl_journal",)], ids=["none", "read-only"])
def test_without_its_grants_a_change_goes_on_and_a_restore_needs_force(queue, ana, grants):
    url = ("--url", new_role(queue.sql, "ALL ON jobs", "ALL ON SEQUENCE jobs_id_seq", *grants))
    made = queue.add(State.DEAD, "send-email", emails(2))

    done = ana("discard", "--state=dead", "--yes", "--json", *url)

    assert (done.code, done.json["shared"]) == (0, False)
    assert "The shared journal lacks this run" in done.text
    assert [each["run"] for each in ana.runs(*url)] == [done.json["run"]]
    refused = ana("restore", done.json["run"], "--yes", *url)
    assert (refused.code, "add --force" in refused.text, ids()) == (3, True, [])
    assert (ana("restore", done.json["run"], "--force", *url).code, ids()) == (0, made)
    findings = jobctl("doctor", "--json", *url).json["findings"]
    queue.sql(*[each["fix"] for each in findings if "jobctl_journal" in each["fix"]])
    assert ana.change("discard", "--state=dead", *url)["shared"]


@each_engine
def test_a_newer_format_is_left_alone_and_damaged_settings_are_repaired(queue, ana):
    Stored(queue).set_settings(b'{"format": 2}')

    done = discard_new(queue, ana, emails(1))

    assert (done.code, "Upgrade jobctl" in done.text, Stored(queue).parts()) == (0, True, {})
    assert jobctl("journal", "init").code == 3
    Stored(queue).set_settings(b"[")
    assert "journal init" in ana("history").err
    assert (jobctl("journal", "init").code, ana("history").err) == (0, "")


def test_a_waiting_job_is_in_doubt_once_its_run_is_no_longer_shared(queue, ana, ben):
    run = discard_new(queue, ana, emails(1), State.READY).json["run"]
    assert ben.change("restore", run)["restored"] == 1
    queue.sql("DELETE FROM jobs")
    jobctl("journal", "drop", "--yes")

    assert ana.change("restore", run)["skipped"] == {"outcome-unknown": 1}


def test_copies_of_an_archive_from_before_init_are_restored_once(queue, ana, ben):
    jobctl("journal", "drop", "--yes")
    archive = Path(discard_new(queue, ana, emails(1)).json["archive"])
    Path("copy.jsonl").write_bytes(archive.read_bytes())
    jobctl("journal", "init")
    assert ben.change("restore", "copy.jsonl")["restored"] == 1
    queue.sql("DELETE FROM jobs")

    assert ana.change("restore", archive)["skipped"] == {"already-restored": 1}


@each_engine
@pytest.mark.parametrize("kind", ["summary", "lines", "archive"])
def test_damaged_parts_give_an_answer_or_one_clear_error(queue, ana, ben, kind):
    run = discard_new(queue, ana, emails(1)).json["run"]
    whole = Stored(queue).parts()[run, kind, "0"]
    texts = (b"\0" * 50_000_000, b"[" * 5000, b'{"format":1,"at":"0001-01-01T00:00+05:00"}')

    for data in (b"junk", whole[:-6], os.urandom(2_000_000), *map(zlib.compress, texts)):
        Stored(queue).put(run, kind, data)
        assert ben("history", "--json").code == 0
        result = ben("restore", run, "--dry-run")
        assert "Unexpected" not in result.err
        assert result.code == 0 if kind == "lines" else result.code in (1, 2, 3)


def test_its_text_is_printed_as_text_and_its_paths_are_not_opened(queue, ana, ben):
    done = discard_new(queue, ana, emails(1)).json
    archive, before = Path(done["archive"]), Path(done["archive"]).read_bytes()
    forged = {"note": "\x1b[2Jgone", "who": "x\nNext: rm"}
    Stored(queue).rewrite(done["run"], "summary", lambda summary: summary.update(forged))

    shown = ben("history").out + ben("restore", done["run"], "--yes").out

    assert "\x1b" not in shown and "\nNext: rm" not in shown and "Restored 1 job" in shown
    assert archive.read_bytes() == before


@pytest.mark.parametrize("column", ["wire_name", "id"])
def test_a_record_must_be_the_job_that_the_plan_shows(queue, ana, ben, column):
    run = discard_new(queue, ana, emails(1)).json["run"]

    def forge(line):
        line.get("record", {}).get("row", {})[column] = 77

    Stored(queue).rewrite(run, "archive", forge)

    assert (ben.change("restore", run)["skipped"], ids()) == ({"corrupt": 1}, [])


def test_undoing_an_edit_cannot_write_over_another_job(queue, ana, ben):
    queue.add(State.DEAD, "send-email", emails(1))
    [other] = queue.add(State.READY, "other", emails(1))
    run = ana.change("edit", "send-email", "--set-queue", "slow")["run"]

    def forge(line):
        line.get("record", {}).get("row", {})["id"] = int(other)

    Stored(queue).rewrite(run, "archive", forge)

    assert (ben.change("restore", run)["skipped"], ids("other")) == ({"corrupt": 1}, [other])


def test_history_needs_no_store_and_says_when_it_is_down(queue, ana, monkeypatch):
    run = discard_new(queue, ana, emails(1)).json["run"]
    monkeypatch.setenv("JOBCTL_URL", f"redis://127.0.0.1:{free_port()}")

    down, local = ana("history"), ana("history", "--local")
    monkeypatch.delenv("JOBCTL_URL")
    unnamed = ana("history")

    assert all(each.code == 0 and run in each.out for each in (down, local, unnamed))
    assert ("Only the local journal" in down.err, local.err, unnamed.err) == (True, "", "")


def test_history_says_when_it_has_read_no_store_that_a_team_may_share(queue, ana, ben, monkeypatch):
    run = discard_new(queue, ana, emails(1)).json["run"]
    monkeypatch.delenv("JOBCTL_URL")
    assert "Add --url" in ben("history").err

    config = Path("jobctl.toml").absolute()
    config.write_text(f'[profiles.shop]\nurl = "{queue.url}"')
    assert "add --profile: shop" in ana("history", "--config", config).err
    assert run in ben("history", "--config", config, "--profile", "shop").out


def test_filters_and_the_limit_cover_both_journals(queue, ana, ben):
    [first] = queue.add(State.DEAD, "resize", emails(1))
    runs = [ana.change("discard", "--state=dead")["run"]]
    runs += [discard_new(queue, each, emails(1)).json["run"] for each in (ben, ana)]

    def found(*filters):
        return [each["run"] for each in ben.runs(*filters)]

    assert (found(), found("--limit", 2), found("--limit", 1)) == (runs, runs[1:], runs[2:])
    assert found("resize") == found("--id", first) == runs[:1]
    assert (found("--until", "1d"), found("--since", "1d")) == ([], runs)


@on("river")
def test_a_pause_is_shared_with_its_note(queue, ana, ben):
    queue.add(State.READY, "send-email", emails(1))
    assert ana("pause", "default", "--yes", "--note", "the mail host\r\nis down").code == 0

    [run] = ben.runs("--queue", "default")

    assert (run["queue"], run["outcomes"]) == ("default", {"paused": 1})
    assert "paused: the queue default note: the mail host is down" in ben("history").text
    assert ana.runs("send-email") == ben.runs("--queue", "other") == []
    assert "Use resume" in ben("restore", run["run"]).err


@pytest.mark.parametrize(("answer", "code"), [("y", 0), ("n", 1)])
def test_drop_asks(queue, answer, code):
    assert jobctl("journal", "drop").code == 2
    assert jobctl("journal", "drop", "--dry-run").code == 0

    assert answered(answer, "journal", "drop").code == code
    assert jobctl("journal", "init", "--json").json["created"] == (answer == "y")


@pytest.mark.parametrize(
    "words",
    [
        ("journal", "init", "--keep", "1h"),
        ("journal", "init", "--max-size", "32"),
        ("journal", "init", "--max-size", "lots"),
        ("requeue", "--force", "--yes", "--note", "x" * 501),
    ],
)
def test_a_bad_limit_or_note_is_refused(queue, words):
    result = jobctl(*words)

    assert (result.code, words[-2] in result.err) == (2, True)
