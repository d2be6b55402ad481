"""What the view shows, through Textual's pilot."""

import os
import re
import shlex
import signal
import sqlite3
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psycopg
import pytest
from celery import Celery

from jobctl.model import State
from tests.harnesses.celery import CeleryHarness
from tests.harnesses.river import River
from tests.harnesses.rq import RqHarness
from tests.harnesses.table import TableOnPostgres, TableOnSqlite
from tests.support.command import jobctl
from tests.support.servers import Redis, wait_for
from tests.support.workers import forked_worker
from tests.top.driving import descendants, is_running, piloted, top


def run(words):
    """Run a row's command, and return its JSON."""
    return jobctl(words[0], "--yes", "--json", *words[1:]).json


def store_job(name, state="quarantined", payload="{}", error="no-handler: none"):
    with closing(sqlite3.connect("queue.db")) as db, db:
        columns = "wire_name, state, payload, error"
        db.execute(
            f"INSERT INTO jobs ({columns}) VALUES (?, ?, ?, ?)", (name, state, payload, error)
        )


@pytest.mark.slow
@piloted
async def test_every_page_reads_on_every_system_and_nothing_is_written(queue, registry):
    [parked] = queue.add(queue.stranded, "send-email", [{"to": "ann@example.com"}])
    queue.add(State.READY, "resize", [{"width": "wide"}] * 2)
    before = queue.snapshot()

    async with top(size=(120, 30)) as view:
        await view.shows("CRITICAL: .*resize v1 undecodable")
        await view.filter("send-email")
        await view.shows(">send-email v1 ok 1")
        await view.press("enter")
        await view.shows(f">{re.escape(parked)} ")
        await view.press("enter")
        await view.shows("verdict ok")
        assert "ann@example.com" not in view.text
        await view.press("v", "end")
        await view.shows("ann@example.com")
        pages = {
            "2": r"CAUSE JOBS",
            "3": r"QUEUE PAUSED",
            "4": r"(?i)workers\.|WORKER |which workers",
        }
        for key, pattern in (pages | {"5": "No changes", "6": "CRITICAL.*CRITICAL"}).items():
            await view.press(key)
            await view.shows(pattern)

    assert queue.snapshot() == before


@piloted
async def test_it_opens_on_what_is_wrong_and_the_keys_move(demo):
    async with top() as view:
        await view.shows("CRITICAL: 6 jobs quarantined")
        assert view.cursor[:6] == ["send-email", "v1", "2", "undecodable", "6", "0"]
        await view.shows("email:welcome v3 future-version.*email:welcome v2 ok")
        seen = []
        for key in ("j", "down", "k", "up", "up", "end", "home"):
            await view.press(key)
            await view.shows("─ [0-9]+ of 9")
            seen.append(int(re.search(r"─ (\d) of", view.text)[1]))
        assert seen == [2, 3, 2, 1, 1, 9, 1]
        await view.press("/", *"qrd", "escape", "?")
        await view.shows("Requeue a job")
        assert all(len(line) <= 80 and "…" not in line for line in view.lines[4:])
        await view.press("escape", "right")
        await view.shows("TimeoutError|Timeout")
        await view.filter("timeout")
        await view.shows("no reply for order")
        assert "1041" not in view.text


@piloted
async def test_the_command_of_each_kind_of_row_takes_that_row(demo):
    async with top() as view:
        await view.shows("send-email")
        assert shlex.join(view.commands["requeue"]) == (
            "requeue send-email --version 1 --state quarantined"
        )
        await view.press("enter")
        await view.shows("1 of 6")
        assert run(view.commands["requeue"])["requeued"] == 1
        await view.press("2")
        await view.filter("timeout")
        await view.shows("charge-card")
        assert run(view.commands["discard"])["discarded"] == 2
        await view.press("5")
        await view.shows("2 discarded")
        assert run(view.commands["undo"])["restored"] == 2
        await view.press("4")
        await view.shows(">worker-2 silent")
        await view.press("enter")
        await view.shows(">[0-9]+ resize-image stalled")
        assert run(view.commands["requeue"])["requeued"] == 1


