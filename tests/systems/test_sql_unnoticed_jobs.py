"""Jobs in a table that look healthy and are not: stuck, abandoned, undecodable or pruned."""

from datetime import timedelta
from pathlib import Path

import pytest

from jobctl.model import State
from jobctl.systems.procrastinate import drain_gaps as procrastinate_gaps
from tests.contract.shortcuts import counts, listed
from tests.harnesses import backwave, django_tasks
from tests.harnesses.base import from_now
from tests.harnesses.oban import ElixirSchema, Oban
from tests.harnesses.procrastinate import Procrastinate
from tests.harnesses.river import River
from tests.harnesses.table import TableOnPostgres
from tests.support import django_tasks as django_library
from tests.support.command import jobctl
from tests.support.django_tasks import JOBS
from tests.support.servers import wait_for
from tests.support.sql import documented_grants, new_role
from tests.support.stores import opened


@pytest.fixture
def river(point_at, postgres_url):
    return point_at(River(postgres_url))


@pytest.fixture
def elixir(point_at, postgres_url):
    return point_at(ElixirSchema(postgres_url))


@pytest.fixture(params=django_tasks.HARNESSES, ids=lambda each: each.label)
def django(request, point_at):
    return point_at(request.param(request.getfixturevalue(f"{request.param.engine}_url")))


@pytest.fixture(params=backwave.HARNESSES, ids=lambda each: each.label)
def wave(request, point_at):
    return point_at(request.param(request.getfixturevalue(f"{request.param.engine}_url")))


def change(*words):
    return jobctl(*words, "--force", "--yes", "--json").json


def metric(name):
    return jobctl("check", "--json").json["metrics"][name]


def explained(ids):
    found = {job["id"]: (job["state"], job["reason"]) for job in listed()}
    return [found[each] for each in ids]


def drain(quiet_for, *words):
    return jobctl("drain-status", "monthly", "--quiet-for", quiet_for, *words)


def worker_states():
    return {each["id"]: each["state"] for each in jobctl("workers", "--json").json["workers"]}


def assert_runs_for_days(days):
    assert jobctl("check").code == 1
    assert round(metric("oldest-running") / 86400) == days
    assert set(worker_states().values()) == {"unknown"}


@pytest.mark.slow
def test_rivers_decoding_errors_are_quarantined_only_if_they_name_the_jobs_own_type(river):
    payloads = [{"amount": "5"}, {"at": "today"}, {"receipt": "%"}, {"amount": 5}]
    retried = river.enqueue("pay_out", payloads)
    river.update(retried, "errors = array_fill('{}'::jsonb, '{5}')")  # for a long back-off
    parked = river.enqueue("pay_out", [*payloads, {"currency": "euro"}], max_attempts=1)

    with river.worker():
        wait_for(lambda: not counts("--state", "ready,running"))

    assert explained(retried) == [("retrying", "undecodable")] * 4
    assert explained(parked) == [
        ("quarantined", "undecodable"),
        *[("dead", "undecodable")] * 3,
        ("dead", "exhausted"),
    ]
    assert (metric("will-fail"), metric("stranded")) == (4, 3)
    assert change("requeue")["requeued"] == 1


def no_clause(module, *callers):
    frames = [f"(shop 0.1.0) lib/shop.ex:5: {each}" for each in (f"{module}.perform/1", *callers)]
    frames.append("(oban 2.23.0) lib/oban/queue/executor.ex:145: Oban.Queue.Executor.perform/1")
    message = f"** (FunctionClauseError) no function clause matching in {module}.perform/1"
    return "\n    ".join([message, *frames])


def test_elixirs_perform_that_has_no_clause_for_a_job_is_undecodable(elixir):
    errors = [
        no_clause("Shop.Resize"),
        no_clause("Shop.Resize", "Shop.Resize.perform/1"),
        no_clause("Shop.Other"),
    ]
    retrying, parked = (
        [elixir.add(state, "Shop.Resize", [{}], error=error)[0] for error in errors]
        for state in (State.RETRYING, State.DEAD)
    )

    assert [reason for _, reason in explained(retrying)] == ["undecodable", "undecodable", None]
    assert (metric("will-fail"), metric("stranded")) == (2, 1)
    assert explained(parked) == [
        ("quarantined", "undecodable"),
        ("dead", "undecodable"),
        ("dead", "exhausted"),
    ]


def test_a_table_whose_worker_retries_what_it_cannot_decode_says_so(point_at, postgres_url):
    table = point_at(TableOnPostgres(postgres_url))
    ids = table.add(State.RETRYING, "resize", [{}], error="Undecodable: no width")

    assert explained(ids) == [("retrying", "undecodable")]
    assert metric("will-fail") == 1


