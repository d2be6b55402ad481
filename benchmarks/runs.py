"""Whole processes, timed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
SCRIPTS = HERE / "baselines"
BIN = Path(sys.executable).parent


class WrongAnswer(Exception):
    """A time means nothing unless the work was done."""


def expect(found, wanted, what):
    if found != wanted:
        raise WrongAnswer(f"{what} gave {found!r}, not {wanted!r}")


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str

    @property
    def answer(self):
        return json.loads(self.output)


class Runner:
    def __init__(self, folder):
        self.folder = folder
        self.journal = folder / "journal.jsonl"
        ignored = ("JOBCTL_", "PG", "PYTHON")
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(ignored)},
            "JOBCTL_JOURNAL": str(self.journal),
            "PYTHONPATH": os.pathsep.join(map(str, (SCRIPTS, HERE.parent))),
            # An installed package has its bytecode, which a checkout may lack.
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        }

    def run(self, *command, code=0, **env):
        """`code` is the exit code that is expected, or several."""
        report = self.folder / "report"
        done = subprocess.run(
            [sys.executable, "-I", "-S", HERE / "stopwatch.py", report, *command],
            input="",
            env=self.env | env,
            cwd=self.folder,
            capture_output=True,
            text=True,
        )
        done.check_returncode()
        seconds, cpu_seconds, kibibytes, found = map(float, report.read_text().split())
        if found not in (code if isinstance(code, tuple) else [code]):
            said = (done.stdout + done.stderr)[-2000:]
            raise WrongAnswer(f"{' '.join(map(str, command))} exited {found:.0f}:\n{said}")
        return Run(seconds, cpu_seconds, kibibytes * 1024 / 1e6, done.stdout)

    def jobctl(self, url, *words, code=0):
        self.journal.unlink(missing_ok=True)
        return self.run(BIN / "jobctl", *words, "--url", url, "--json", code=code)

    def script(self, name, *words):
        return self.run(sys.executable, SCRIPTS / f"{name}.py", *words)


def race(rounds, *contenders):
    """The best run of each contender, in turns. A run of over half a minute is not repeated."""
    runs = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, own in zip(contenders, runs, strict=True):
            if not own or own[0].seconds < 30:
                own.append(contender())
    return list(map(min, runs))


def typical(rounds, contender):
    """The median run. Beside one long run, the best of several short ones would mislead."""
    return sorted(contender() for _ in range(rounds))[(rounds - 1) // 2]
