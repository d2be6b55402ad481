"""Runs jobctl: in this process for speed, or as the installed command."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from typer.testing import CliRunner

JOBCTL = str(Path(sys.executable).with_name("jobctl"))


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def text(self):
        """Both streams, with line wrapping undone."""
        return " ".join((self.out + self.err).split())


def jobctl(*arguments, stdin=None):
    from jobctl.cli.main import app

    words = [str(argument) for argument in arguments]
    result = CliRunner().invoke(app, words, input=stdin, catch_exceptions=False, prog_name="jobctl")
    return Result(result.exit_code, result.stdout, result.stderr)


def installed(*arguments, stdin="", **options):
    words = [JOBCTL, *map(str, arguments)]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)