@pytest.mark.slow
def test_an_oban_job_with_no_attempt_left_is_stuck_until_it_is_requeued(point_at, postgres_url):
    oban = point_at(Oban(postgres_url))
    stuck, healthy = oban.enqueue("shop.resize", [{"width": 1}, {"width": 2}])
    oban.update([stuck], "attempt = max_attempts")

    assert (jobctl("check").code, metric("stuck")) == (1, 1)
    assert "no attempt left" in jobctl("show", stuck, "--json").json["job"]["stuck"]
    done = change("requeue", "--id", stuck, "--id", healthy)

    assert (done["requeued"], done["skipped"]) == (1, {"not-parked": 1})
    assert jobctl("check").code == 0
    with oban.worker() as runs:
        wait_for(lambda: len(runs()) == 2)
        assert sorted(job_id for job_id, _ in runs()) == [stuck, healthy]


@pytest.mark.slow
def test_river_runs_a_job_with_no_attempt_left_so_it_is_not_stuck(river):
    ids = river.enqueue("resize", [{"width": 1}])
    river.update(ids, "attempt = max_attempts")

    assert metric("stuck") == 0
    with river.worker() as runs:
        assert wait_for(runs) == [(ids[0], {"width": 1})]


def test_a_backwave_job_whose_parent_has_ended_by_hand_is_stuck(wave):
    [child] = wave.add(State.BLOCKED, "report", [{}])
    [parent] = [job["id"] for job in listed("parent")]
    shown = jobctl("show", parent, "--json").json["job"]
    assert shown["children"] == [{"id": child, "wire_name": "report", "state": "blocked"}]
    assert shown["started_at"]
    assert metric("stuck") == 0

    wave.run(f"UPDATE @jobs SET state = 5, terminal_at = {wave.time()} WHERE state = 2")

    shown = jobctl("show", child, "--json").json["job"]
    assert shown["parents"] == [{"id": parent, "wire_name": "parent", "state": "dead"}]
    assert shown["stuck"]
    assert metric("stuck") == 1


def test_a_backwave_role_that_cannot_see_parents_is_told_the_grant(point_at, postgres_url):
    wave = point_at(backwave.BackWaveOnPostgres(postgres_url))
    [child] = wave.add(State.BLOCKED, "report", [{}])
    grants = [
        each.replace(", backwave.job_parents", "") for each in documented_grants("backwave")[0]
    ]
    reader = ("--url", new_role(wave.sql, *grants))

    assert jobctl("check", *reader).code == jobctl("show", child, *reader).code == 0
    assert jobctl("check", "--json", *reader).json["metrics"]["stuck"] is None
    assert "job_parents" in jobctl("doctor", *reader).text


@pytest.mark.slow
def test_a_killed_river_client_is_unknown_and_its_jobs_are_warned_of(river):
    ids = river.enqueue("hang", [{}] * 3)
    with river.worker():
        wait_for(lambda: counts() == {("hang", 1, "running"): 3})
        wait_for(lambda: set(worker_states().values()) == {"live"})  # as the leader
        river.process.kill()
    assert jobctl("check").code == 0
    river.sql("UPDATE river_leader SET elected_at = now() - interval '2h', expires_at = now()")
    river.update(ids[:2], "attempted_at = now() - interval '40 days'")
    river.update(ids, "created_at = now() - interval '41 days'")

    assert_runs_for_days(40)
    assert change("requeue", "--stalled", "--until=1d")["requeued"] == 2
    assert [river.row(each)["state"] for each in ids] == ["available", "available", "running"]


def test_no_job_is_taken_by_its_age_within_an_hour_or_from_a_live_client(river):
    young, held, abandoned = river.add(State.RUNNING, "resize", [{}] * 3)
    river.update([young], "attempted_at = now() - interval '10 minutes'")
    river.update([held, abandoned], "attempted_at = now() - interval '2h'")
    river.update([held], "attempted_by = '{leader}'")
    river.sql("UPDATE river_job SET created_at = attempted_at")
    river.sql(
        "INSERT INTO river_leader (elected_at, expires_at, leader_id)"
        " VALUES (now(), now() + interval '1h', 'leader')"
    )

    unforced = jobctl("discard", "--stalled", "--until=1m", "--yes", "--json").json
    grants = [
        each.replace(", river_leader", "") for part in documented_grants("river") for each in part
    ]
    blind = change("requeue", "--stalled", "--until=1m", "--url", new_role(river.sql, *grants))
    done = change("requeue", "--stalled", "--until=1m")

    assert blind["skipped"] == {"claimed": 3}
    assert "SELECT on river_leader" in blind["skips"][0]["next_step"]
    assert unforced["skipped"] == {"claimed": 3}
    assert (done["requeued"], done["skipped"]) == (1, {"claimed": 2})
    assert river.row(abandoned)["state"] == "available"


def test_an_elixir_node_is_unknown_and_its_old_job_is_warned_of(elixir):
    ids = elixir.add(State.RUNNING, "Shop.Resize", [{}])
    elixir.update(ids, "attempted_at = attempted_at - interval '40 days'")

    assert_runs_for_days(40)


