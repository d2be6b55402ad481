"""Deploys drawn from a seed, on real workers: `python -m tests.deploys --deploys 300`.

1. If a deploy broke a job, `preflight` did not say yes beforehand and `check` is not OK afterwards.
2. If it was harmless, `preflight` said yes and `check` is OK.
"""

import argparse
import gc
import importlib
import itertools
import os
import pkgutil
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psycopg

import jobctl
from tests.deploys import rules
from tests.deploys.drawing import CHANGES, TRAFFIC, draw
from tests.deploys.evidence import SOURCES, without
from tests.deploys.playing import play
from tests.deploys.systems import SETUPS
from tests.support.servers import Postgres, Redis
from tests.support.workers import forking

UNPLAYED = "could not be played"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", metavar="SYSTEM", help=", ".join(SETUPS))
    parser.add_argument("--deploys", type=int, help="in all; by default one for each system")
    parser.add_argument("--seed", type=int, default=1, help="of each system's first deploy")
    parser.add_argument("--at-a-time", type=int, default=4)
    parser.add_argument("--change", action="append", choices=CHANGES, help="draw only these")
    parser.add_argument("--traffic", action="append", choices=TRAFFIC, help="draw only these")
    parser.add_argument("--without", choices=SOURCES, help="take this evidence away")
    asked = parser.parse_args()
    asked.labels = asked.labels or list(SETUPS)
    for label in asked.labels:
        if label not in SETUPS:
            parser.error(f"no such system: {label}")
        if not changes_for(label, asked):
            parser.error(f"the application on {label} has no such change")
    return asked


def changes_for(label, asked):
    return [each for each in SETUPS[label][0].changes if each in (asked.change or CHANGES)]


def import_jobctl():
    """Import it once, and not in each of the processes that are forked."""
    for module in pkgutil.walk_packages(jobctl.__path__, "jobctl."):
        # Importing a module `*_auto` would guard every application.
        has_effects = module.name.endswith(("__main__", "testing", "_auto"))
        if "django" not in module.name and not has_effects:
            importlib.import_module(module.name)
    gc.freeze()


def make_templates(stack, labels):
    """Start Postgres if it is needed, and return the URL of a migrated database for each system."""
    systems = {SETUPS[label][0] for label in labels if SETUPS[label][0].engine == "postgres"}
    if not systems:
        return {}
    server = stack.enter_context(Postgres())
    templates = {system: server.new_database() for system in systems}
    for system, url in templates.items():
        system.migrate(url)
    return templates


@contextmanager
def empty_store(template, name):
    """Yield the URL of a copy of the template, or with none, of a Redis server of its own."""
    if not template:
        with Redis() as server:
            yield server.url()
        return
    server, _, original = template.rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as admin:
        admin.execute(f'CREATE DATABASE "{name}" TEMPLATE {original}')
        yield f"{server}/{name}"
        admin.execute(f'DROP DATABASE "{name}" WITH (FORCE)')


def play_and_judge(asked, templates, case):
    """Return the lines that report a faulty deploy, and the deploy's counts."""
    label, seed = case
    kind, guarded = SETUPS[label]
    dice = random.Random(f"{label} {seed}")
    deploy = draw(dice, changes_for(label, asked), asked.traffic or TRAFFIC)
    folder = Path(tempfile.mkdtemp(prefix="jobctl-deploy-"))
    with empty_store(templates.get(kind), f"{label}-{seed}") as url:
        system = kind(url, folder, deploy, dice, guarded=guarded)
        try:
            faults, tally = rules.judge(play(system), system)
        except Exception:
            faults, tally = [f"It {UNPLAYED}. {traceback.format_exc()}"], Counter([UNPLAYED])
    if not faults:
        shutil.rmtree(folder)
        return [], tally
    return [f"{label} --seed {seed}, in {folder}: {deploy} {system.settings}", *faults], tally


def print_rates(tallies):
    total = sum(tallies.values(), Counter())
    for label, tally in {**tallies, "all": total}.items():
        print(
            f"{label}: {rules.WRONG_YES} in {tally[rules.WRONG_YES]} of {tally['broke']} that broke"
            f" a job, {rules.FALSE_ALARM} in {tally[rules.FALSE_ALARM]} of {tally['harmless']}"
            f" harmless, {tally['neither']} neither, {tally[UNPLAYED]} unplayed"
        )
    for exemption in rules.EXEMPTIONS:
        where = [
            f"{label} {tally[exemption]}" for label, tally in tallies.items() if tally[exemption]
        ]
        print(f"exempt, {exemption}: {total[exemption]}", *where, sep="; ")


def main():
    asked = arguments()
    every = ((label, seed) for seed in itertools.count(asked.seed) for label in asked.labels)
    cases = list(itertools.islice(every, asked.deploys or len(asked.labels)))
    for name in [name for name in os.environ if name.startswith(("JOBCTL_", "PG", "DJANGO_"))]:
        del os.environ[name]
    import_jobctl()
    tallies, has_faults = defaultdict(Counter), False
    with ExitStack() as stack:
        if asked.without:
            stack.enter_context(without(asked.without))
        templates = make_templates(stack, asked.labels)
        pool = stack.enter_context(ProcessPoolExecutor(asked.at_a_time, forking))
        results = pool.map(partial(play_and_judge, asked, templates), cases)
        for (label, _), (report, tally) in zip(cases, results, strict=True):
            tallies[label].update(tally)
            if report:
                has_faults = True
                print(*report, sep="\n  ", flush=True)
    print_rates(tallies)
    return int(has_faults)


sys.exit(main())
