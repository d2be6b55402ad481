"""Virtual environments like an application's, made by uv."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
UV = shutil.which(
    "uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
)


def uv(*words, **options):
    """What uv prints. It trusts the system's certificates, as a package proxy needs."""
    command = [UV, "--quiet", "--system-certs", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Environment:
    """`Environment(folder, "celery[redis]==5.5.*")` is an application's, still without jobctl."""

    def __init__(self, folder, *requirements, python=sys.executable):
        self.bin = Path(folder) / "bin"
        self.python = self.bin / "python"
        uv("venv", "--clear", "--python", python, folder)
        if requirements:
            self.install(*requirements)

    def install(self, *words):
        uv("pip", "install", "--python", self.python, *words)

    def pins(self):
        """Each installed package as `name==version`, but for jobctl."""
        lines = uv("pip", "freeze", "--python", self.python).splitlines()
        return {line for line in lines if "==" in line}

    def add(self, *words):
        """Install more, and fail unless it fits with no pin changed."""
        constraints = self.bin.parent / "pins.txt"
        constraints.write_text("\n".join(self.pins()))
        self.install("--constraint", constraints, *words)

    def add_jobctl(self, extra=""):
        self.add(f"{ROOT}[{extra}]" if extra else ROOT)

    def sync(self, lines):
        """Hold exactly these requirements. What is already there keeps its bytecode."""
        uv("pip", "sync", "--python", self.python, "-", input="\n".join(lines))


def resolve(*requirements, lowest=False, python=sys.executable):
    """One line for each package that would be installed. Give such lines to keep their pins."""
    strategy = "lowest-direct" if lowest else "highest"
    words = ("--python", python, "--resolution", strategy, "--no-header", "--no-annotate")
    with tempfile.NamedTemporaryFile("r", suffix=".txt") as lock:
        uv("pip", "compile", "-", *words, "-o", lock.name, input="\n".join(requirements))
        return Path(lock.name).read_text().splitlines()
