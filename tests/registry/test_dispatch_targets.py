"""Verdicts on a task that only calls another, and on the classes that it calls."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from jobctl.compat import manifest
from jobctl.config.registry_loader import combine, load_checker
from jobctl.guards.admission import Gate
from jobctl.model import Call, Job
from jobctl.registry.signatures import Signature

OPS = """
import celery, jobctl

app = celery.Celery(set_as_current=False)

def run_job(path, *args, **kwargs): ...
def keywords_only(path, **kwargs): ...
def helper(site): ...

@jobctl.extra_keywords("*")
def declared(path, *args, **kwargs): ...

app.task(name="ops.run_job", shared=False)(run_job)

class Backup:
    def run(self, *, site): ...

class Open:
    def run(self, **variables): ...

class Built:
    def __init__(self, site): ...
    def run(self): ...

class Plain: ...
"""


@pytest.fixture
def load():
    Path("ops.py").write_text(OPS)
    yield lambda spec, **more: load_checker(
        [spec], folder=Path.cwd(), timeout=5, systems=["celery"], **more
    )
    sys.modules.pop("ops", None)


def verdict(checker, name, *args, via=None, **kwargs):
    return checker.check([replace(Job.bare(name, 1, Call(args, kwargs)), via=via)])[0].verdict


@pytest.mark.parametrize("spec", ["ops", "ops:app"])
def test_a_catch_all_that_is_given_an_import_path_is_unchecked(load, spec):
    code = load(spec)
    for checker in (code, combine([manifest.as_registry(manifest.describe(code))])):
        assert verdict(checker, "ops.run_job", "ops.Backup", site=1) == "unchecked"
        assert verdict(checker, "ops.run_job", path="ops:backup") == "unchecked"
        assert verdict(checker, "ops.run_job", "ann@example.com") == "ok"
        assert verdict(checker, "ops.run_job", "ops.Backup", via="outer") == "ok"
        assert verdict(checker, "ops.run_job") == "undecodable"


def test_other_handlers_are_not_doubted_and_a_guard_runs_the_job(load):
    checker = load("ops")
    assert verdict(checker, "ops.declared", "ops.Backup") == "ok"
    assert verdict(checker, "ops.keywords_only", "ops.Backup") == "ok"
    call = Call(["ops.Backup"], {})
    assert Gate().admit("ops.run_job", call, 1, Signature.of(sys.modules["ops"].run_job)) is call


@pytest.mark.parametrize("spec", ["ops", "ops:app"])
@pytest.mark.parametrize(
    ("name", "kwargs", "expected"),
    [
        ("ops.Backup", {"site": 1}, "ok"),
        ("ops.Backup", {"place": 1}, "undecodable"),
        ("ops.Backup", {}, "undecodable"),
        ("ops.Gone", {}, "no-handler"),
        ("ops.Open", {"place": 1}, "unchecked"),
        ("ops.Built", {}, "unchecked"),
        ("ops.Plain", {}, "unchecked"),
    ],
)
def test_an_inner_class_is_judged_by_its_run_method(load, spec, name, kwargs, expected):
    for checker in (load(spec), load(spec, has_dispatchers=True)):
        assert verdict(checker, name, via="ops.run_job", **kwargs) == expected


def test_a_manifest_judges_a_class_as_the_code_does(load):
    written = manifest.describe(load("ops"), ["ops.Backup", "ops.Plain"])
    checker = combine([manifest.as_registry(written)])
    assert verdict(checker, "ops.Backup", via="ops.run_job", site=1) == "ok"
    assert verdict(checker, "ops.Backup", via="ops.run_job") == "undecodable"
    assert verdict(checker, "ops.Plain", via="ops.run_job") == "unchecked"
