"""Holds jobctl's answers against what the worker did."""

from collections import Counter

from tests.deploys.drawing import HARMLESS
from tests.deploys.playing import MANIFEST, NO_MANIFEST, VOUCHED

WRONG_YES, FALSE_ALARM = "wrong yes", "false alarm"

# The only cases in which a yes over a broken job is no fault. Each is counted.
NO_PAYLOAD = "preflight, with no manifest and --ignore unseen: the store kept no job"
NO_NAMES = "preflight, likewise: arguments that are stored by position fit other parameters"
NO_FAILURE = "check: each job succeeded, without one of its values"
NO_TRACE = "check: the store kept nothing of the failed jobs"
PLAIN_ERROR = "check: the store kept only an error that any handler could raise"
EXEMPTIONS = (NO_PAYLOAD, NO_NAMES, NO_FAILURE, NO_TRACE, PLAIN_ERROR)


def judge(outcome, system):
    """Return a sentence for each wrong answer, and the counts that the rates are made of."""
    if outcome.broke_a_job:
        kind, fault = "broke", WRONG_YES
        wrong, exemptions = _wrong_yeses(outcome, system)
    elif outcome.deploy.change in HARMLESS:
        kind, fault = "harmless", FALSE_ALARM
        wrong, exemptions = _false_alarms(outcome), []
    else:
        # Such as a new type hint that nothing enforces. Either answer can be defended.
        return [], Counter(["neither"])
    assert kind == "harmless" or outcome.deploy.change not in HARMLESS, "a harmless deploy failed"
    tally = Counter([kind, *exemptions])
    if wrong:
        tally[fault] += 1
    return [f"{fault} from {command}: {answer.text}" for command, answer in wrong], tally


def _wrong_yeses(outcome, system):
    wrong, exemptions = [], []
    for way, answer in outcome.preflights.items():
        if answer.code != 0:
            continue
        if way == VOUCHED and not _shows_the_change(system):
            exemptions.append(NO_PAYLOAD)
        elif way == VOUCHED and not outcome.failed and system.settings.get("positional"):
            exemptions.append(NO_NAMES)
        else:
            wrong.append((f"preflight {way}", answer))
    if outcome.check.code == 0:
        if why := system.hides_failures if outcome.failed else NO_FAILURE:
            exemptions.append(why)
        else:
            wrong.append(("check", outcome.check))
    return wrong, exemptions


def _shows_the_change(system):
    """Return whether the store held, before the deploy, a sign of the jobs that it would break."""
    is_counted = system.guarded and system.deploy.drops_a_name
    return system.deploy.traffic == "backlog" or system.shows_traffic or is_counted


def _false_alarms(outcome):
    """With no manifest, "cannot tell" is right until the user vouches for what is unseen."""
    last_way = VOUCHED if VOUCHED in outcome.preflights else NO_MANIFEST
    answers = [(f"preflight {way}", outcome.preflights[way]) for way in (MANIFEST, last_way)]
    answers.append(("check", outcome.check))
    return [(command, answer) for command, answer in answers if answer.code != 0]