def test_a_db_worker_is_unknown_and_its_old_job_is_warned_of(django):
    django.add(State.RUNNING, "shop.resize", [{}])
    django.sql(f"UPDATE {JOBS} SET started_at = ?", django.time(from_now(days=-40)))

    assert_runs_for_days(40)


@pytest.mark.parametrize(
    ("column", "setting"),
    [("started_at", ""), ("locked_at", 'lock = "locked_at"'), ("began", 'started_at = "began"')],
)
def test_a_tables_old_job_is_warned_of_by_its_start(point_at, postgres_url, column, setting):
    table = point_at(TableOnPostgres(postgres_url))
    table.add(State.RUNNING, "resize", [{}])
    table.sql(f"ALTER TABLE jobs ADD {column} timestamptz DEFAULT now() - interval '40 days'")
    table.sql("ALTER TABLE jobs ADD owner text DEFAULT 'web-1'")
    Path("jobctl.toml").write_text(f'[table.columns]\nholder = "owner"\n{setting}')

    assert_runs_for_days(40)


def test_procrastinate_gives_the_start_of_a_running_job(point_at, postgres_url):
    queue = point_at(Procrastinate(postgres_url))
    queue.add(State.RUNNING, "resize", [{}])
    queue.add(State.READY, "resize", [{}])

    with opened(queue.url) as store:
        found = store.evidence(frozenset({"resize"})).counts
    since = {each.state: each.running_since for each in found}

    assert since[State.READY] is None
    assert abs(from_now() - since[State.RUNNING]) < timedelta(hours=1)


@pytest.mark.slow
def test_a_drain_says_that_skipped_unique_inserts_cannot_be_seen(river):
    river.enqueue("monthly", [{}], unique=True)
    river.work()
    hour_ago = "now() - interval '1h'"
    river.sql(f"UPDATE river_job SET created_at = {hour_ago}, finalized_at = {hour_ago}")
    assert river.enqueue("monthly", [{}], unique=True) == ["1"]

    answer = drain("5m", "--ignore=schedules", "--json")

    assert answer.code == 0
    assert any("unique job" in each for each in answer.json["cannot_see"])


def prune(url, schema):
    from django.core.management import call_command

    django_library.set_up(url, schema)
    call_command("prune_db_task_results", verbosity=0)


def finish_in_django(django, name, days_ago, queue="default"):
    [job_id] = django.add(State.FINISHED, name, [{}], queue=queue)
    at = django.time(from_now(days=-days_ago))
    changes = "enqueued_at = ?, finished_at = ?"
    django.sql(f"UPDATE {JOBS} SET {changes} WHERE id = ?", at, at, django.stored(job_id))


@pytest.mark.slow
def test_django_cannot_tell_beyond_what_pruning_has_left(django):
    finish_in_django(django, "monthly", 20)
    finish_in_django(django, "daily", 10)
    finish_in_django(django, "mail", 90, queue="never-pruned")
    assert drain("35d").code == 1

    django_library.in_a_fork(prune, django.url, django.schema)

    assert [drain(span).code for span in ("35d", "7d", "5m")] == [3, 0, 0]
    Path("jobctl.toml").write_text('[django-tasks]\nretention = "0"')
    assert drain("35d").code == 0


def test_backwave_cannot_tell_beyond_its_oldest_succeeded_job(wave):
    wave.add(State.FINISHED, "daily", [{}])
    assert [drain(span).code for span in ("35d", "5m")] == [3, 0]

    wave.run(f"UPDATE @jobs SET terminal_at = {wave.time(days=-40)}")
    assert drain("35d").code == 0


def test_a_table_cannot_tell_beyond_its_oldest_finished_job(point_at, postgres_url):
    table = point_at(TableOnPostgres(postgres_url))
    table.add(State.FINISHED, "daily", [{}])
    table.sql("UPDATE jobs SET enqueued_at = now() - interval '10 days'")

    assert [drain(span).code for span in ("35d", "7d")] == [3, 0]


def test_procrastinate_cannot_tell_beyond_the_jobs_that_were_removed_long_ago(
    point_at, postgres_url, monkeypatch
):
    monkeypatch.setattr(procrastinate_gaps, "_EVENTS_LOOKED_AT", 10)
    queue = point_at(Procrastinate(postgres_url))
    [old] = queue.add(State.FINISHED, "monthly", [{}])
    queue.sql("UPDATE procrastinate_events SET at = at - interval '30 days'")
    queue.add(State.FINISHED, "daily", [{}] * 20)
    queue.sql("UPDATE procrastinate_events SET at = at - interval '10 days'")
    assert drain("35d", "--ignore=schedules").code == 0

    queue.sql(f"DELETE FROM procrastinate_jobs WHERE id = {old}")

    assert [drain(span, "--ignore=schedules").code for span in ("35d", "7d")] == [3, 0]