@piloted
async def test_a_name_cannot_become_an_option_a_pattern_or_markup(demo):
    names = ["--yes", "a; $(touch x)", "[red]b[/]", "send-*", "c\x1b]0;title\x07\u202e", "mixed"]
    for name in names:
        store_job(name)
    store_job("mixed", payload="{broken", error="no-handler: [bold]\x1b[2J")

    async with top(size=(120, 40), interval=600) as view:
        await view.shows(re.escape("[red]b[/]"))
        assert r"c\x1b]0;title\x07\u202e" in view.text
        for name in names[:3]:
            await view.press("escape")
            await view.filter(f"{name} v1")
            [group] = run(view.commands["discard"])["groups"]
            assert (group["wire_name"], group["count"]) == (name, 1)
        for name in ("send-*", "title", "mixed v1", "mixed v?"):
            await view.press("escape")
            await view.filter(name)
            await view.press("d")
            await view.shows("No filter selects only this row")
        await view.press("enter")
        await view.shows("1 of 1")
        await view.press("enter")
        await view.shows(re.escape(r"[bold]\x1b[2J"))
        assert all(line.isprintable() for line in view.lines)


@piloted
async def test_read_only_has_no_key_that_changes(demo):
    async with top(read_only=True) as view:
        await view.shows("send-email")
        assert "requeue" not in view.text
        await view.press(
            "r", "d", "p", "u", "?"
        )  # the pilot cannot suspend, so a change would fail
        await view.shows("List the keys")
        assert "Requeue" not in view.text


@piloted
async def test_jobs_come_in_pages_and_the_filter_searches_them_all(sqlite_url):
    table = TableOnSqlite(sqlite_url)
    ids = table.add(State.READY, "resize", [{}] * 450)
    table.close()

    async with top(url=sqlite_url) as view:
        await view.shows(r"resize v1 \? ")  # no registry, so no verdict
        await view.press("enter")
        await view.shows("1 of 200 on page 1")
        await view.press("n")
        await view.shows("1 of 200 on page 2")
        await view.press("n")
        await view.shows("1 of 50 on page 3")
        await view.press("b")
        await view.shows("on page 2")
        await view.filter(f"{ids[-1]} resize")
        await view.shows(f">{ids[-1]} ")


@pytest.mark.slow
@piloted
async def test_a_store_that_hangs_or_ends_leaves_old_data_marked_as_old():
    with Redis() as server:
        harness = RqHarness(server.new_database())
        harness.add(State.READY, "resize", [{}])
        async with top(url=harness.url) as view:
            await view.shows("read .s ago OK")
            server.process.send_signal(signal.SIGSTOP)
            try:
                await view.shows("OLD DATA.*It was OK.*resize")
                await view.press("3")
                await view.shows("Reading…")
                await view.press("1")
            finally:
                server.process.send_signal(signal.SIGCONT)
            await view.shows("read .s ago OK")
            server.stop()
            await view.shows("OLD DATA.*CANNOT READ.*resize")
            assert "OK" not in view.text
            server.start()
            harness.add(State.READY, "later", [{}])
            await view.shows("read .s ago OK.*later")


SLOW_REGISTRY = """
import time, pydantic, jobctl
print("noise", flush=True)
registry = jobctl.Registry()

@registry.payload("resize")
class Resize(pydantic.BaseModel):
    def model_post_init(self, _):
        with open("reads", "a") as file:
            print(time.monotonic(), file=file)
        time.sleep(0.5)
"""


@piloted
async def test_it_rests_as_long_as_a_read_took_and_shows_the_time_until_empty(sqlite_url):
    table = TableOnSqlite(sqlite_url)
    table.add(State.READY, "resize", [{}])
    table.add(State.READY, "other", [{}] * 50)
    Path("slow.py").write_text(SLOW_REGISTRY)

    async with top(url=sqlite_url, registry=["slow:registry"], interval=0.01) as view:
        for left in (50, 40, 30):
            with closing(sqlite3.connect("queue.db")) as db, db:
                db.execute("DELETE FROM jobs WHERE id > ?", [left + 1])
            await view.shows(f"other v1 no-handler 0 {left}")
        await view.shows(r"█\S*▁ -20 \d+[sm]")
    table.close()

    times = list(map(float, Path("reads").read_text().split()))
    assert min(after - before for before, after in pairwise(times)) >= 1


