"""Runs jobctl: in this process for speed, or as the installed command."""

import io
import json
import os
import pty
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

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


def jobctl(*arguments, stdin=None, program="jobctl"):
    from jobctl.cli.main import main

    given = stdin if isinstance(stdin, bytes) else (stdin or "").encode()
    streams = {
        "stdin": io.TextIOWrapper(io.BytesIO(given), "utf-8"),
        "stdout": io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True),
        "stderr": io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True),
    }
    with patch.multiple(sys, **streams):
        code = main([str(argument) for argument in arguments], program)
    return Result(code, *(streams[key].buffer.getvalue().decode() for key in ("stdout", "stderr")))


def installed(*arguments, stdin="", **options):
    words = [JOBCTL, *map(str, arguments)]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def answered(answer, *arguments, typed_early=""):
    """Run the installed command with a keyboard, and type the answer once it has asked."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed_early.encode())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([JOBCTL, *arguments], stdin=terminal, **pipes) as process:
        asked = b""
        while b"[y/N]" not in asked and (chunk := os.read(process.stderr.fileno(), 4096)):
            asked += chunk
        os.write(keyboard, f"{answer}\n".encode())
        out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    return Result(process.returncode, out.decode(), (asked + err).decode())
