"""The manual's examples of calls and verdicts, run as they are written."""

import datetime
import functools
import sys
from types import ModuleType, SimpleNamespace

import dramatiq
import pydantic
import pytest
from dramatiq.brokers.redis import RedisBroker

import jobctl
from jobctl.guards.dramatiq import install
from tests.contract.shortcuts import listed
from tests.support.dramatiq_app import message, parked, working
from tests.support.manual import code_blocks, example_jobs
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def shop(redis_url, monkeypatch):
    """The module that the examples are in. Their `app.task` makes an actor that notes its calls."""

    def task(function, name):
        @jobctl.passes_arguments
        @functools.wraps(function)
        def noted(*args, **kwargs):
            shop.calls.append((name, args, kwargs))

        return dramatiq.actor(noted, actor_name=name, broker=shop.broker)

    shop = ModuleType("shop")
    shop.broker, shop.registry = RedisBroker(url=redis_url, middleware=[]), jobctl.Registry()
    shop.app = SimpleNamespace(task=lambda name: functools.partial(task, name=name))
    shop.calls, shop.datetime, shop.pydantic = [], datetime, pydantic
    monkeypatch.setitem(sys.modules, "shop", shop)
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    return shop


def call_in(text):
    name, _, arguments = text.partition("(")
    return name, *eval(f"(lambda *args, **kwargs: (args, kwargs))({arguments}")


def stored_examples(shop, page, *headings):
    """Run the code under those headings and store each example job. Return the outcomes by id."""
    for code in code_blocks(page, "python", *headings):
        exec(code, vars(shop))
    outcomes = {}
    for version, sent, outcome in example_jobs(page, *headings):
        name, args, kwargs = call_in(sent)
        job = message(name, *args, options={"payload_version": int(version)}, **kwargs)
        outcomes[shop.broker.enqueue(job).message_id] = outcome
    assert outcomes
    return outcomes


def test_what_the_handler_gets(shop):
    outcomes = stored_examples(
        shop, "guards.md", "What the handler gets", "A payload as one mapping"
    )
    refused = {job_id for job_id, outcome in outcomes.items() if outcome == "not called"}
    expected = [call_in(outcome) for job_id, outcome in outcomes.items() if job_id not in refused]
    install(shop.broker, shop.registry)

    with working(shop.broker):
        states = {job_id: job["state"] for job_id, job in parked(len(refused)).items()}
        wait_for(lambda: len(shop.calls) == len(expected))

    assert states == dict.fromkeys(refused, "quarantined")
    assert [shop.calls.count(each) for each in expected] == list(map(expected.count, expected))


def test_several_registries(shop):
    outcomes = stored_examples(shop, "registry.md", "Several registries")

    both = listed("--registry", "shop:broker", "--registry", "shop:registry")
    alone = {job["wire_name"]: job["verdict"] for job in listed("--registry", "shop:registry")}

    assert {job["id"]: job["verdict"] for job in both} == outcomes
    assert (alone["refund"], alone["purge"]) == ("ok", "no-handler")
