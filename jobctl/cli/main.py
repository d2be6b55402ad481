"""The entry point, and the list of commands. A command's module loads only when it is run."""

import gc
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeAlias

import typer
from typer.core import TyperCommand, TyperGroup

from jobctl.cli import completion
from jobctl.cli.conversion import LazyConversion
from jobctl.cli.options import SETTINGS_WITH_A_VALUE
from jobctl.redaction import redact

# A name, its summary, and either "module:function" or more commands.
Commands: TypeAlias = Mapping[str, tuple[str, "str | Commands"]]

COMMANDS: Commands = {
    "status": ("Count jobs per wire name, version and state.", "status:status"),
    "list": ("List jobs, causes first.", "listing:list_all"),
    "quarantine": (
        "List jobs that never reached their handler.",
        {"list": ("List jobs that never reached their handler.", "listing:list_quarantined")},
    ),
    "dead": (
        "List jobs that ran and are out of attempts.",
        {"list": ("List jobs that ran and are out of attempts.", "listing:list_dead")},
    ),
    "show": ("Show one job, its history and its verdict.", "show:show"),
    "decode": ("Say whether the stored jobs will work with this code.", "decode:decode"),
    "drain-status": ("Say whether a handler or upcaster can be deleted.", "drain:drain_status"),
    "requeue": ("Put parked jobs back, once each.", "requeue:requeue"),
    "export": ("Save jobs whole, as JSON lines.", "archives:export"),
    "discard": ("Delete parked jobs, after saving them.", "archives:discard"),
    "restore": ("Undo a discard.", "archives:restore"),
    "history": ("Show what jobctl has changed.", "history:history"),
    "check": ("Say whether all is well, for cron and monitoring.", "check:check"),
    "manifest": (
        "Catch a change that breaks stored payloads.",
        {
            "write": ("Record each wire name and its schemas.", "contracts:manifest_write"),
            "check": ("Compare the code with the manifest.", "contracts:manifest_check"),
        },
    ),
    "fixtures": (
        "Keep samples of real payloads with the tests.",
        {
            "capture": ("Save one payload of each shape.", "contracts:fixtures_capture"),
            "check": ("Decode each saved payload.", "contracts:fixtures_check"),
        },
    ),
    "doctor": ("Check the set-up, and say how to fix it.", "doctor:doctor"),
    "completion": ("Print a shell's completion script.", "shell:completion"),
    "demo": ("Try jobctl on a sample queue, with no server.", "demo:demo"),
}


class Group(LazyConversion, TyperGroup):
    def __init__(self, table: Commands = COMMANDS, **attributes: Any) -> None:
        attributes.update(no_args_is_help=True, rich_markup_mode=None)
        super().__init__(**attributes)
        self.table = table
        # Names and summaries are all that help and completion need.
        self.commands = {name: TyperCommand(name, help=entry[0]) for name, entry in table.items()}

    def load(self, name: str) -> TyperCommand | TyperGroup:
        summary, target = self.table[name]
        if not isinstance(target, str):
            return Group(target, name=name, help=summary)
        from jobctl.cli.command import build_command

        module, _, function = target.partition(":")
        return build_command(
            name, summary, getattr(import_module(f"jobctl.cli.{module}"), function)
        )

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, [redact(args[0]), *args[1:]])
        return name, command and self.load(str(name)), rest

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Settings may come before the command: hand them on to it."""
        at = 0
        while at < len(args) and args[at].startswith("-"):
            at += 2 if args[at] in SETTINGS_WITH_A_VALUE else 1
        if at < len(args):
            args = [args[at], *args[:at], *args[at + 1 :]]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=Group,
    name="jobctl",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Name the store with --url, JOBCTL_URL or a jobctl.toml. New here? Run: jobctl demo",
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"jobctl {version('jobctl')}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Show jobctl's version and exit."
    ),
) -> None:
    """Find, explain and requeue the background jobs that a deploy stranded."""


def run() -> None:
    # Imports and batches make many objects and few cycles, so the default pace only costs time.
    gc.set_threshold(100_000, 20, 20)
    # A thread that reads ahead would wait 5 ms for its turn before each word to the server.
    sys.setswitchinterval(0.0001)
    if line := os.environ.get(completion.LINE_VARIABLE):
        print("\n".join(completion.candidates(Group(), line)))
        return
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    try:
        app(prog_name="jobctl")
    except SystemExit as done:
        # An application loaded as a registry may have started threads that never end.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(done.code if isinstance(done.code, int) else 0)
