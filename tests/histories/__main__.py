"""The long run: `python -m tests.histories --histories 200`.

A seed fixes what is done and when. What the workers make of it depends on timing too.
"""

import argparse
import gc
import importlib
import itertools
import os
import pkgutil
import shutil
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import jobctl.formats.worker_records

# A history lasts seconds, so a worker must fall silent in one. Other modules import these.
jobctl.formats.worker_records.BEAT = 0.3
jobctl.formats.worker_records.SILENCE = timedelta(seconds=1.2)

from tests.histories.asking import BLINDFOLDS  # noqa: E402
from tests.histories.drawing import KINDS  # noqa: E402
from tests.histories.playing import Outcome, play  # noqa: E402
from tests.histories.systems import SETUPS  # noqa: E402
from tests.support.servers import Postgres  # noqa: E402
from tests.support.workers import forking  # noqa: E402

SHORTER_WAITS = {
    "jobctl.operations.requeue.SHORTEST_WATCH": 0,
    "jobctl.systems.celery.remote_control.PATIENCE": 0.7,
    "jobctl.systems.celery.workers._RECONNECTS_WITHIN": timedelta(seconds=10),
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", help=", ".join(SETUPS))
    parser.add_argument("--histories", type=int, help="in all; by default one for each label")
    parser.add_argument("--seed", type=int, default=1, help="of each label's first history")
    parser.add_argument("--at-a-time", type=int, default=3)
    parser.add_argument("--only", action="append", choices=KINDS, help="draw only these")
    parser.add_argument("--without", choices=BLINDFOLDS, help="take this evidence away")
    asked = parser.parse_args()
    if unknown := set(asked.labels) - set(SETUPS):
        parser.error(f"no such label: {', '.join(unknown)}")
    return asked


def import_jobctl():
    """Once, and not in each of the processes that are forked."""
    for module in pkgutil.walk_packages(jobctl.__path__, "jobctl."):
        if "django" not in module.name and not module.name.endswith(
            ("__main__", "testing", "_auto")
        ):
            importlib.import_module(module.name)
    gc.freeze()


def play_in_a_folder(kinds, blank_postgres, case):
    folder = Path(tempfile.mkdtemp(prefix="jobctl-history-"))
    os.environ["JOBCTL_JOURNAL"] = str(folder / "journal.jsonl")
    try:
        with chdir(folder):
            outcome = play(*case, kinds, folder, blank_postgres)
    except Exception:
        outcome = Outcome([f"It could not be played. {traceback.format_exc()}"], Counter())
    if not outcome.faults:
        shutil.rmtree(folder)
    return outcome, folder


def main():
    asked = arguments()
    labels = asked.labels or list(SETUPS)
    every = ((label, seed) for seed in itertools.count(asked.seed) for label in labels)
    cases = list(itertools.islice(every, asked.histories or len(labels)))
    for name in [name for name in os.environ if name.startswith(("JOBCTL_", "PG"))]:
        del os.environ[name]
    import_jobctl()
    tallies = defaultdict(Counter)
    with ExitStack() as stack:
        for target, span in SHORTER_WAITS.items():
            stack.enter_context(patch(target, span))
        if asked.without:
            stack.enter_context(BLINDFOLDS[asked.without]())
        blank = Postgres()
        stack.callback(shutil.rmtree, blank.folder)
        if any(SETUPS[label][0].engine == "postgres" for label in labels):
            blank.command()  # which makes its data folder
        pool = stack.enter_context(ProcessPoolExecutor(asked.at_a_time, forking))
        outcomes = pool.map(partial(play_in_a_folder, asked.only or KINDS, blank.data), cases)
        for (label, seed), ((faults, tally), folder) in zip(cases, outcomes, strict=True):
            tallies[label].update(tally, histories=1, failed=int(bool(faults)))
            if faults:
                print(f"{label} --seed {seed}, in {folder}:", *faults, sep="\n  ", flush=True)
    total = sum(tallies.values(), Counter())
    for label, tally in {**tallies, "all": total}.items():
        print(f"{label}:", ", ".join(f"{key} {count}" for key, count in sorted(tally.items())))
    return bool(total["failed"])


sys.exit(main())
