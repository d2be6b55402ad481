"""Manifests and fixtures that earlier releases wrote. Each folder is named after its commit."""

import json
import shutil
from pathlib import Path

import pytest

from tests.registry.helpers import load, rule, write
from tests.support.command import installed, jobctl

RELEASED = Path(__file__).parent / "released"
TREES = ("trees.manifest.json", "--registry", "trees:registry")


@pytest.fixture(autouse=True, params=["7dc7aab", "541da58"])
def release(request):
    shutil.copytree(RELEASED / request.param, ".", dirs_exist_ok=True)
    for name in ("shop.py", "trees.py"):
        shutil.copy(RELEASED / name, name)


def change_trees(old, new):
    source = Path("trees.py").read_text()
    assert old in source
    write(source.replace(old, new), "trees.py", header="")


def test_unchanged_code_passes_its_manifest_and_fixtures():
    handlers = ("trees-handlers.manifest.json", "--registry", "trees")
    assert jobctl("manifest", "check", *TREES).code == 0
    assert jobctl("manifest", "check", *handlers).code == 0
    assert jobctl("fixtures", "check", "payloads", "--registry", "trees:registry").code == 0
    assert jobctl("fixtures", "check", "payloads", "--registry", "trees.manifest.json").code == 0


def test_an_unchanged_celery_app_passes_its_manifest():
    # In a process of its own, since Celery shares the tasks of other tests with every new app.
    registries = ("--registry", "shop:app", "--registry", "shop:registry")
    assert installed("manifest", "check", "shop.manifest.json", *registries).code == 0


def test_the_manifest_judges_shared_and_recursive_types():
    judge = load("trees.manifest.json")

    def page(cell):
        return {"kind": "page", "blocks": [{"kind": "row", "cells": [cell]}]}

    assert rule(judge, "page", page({"kind": "text", "words": "a"})).verdict == "ok"
    assert rule(judge, "page", page({"kind": "text", "text": "a"})).verdict == "lossy"
    assert rule(judge, "page", page({"kind": "image"})).verdict == "undecodable"
    assert rule(judge, "page", page({"kind": "text", "words": 1})).detail == (
        "field 'blocks[].cells[].words' should be string, found integer"
    )
    order = {"billing": {"city": "a"}, "shipping": {}}
    assert rule(judge, "order", order).detail == "field 'shipping.city' is missing (string)"


def test_a_change_to_a_shared_type_is_found_at_each_use():
    change_trees("street: str", "road: str")

    findings = jobctl("manifest", "check", *TREES, "--json").json["findings"]

    assert [each["field"] for each in findings if each["breaking"]] == [
        "billing.street",
        "shipping.street",
        "by_name.*.street",
    ]


def test_retiring_one_use_of_a_shared_type_leaves_the_others_breaking():
    change_trees("street: str", "road: str")
    change_trees('payload("order")', 'payload("order", retired=["billing.street"])')

    findings = jobctl("manifest", "check", *TREES, "--json").json["findings"]

    breaking = [each["field"] for each in findings if each["breaking"]]
    assert breaking == ["shipping.street", "by_name.*.street"]


def test_the_next_write_has_a_shared_type_once_and_keeps_the_format():
    change_trees("    city: str\n", "    city: str\n    floor: int = 0\n")

    assert jobctl("manifest", "write", *TREES).code == 0

    text = Path("trees.manifest.json").read_text()
    assert text.count('"street"') == 1
    assert json.loads(text)["format"] == 1
    assert jobctl("manifest", "check", *TREES).code == 0
