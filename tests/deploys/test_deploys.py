"""A brief run of the deploys. `python -m tests.deploys` has the long one."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.deploys import rules
from tests.deploys.drawing import Deploy
from tests.deploys.playing import MANIFEST, NO_MANIFEST, VOUCHED, Outcome
from tests.deploys.systems import SETUPS
from tests.histories.test_histories import TOOLCHAINS
from tests.support.command import Result
from tests.support.servers import ROOT

GROUPS = {name: [each for each in SETUPS if each.startswith(name)] for name in TOOLCHAINS}
GROUPS["python"] = [each for each in SETUPS if not each.startswith(tuple(TOOLCHAINS))]


def deploys(*words):
    """Run them in a process of its own, which no other test has left an app or a guard in."""
    command = [sys.executable, "-m", "tests.deploys", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(
    ("changes", "rate"),
    [
        (("move-handler", "add-required"), "wrong yes in 0 of {} that broke a job"),
        (("add-optional", "add-handler"), "false alarm in 0 of {} harmless"),
    ],
    ids=["breaking", "harmless"],
)
def test_the_answers_agree_with_the_worker(group, changes, rate):
    if group in TOOLCHAINS:
        TOOLCHAINS[group]()

    done = deploys(*GROUPS[group], *(f"--change={each}" for each in changes))

    assert done.returncode == 0, done.stdout + done.stderr
    assert rate.format(len(GROUPS[group])) in done.stdout.partition("all: ")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words", "fault"),
    [
        ("recent", "rq --change=move-handler --traffic=kept", f"preflight {VOUCHED}:"),
        ("dropped", "celery --change=remove-handler --traffic=backlog", "check:"),
    ],
)
def test_the_deploys_notice_when_evidence_is_not_read(source, words, fault, tmp_path, monkeypatch):
    # A deploy that fails leaves its folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    done = deploys(*words.split(), "--without", source)

    assert done.returncode == 1, done.stdout + done.stderr
    assert f"wrong yes from {fault}" in done.stdout


@pytest.mark.parametrize(
    ("change", "traffic", "failed", "codes", "counted"),
    [
        # The exit codes are those of the three ways to ask preflight, and then of check.
        ("none", "kept", 0, (0, 3, 0, 0), {"harmless"}),
        ("none", "kept", 0, (3, 3, 0, 0), {"harmless", rules.FALSE_ALARM}),
        ("none", "kept", 0, (0, 3, 1, 0), {"harmless", rules.FALSE_ALARM}),
        ("none", "kept", 0, (0, 3, 0, 1), {"harmless", rules.FALSE_ALARM}),
        ("rename", "kept", 0, (1, 3, 0, 0), {"neither"}),
        ("rename", "kept", 1, (1, 3, 1, 2), {"broke"}),
        ("rename", "kept", 1, (1, 3, 0, 2), {"broke", rules.WRONG_YES}),
        ("rename", "kept", 1, (1, 3, 1, 0), {"broke", rules.WRONG_YES}),
        ("rename", "deleted", 1, (1, 3, 0, 2), {"broke", rules.NO_PAYLOAD}),
        ("rename", "deleted", 1, (0, 3, 1, 2), {"broke", rules.WRONG_YES}),
        ("rename", "deleted", 1, (1, 0, 1, 2), {"broke", rules.WRONG_YES}),
    ],
)
def test_the_rules_count_each_kind_of_answer(change, traffic, failed, codes, counted):
    deploy = Deploy(change, traffic, orders=1)
    *preflights, check = (Result(code, "", "") for code in codes)
    answers = dict(zip((MANIFEST, NO_MANIFEST, VOUCHED), preflights, strict=True))
    system = SimpleNamespace(
        deploy=deploy, guarded=False, shows_traffic=traffic == "kept", hides_failures=None
    )

    faults, tally = rules.judge(Outcome(deploy, failed, 0, answers, check), system)

    assert set(tally) == counted
    assert bool(faults) == bool(counted & {rules.WRONG_YES, rules.FALSE_ALARM})