@piloted
async def test_profiles_keep_their_code_apart_and_a_broken_one_harms_no_other(sqlite_url):
    table = TableOnSqlite(sqlite_url)
    table.add(State.READY, "resize", [{}])
    table.close()
    code = {
        "new": SLOW_REGISTRY.replace('"resize"', '"renamed"'),
        "old": SLOW_REGISTRY,
        "exits": "import os; os._exit(0)",
        "spins": "import re; open('spinning', 'w'); re.match('(a*)*b', 'a' * 99)",
    }
    with open("jobctl.toml", "w") as settings:
        for name, text in code.items():
            Path(name).mkdir()
            Path(name, "app.py").write_text(text)
            print(f"[profiles.{name}]\nurl = {sqlite_url!r}\nfolder = {name!r}", file=settings)
            print("registry = 'app:registry'", file=settings)
    before = descendants(os.getpid())

    async with top() as view:
        await view.shows("new: .*resize v1 no-handler")
        await view.press("s")
        assert "no-handler" not in view.text
        await view.shows("old: .*resize v1 ok")
        await view.press("s")
        await view.shows("exits: .*CANNOT READ")
        await view.press("s")
        while not Path("spinning").exists():
            await view.press("j")
        await view.press("?")
        await view.shows("spins: .*List the keys")
        [reader] = set(descendants(os.getpid())) - set(before)

    assert not is_running(reader)


@pytest.mark.slow
@piloted
async def test_a_queue_is_paused_and_resumed_from_its_row(postgres_url):
    harness = River(postgres_url)
    harness.add(State.READY, "resize", [{}])
    harness.close()

    async with top(url=postgres_url) as view:
        await view.press("3")
        for shown, command in (("no", "pause"), ("paused", "resume")):
            await view.shows(f">default {shown} .* p {command}")
            result = jobctl(*view.commands[command], "--yes", "--url", postgres_url)
            assert result.code == 0, result.text
        await view.shows(">default no ")


@pytest.mark.slow
@piloted
async def test_what_the_store_hides_is_not_shown_as_zero(redis_url):
    harness = CeleryHarness(redis_url)
    harness.add(State.READY, "resize", [{}] * 3, queue="unread")

    def serve(_):
        """Run a worker with no guard, which keeps its running jobs to itself."""
        Celery(broker=redis_url).Worker(pool="solo", without_mingle=True, quiet=True).start()

    with forked_worker(serve):
        async with top(url=redis_url, size=(120, 24)) as view:
            await view.shows(r"resize v1 \? [?0] 3\+ 3 \? ")
            await view.press("3")
            await view.shows(r"unread no \? 3 \? ")
    harness.close()


@piloted
async def test_a_page_that_stops_a_scan_midway_leaves_no_transaction_open(postgres_url):
    table = TableOnPostgres(postgres_url)
    table.seed(State.READY, "resize", {}, 20_000)
    table.close()
    busy = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
        AND pid <> pg_backend_pid() AND backend_type = 'client backend' AND state <> 'idle'"""

    async with top(url=postgres_url, interval=600) as view:
        await view.shows("resize")
        await view.press("enter")
        await view.shows("1 of 200")
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            wait_for(lambda: connection.execute(busy).fetchone() == (0,))


@piloted
async def test_history_has_a_colleague_s_change_and_undoes_it(demo, tmp_path):
    assert jobctl("journal", "init").code == 0
    theirs = ("--journal", tmp_path / "theirs.jsonl", "--note", "bad batch")
    assert jobctl("discard", "send-email", "--yes", *theirs).code == 0

    async with top() as view:
        await view.press("5")
        await view.shows("6 discarded.*bad batch")
        assert run(view.commands["undo"])["restored"] == 6
