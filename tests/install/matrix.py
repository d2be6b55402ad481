"""Runs each system's story and guard tests on each supported release, and prints the matrix.

A row is taken if it has all the words of any one argument, which commas separate:

    scripts/matrix                       every row
    scripts/matrix oldest                what scripts/test runs
    scripts/matrix rq,2.6 celery py3.14  one release of RQ, every Celery, and all on Python 3.14
"""

import argparse
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.install.releases import RELEASES, documented, requirements
from tests.support.environments import ROOT, Environment, resolve

AT_A_TIME = 2
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.14"
CORE = "core"  # the quick tests that are about no one system
_FOLDERS = ("systems", "guards", "differential", "django", "registry")
_CORE_FOLDERS = ("cli", "registry", "formats", "guards", "connections")
# Linters are not needed, hiredis and Textual are optional, and a row chooses the rest for itself.
_NOT_TOOLS = {
    *("import-linter", "mypy", "ruff", "types-python-dateutil", "uv"),
    *("hiredis", "textual", *RELEASES),
}


@dataclass(frozen=True)
class Row:
    system: str
    release: str = "-"
    python: str = OLDEST_PYTHON
    is_oldest: bool = False  # with the lowest release of all that jobctl depends on

    @property
    def words(self):
        return [self.system, self.release, f"py{self.python}", *["oldest"] * self.is_oldest]

    def lock(self):
        """Each package of the row's environment. The tests import all four libraries."""
        python, wanted = interpreter(self.python), [f"-e {ROOT.as_uri()}[postgres]"]
        wanted.append("sqlalchemy>=2.0.10")  # the least that a SQL store takes
        for system, releases in RELEASES.items():
            if system == self.system:
                wanted += requirements(system, self.release)
            else:
                # The core's tests import every guard.
                oldest = documented()[system][1] if self.system == CORE else releases[0]
                wanted += requirements(system, oldest) if self.is_oldest else [system]
        if self.system == "procrastinate":
            wanted.append("psycopg>=3.1.8")  # the least that the tests' Django takes
        if self.is_oldest:
            wanted = resolve(*wanted, lowest=True, python=python)
        return resolve(*wanted, *_tools(), python=python)

    def selection(self):
        """Arguments for pytest. The acceptance test builds an environment of its own."""
        if self.system == CORE:
            no_system = " and ".join(f"not {system}" for system in RELEASES)
            return [*self._files(_CORE_FOLDERS), "-k", no_system, "-m", "not slow"]
        return [*self._files(_FOLDERS), "-k", f"{self.system} and not acceptance"]

    def _files(self, folders):
        others = set(RELEASES) - {self.system}
        files = (file for each in folders for file in (ROOT / "tests" / each).rglob("test_*.py"))
        return sorted(file for file in files if not others & set(file.stem.split("_")))


def rows():
    oldest = documented()
    found = [Row(CORE, is_oldest=True), Row(CORE, python=NEWEST_PYTHON)]
    for system, releases in RELEASES.items():
        found += [Row(system, each, is_oldest=each in oldest[system][:2]) for each in releases]
        found.append(Row(system, releases[-1], NEWEST_PYTHON))
    return found


def _tools():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tools = project["optional-dependencies"]["test"]
    return [each for each in tools if re.match(r"[\w-]+", each)[0] not in _NOT_TOOLS]


@cache
def interpreter(version):
    if sys.version.startswith(f"{version}."):
        return sys.executable
    folder = ROOT / f".tools/python{version}"
    if not folder.exists() and shutil.which("micromamba"):
        create = ("create", "-y", "-q", "-p", folder, "-c", "conda-forge", f"python={version}")
        subprocess.run(["micromamba", *create], check=True)
    # Given only a version, uv finds or downloads it.
    return str(folder / "bin/python") if folder.exists() else version


def run(row, environment, more):
    """Whether the row passed, and pytest's last line."""
    try:
        environment.sync(row.lock())
    except AssertionError as error:
        print(f"\n{' '.join(row.words)}\n{error}", file=sys.stderr)
        return False, "does not install"
    command = [environment.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += ["--disable-warnings", *row.selection(), *more]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    summary = done.stdout.strip().rpartition("\n")[2]
    has_passed = done.returncode == 0 and "passed" in summary
    if not has_passed or more:
        print(f"\n{' '.join(row.words)}\n{done.stdout}{done.stderr}", file=sys.stderr)
    return has_passed, re.sub(r", \d+ (?:deselected|warnings?)| \(\d+:.*", "", summary)


def main():
    parser = argparse.ArgumentParser(
        "scripts/matrix", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("choices", nargs="*", metavar="WORDS")
    parser.add_argument("--pytest", action="append", default=[], help="as in --pytest=-x")
    given = parser.parse_args()
    chosen = set() if given.choices else set(rows())
    for choice in given.choices:
        if not (taken := {row for row in rows() if set(choice.split(",")) <= set(row.words)}):
            parser.error(f"no row has the words {choice}")
        chosen |= taken

    started, results = time.monotonic(), {}
    with tempfile.TemporaryDirectory(prefix="jobctl-matrix-") as folder:
        for python in sorted({row.python for row in chosen}):
            # Rows take turns in a few environments, which spares compiling most packages again.
            idle = queue.SimpleQueue()
            for lane in range(AT_A_TIME):
                idle.put(Environment(Path(folder, f"{python}-{lane}"), python=interpreter(python)))

            def take_turn(row, idle=idle):
                environment = idle.get()
                try:
                    results[row] = run(row, environment, given.pytest)
                finally:
                    idle.put(environment)
                print(f"{' '.join(row.words)}: {results[row][1]}", file=sys.stderr)

            due = [row for row in rows() if row in chosen and row.python == python]
            with ThreadPoolExecutor(AT_A_TIME) as threads:
                list(threads.map(take_turn, sorted(due, key=lambda row: not row.is_oldest)))

    print("\n| System | Release | Python | Dependencies | Result | Tests |\n" + "|---" * 6 + "|")
    for row in filter(results.__contains__, rows()):
        has_passed, summary = results[row]
        cells = (row.system, row.release, row.python, "lowest" if row.is_oldest else "newest")
        print(f"| {' | '.join(cells)} | {'ok' if has_passed else 'FAILED'} | {summary} |")
    print(f"\n{len(results)} rows in {time.monotonic() - started:.0f} s")
    return int(not all(has_passed for has_passed, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
