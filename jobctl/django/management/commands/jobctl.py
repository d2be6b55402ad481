"""`manage.py jobctl`, which hands its arguments on as they are."""

import os
import shlex
import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from jobctl.cli.main import main, run


class Command(BaseCommand):  # type: ignore[misc]
    help = "Find, explain and requeue the background jobs that a deploy stranded."
    # A failing check must not keep anyone from the queue.
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        _divert_pending_output()
        # manage.py has acted on these already.
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        djangos, arguments = parser.parse_known_args(argv[2:])
        kept = [f"--{name}={value}" for name, value in vars(djangos).items() if value]
        run(arguments, shlex.join([*_as_typed(argv[0]), argv[1], *kept]))

    def print_help(self, prog_name: str, subcommand: str) -> None:
        main(["--help"], f"{prog_name} {subcommand}")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def handle(self, *arguments: str, **options: Any) -> None:
        """Run the command for `call_command`, whose caller goes on afterwards."""
        out, err = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        with redirect_stdout(out), redirect_stderr(err):
            code = main(arguments, "python manage.py jobctl")
        if code:
            raise CommandError(f"jobctl exited with {code}.", returncode=code)


def _as_typed(script: str) -> list[str]:
    """Return what comes before `jobctl` in a command to paste."""
    if os.path.basename(script) == "__main__.py":
        return ["python", "-m", "django"]
    is_run_directly = os.sep in script and os.access(script, os.X_OK)
    return [script] if is_run_directly else [sys.orig_argv[0], script]


def _divert_pending_output() -> None:
    """Flush to standard error what the project printed as it loaded, which would spoil JSON."""
    with suppress(OSError):
        saved = os.dup(1)
        os.dup2(2, 1)
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
