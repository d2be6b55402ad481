"""Changes to messages that Celery wrote, with no worker."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import kombu.serialization
import pytest

from jobctl.model import State
from tests.contract.shortcuts import emails, ids, listed
from tests.harnesses.base import from_now
from tests.harnesses.celery import CeleryHarness
from tests.support.command import jobctl


@pytest.fixture
def queue(redis_url, point_at):
    return point_at(CeleryHarness(redis_url))


def change(*words):
    return jobctl(*words, "--yes", "--json").json


def delivered(queue, key="default"):
    """As Kombu gives them to a worker."""
    entries = reversed(queue.client.lrange(key, 0, -1))
    messages = [queue.producer.channel.message_to_python(json.loads(raw)) for raw in entries]
    for message in messages:
        message.accept = kombu.serialization.prepare_accept_content(["json", "pickle"])
    return messages


@pytest.mark.parametrize("protocol", [1, 2])
def test_every_other_value_survives_in_each_encoding(queue, protocol):
    values = {"at": datetime(2030, 1, 2, tzinfo=UTC), "day": date(2030, 1, 2), "big": 2**80}
    values |= {"price": Decimal("1.10"), "id": UUID(int=1), "blob": b"\xff", "ratio": 0.1}
    queue.app.amqp.create_task_message = queue.app.amqp.task_protocols[protocol]
    for serializer in ("json", "pickle"):
        for codec in (None, "zlib", "bzip2", "lzma"):
            options = {"serializer": serializer, "compression": codec}
            queue.store(
                queue.message("a", {**values, "w": 1}, **options), State.READY, queue.client
            )

    done = change("edit", "a", "--set-name=b", "--rename-arg=w=width", "--set-due=1h", "--force")

    assert done["edited"] == 8
    for message in delivered(queue):
        fields = message.payload if protocol == 1 else message.headers
        kwargs = message.payload["kwargs"] if protocol == 1 else message.payload[1]
        assert repr(kwargs) == repr({**values, "width": 1})
        assert (fields["task"], datetime.fromisoformat(fields["eta"]) > from_now()) == ("b", True)


def test_the_text_for_logs_is_rewritten_and_reveals_no_more_than_it_did(queue):
    for options in ({}, {"kwargsrepr": "hidden"}):
        queue.store(queue.message("a", {"card": "4242"}, **options), State.READY, queue.client)

    change("edit", "a", "--rename-arg=card=pan", "--force")

    shown = [each.headers["kwargsrepr"] for each in delivered(queue)]
    assert shown == ["{'pan': '4242'}", "{'pan': ...}"]


def test_the_others_keep_their_order_in_every_priority_list(queue):
    kept, doomed = {}, {}
    for key in ("default", "default\x06\x163", "default\x06\x169"):
        messages = [queue.message("a" if n % 11 else "b", {"n": n}) for n in range(110)]
        queue.client.lpush(key, *map(json.dumps, messages))
        kept[key], doomed[key] = (
            [m["headers"]["id"] for m in messages if m["headers"]["task"] == name] for name in "ba"
        )

    def order(key):
        return [each.headers["id"] for each in delivered(queue, key)]

    before = {key: order(key) for key in kept}
    assert change("edit", "a", "--set-arg=m=1", "--force")["edited"] == 300
    assert {key: order(key) for key in kept} == before

    done = change("discard", "a", "--state=ready")
    assert {key: order(key) for key in kept} == kept

    assert change("restore", done["archive"])["restored"] == 300
    assert change("edit", "a", "--set-queue=slow")["edited"] == 300
    assert {key: order(key.replace("default", "slow")) for key in kept} == doomed


def test_what_would_break_a_chord_or_expire_is_skipped(queue):
    member = queue.message("member", {}, chord=dict(queue.app.signature("total")))
    for message in (member, queue.message("brief", {}, expires=from_now(hours=1))):
        queue.store(message, State.READY, queue.client)

    assert change("discard", "member", "--state=ready")["skipped"] == {"unsupported": 1}
    assert change("edit", "brief", "--set-due=2h")["skipped"] == {"unsupported": 1}
    assert change("edit", "member", "--set-arg=n=1", "--force")["edited"] == 1
    assert len(ids("total")) == 1


def test_a_job_of_an_unknown_holder_or_with_an_unseen_copy_is_claimed(queue):
    held, again = (queue.message("a", {}, eta=from_now(hours=1)) for _ in range(2))
    queue.claim(held, queue.client)
    again["properties"]["delivery_info"]["redelivered"] = True
    queue.store(again, State.READY, queue.client)
    queue.client.config_set("timeout", 300)  # so a worker need not have a connection
    try:
        assert change("edit", "a", "--set-due=now")["skipped"] == {"claimed": 2}
        steps = [each["next_step"] for each in change("discard", "a", "--state=scheduled")["skips"]]
        assert any("If it has died" in step for step in steps)
        assert not any("Stop that worker" in step for step in steps)
    finally:
        queue.client.config_set("timeout", 0)

    named = ("requeue", "--stalled", "--id", held["headers"]["id"], "--force")
    assert change(*named)["requeued"] == 1
    assert [job["native_state"] for job in listed()] == ["queued"] * 2


def test_a_drain_suggests_only_what_can_be_done_for_a_stalled_job(queue):
    message = queue.message("a", {})
    queue.hold(message, queue.guarded_worker(from_now(minutes=-10)))

    def suggested():
        return (
            jobctl("drain-status", "a", *queue.drain_flags).text.split("Next: jobctl ")[1].split()
        )

    assert suggested()[0] == "list"  # a requeue would need a registry
    queue.acknowledge(message)
    assert suggested()[:2] == ["discard", "--stalled"]
    assert change(*suggested()[:-1])["discarded"] == 1
    assert ids() == []


def test_a_worker_that_wakes_after_the_plan_keeps_its_jobs(queue, monkeypatch):
    silent = queue.guarded_worker(from_now(minutes=-10))
    queue.hold(queue.message("a", {}), silent)

    def agree(*_):
        queue.last_seen(silent, from_now())
        return True

    monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", agree)

    assert change("requeue", "--stalled", "--force")["skipped"] == {"claimed": 1}


def test_a_delayed_job_that_starts_after_the_plan_is_not_changed(queue, monkeypatch):
    holding = queue.hold(queue.message("a", emails(1)[0], eta=from_now(hours=1)), queue.holder)
    monkeypatch.setattr(
        "jobctl.cli.change_dialog.Terminal.agrees_to", lambda *_: queue.holder.start(holding)
    )

    assert change("edit", "a", "--set-arg=to=b", "--force")["skipped"] == {"claimed": 1}
