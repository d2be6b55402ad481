"""`jobctl demo`."""

import os
import shlex
import subprocess
import sys
from typing import Annotated

from typer import Argument

from jobctl.cli import output
from jobctl.cli.printer import Printer
from jobctl.cli.top import command_with_textual, has_textual
from jobctl.common.option_values import expand_path
from jobctl.demo import make_demo
from jobctl.errors import JobctlError

_TOUR = (
    ("What is there?", "status"),
    ("Which jobs never reached their handler, and why?", "quarantine list"),
    ("Will the stored jobs work with this code?", "decode"),
    ("Can the upcaster for version 1 go?", "drain-status email:welcome --version 1"),
    ("The send-email handler is back. What would a requeue do?", "requeue send-email --dry-run"),
    ("Who is at work?", "workers"),
    ("One worker has gone silent. Can its job go back?", "requeue --stalled --dry-run"),
    (
        "A field was renamed. Can the waiting jobs follow?",
        "edit resize-image --state ready --rename-arg size=width --dry-run",
    ),
)


def demo(
    printer: Printer,
    folder: Annotated[
        str, Argument(metavar="[DIR]", help="Where to make it (jobctl-demo).", show_default=False)
    ] = "jobctl-demo",
) -> int:
    """Makes a SQLite queue, a registry and a jobctl.toml, and runs the main commands on them.
    Running it again resets the queue.

    \b
    Example: jobctl demo
    """
    path = expand_path(folder)
    make_demo(path)
    if printer.wants_json:
        printer.json({"folder": str(path.absolute())})
        return 0
    # The user's own settings may name production, and outrank the demo's file.
    theirs = sorted(name for name in os.environ if name.startswith("JOBCTL_"))
    environment = {name: value for name, value in os.environ.items() if name not in theirs}
    output.say(f"Made a sample queue in {path}. A deploy has stranded some of its jobs.")
    for question, words in _TOUR:
        output.say()
        output.say(f"# {question}", "cyan")
        output.say(f"$ jobctl {words}", "bold cyan")
        sys.stdout.flush()
        command = [sys.executable, "-P", "-m", "jobctl", *words.split()]
        if subprocess.run(command, cwd=path, env=environment, check=False).returncode > 1:
            raise JobctlError(f"The demo stopped. Delete {path} and run it again.")
    output.say()
    output.say("Your turn:", "bold")
    unset = [f"unset {' '.join(theirs)}"] if theirs else []
    commands = ("requeue send-email", "history", "check", "preflight")
    steps = (f"jobctl {words}" for words in commands)
    for line in (*unset, f"cd {shlex.quote(str(path))}", *steps):
        output.say(f"  {line}", wrap=False)
    output.say()
    output.say("Or, in that folder, watch it all live:", "bold")
    output.say(f"  {'jobctl top' if has_textual() else command_with_textual('jobctl')}", wrap=False)
    return 0
