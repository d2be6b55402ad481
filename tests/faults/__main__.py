"""The long run: `python -m tests.faults [--rounds N] [--repairs | --shared] [LABEL...]`."""

import argparse
import itertools
import logging
import tempfile
from collections import Counter
from contextlib import ExitStack, closing

from tests.faults import two_machines
from tests.faults.cycling import drain_answers
from tests.faults.repairs import repairs_of
from tests.faults.rounds import ACTIONS, faults_of, play, servers
from tests.harnesses import all_harnesses

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("labels", nargs="*")
parser.add_argument("--rounds", type=int, default=100, help="for each store")
parser.add_argument("--checks", type=int, default=1000, help="drain checks for each store")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--repairs", action="store_true", help="edit, cancel and take back instead")
parser.add_argument("--shared", action="store_true", help="undo from two machines instead")
asked = parser.parse_args()
logging.disable(logging.ERROR)  # a guard reports each job that it parks

with ExitStack() as stack:
    running = servers(stack, ("postgres", "redis"))
    played, struck = Counter(), Counter()
    for harness in all_harnesses():
        if asked.labels and harness.label not in asked.labels:
            continue
        server = running.get(harness.engine)
        actions = repairs_of(harness) if asked.repairs else dict.fromkeys(ACTIONS)
        faults = faults_of(harness)
        if asked.shared:
            faults, actions = [two_machines.FAULT], {two_machines.ACTION: two_machines.SharedUndo}
        if not actions:
            continue
        cases = itertools.cycle(itertools.product(faults, actions))
        for number, (fault, action) in enumerate(itertools.islice(cases, asked.rounds)):
            try:
                seed = f"{asked.seed}-{number}"
                struck[fault] += play(harness, server, fault, action, seed, actions[action])
            except BaseException:
                print(f"Failed: {harness.label}, {fault}, {action}, round {number}")
                raise
            played[fault] += 1
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with closing(
            harness(server.new_database() if server else f"sqlite:///{folder}/q")
        ) as queue:
            answers = drain_answers(queue, asked.checks)
        assert not answers[True], f"{harness.label} said drained {answers[True]} times"
        print(
            f"{harness.label}: {asked.rounds} rounds held; drain checks {dict(answers)}", flush=True
        )
    for fault, count in played.items():
        print(f"{fault}: {count} rounds, of which it struck unfinished work in {struck[fault]}")
