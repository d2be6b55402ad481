"""The entry point, and the list of commands. A command's module loads only when it is run."""

import difflib
import gc
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import TypeAlias

from typer.core import TyperCommand

from jobctl.cli import completion
from jobctl.cli.options import HELP, SETTINGS_WITH_A_VALUE
from jobctl.common.redaction import redact, remember_stray_urls
from jobctl.errors import JobctlError, UsageError

# A name, its summary, and either "module:function" or more commands.
Commands: TypeAlias = Mapping[str, tuple[str, "str | Commands"]]

# The commands, under the headings of the help.
SECTIONS: Mapping[str, Commands] = {
    "See what is going on": {
        "status": ("Count jobs per wire name, version and state.", "status:status"),
        "top": ("Watch jobs, queues and workers live, full screen.", "top:top"),
        "queues": ("Show each queue, its jobs, and whether it is paused.", "queues:queues"),
        "workers": ("Show the workers, and the queues that nobody reads.", "workers:workers"),
        "check": ("Say whether all is well, for cron and monitoring.", "check:check"),
    },
    "Find out why jobs failed": {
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
        "export": ("Save jobs whole, as JSON lines.", "export:export"),
    },
    "Repair (each shows its plan first)": {
        "requeue": ("Put parked or stalled jobs back, once each.", "requeue:requeue"),
        "edit": ("Change the name, queue, due time or arguments of jobs.", "edit:edit"),
        "discard": ("Delete or cancel jobs, after saving them.", "discard:discard"),
        "restore": ("Undo a discard or an edit.", "restore:restore"),
        "pause": ("Stop workers from taking a queue's jobs.", "pause:pause"),
        "resume": ("Let workers take a paused queue's jobs again.", "pause:resume"),
    },
    "Deploy safely": {
        "preflight": ("Say whether this code is safe to deploy.", "preflight:preflight"),
        "decode": ("Say whether the stored jobs will work with this code.", "decode:decode"),
        "drain-status": ("Say whether a handler or upcaster can be deleted.", "drain:drain_status"),
        "manifest": (
            "Catch a change that breaks stored payloads.",
            {
                "write": (
                    "Record each wire name and its schemas.",
                    "manifest_and_fixtures:manifest_write",
                ),
                "check": (
                    "Compare the code with the manifest.",
                    "manifest_and_fixtures:manifest_check",
                ),
            },
        ),
        "fixtures": (
            "Keep samples of real payloads with the tests.",
            {
                "capture": (
                    "Save one payload of each shape.",
                    "manifest_and_fixtures:fixtures_capture",
                ),
                "check": ("Decode each saved payload.", "manifest_and_fixtures:fixtures_check"),
            },
        ),
    },
    "Keep track of changes": {
        "history": ("Show what jobctl has changed.", "history:history"),
        "journal": (
            "Share the history with everyone who uses the store.",
            {
                "init": ("Make the shared journal, in the store itself.", "journal:journal_init"),
                "drop": ("Remove the shared journal and its archives.", "journal:journal_drop"),
            },
        ),
    },
    "Set up": {
        "demo": ("Try jobctl on a sample queue, with no server.", "demo:demo"),
        "doctor": ("Check the set-up, and say how to fix it.", "doctor:doctor"),
        "completion": ("Print a shell's completion script.", "completion_command:completion"),
    },
}
COMMANDS: Commands = {name: entry for each in SECTIONS.values() for name, entry in each.items()}

# Words that other tools use, under the command that does that job here.
_OTHER_WORDS = {
    "requeue": "retry rerun replay redrive reenqueue resend republish kick revive",
    "restore": "undo revert rollback undelete import",
    "discard": "delete remove rm del purge cancel clear clean flush empty kill revoke drop",
    "list": "ls jobs tasks find search",
    "dead list": "failed failures errors dlq dead-letters",
    "quarantine list": "quarantined parked stranded",
    "status": "stats info count counts summary overview",
    "top": "watch monitor ui tui dashboard",
    "show": "get inspect describe view job",
    "edit": "move mv rename update reschedule promote",
    "export": "dump backup save",
    "pause": "suspend stop hold",
    "resume": "unpause unsuspend continue start",
    "workers": "ps consumers",
    "history": "log logs audit",
    "check": "health healthcheck",
    "doctor": "ping init setup config",
    "decode": "validate verify",
    "drain-status": "drain drained",
    "--help": "help",
    "--version": "version",
}


@dataclass(frozen=True)
class CommandGroup:
    """A table of commands, such as the root or `manifest`."""

    summary: str = "Find, explain and requeue the background jobs that a deploy stranded."
    table: Commands = field(default_factory=lambda: COMMANDS)

    def load(self, name: str) -> "TyperCommand | CommandGroup":
        """Import and return the command or group of that name."""
        summary, target = self.table[name]
        if not isinstance(target, str):
            return CommandGroup(summary, target)
        from jobctl.cli.command_builder import build_command

        module, _, function = target.partition(":")
        return build_command(
            name, summary, getattr(import_module(f"jobctl.cli.{module}"), function)
        )

    def help(self, path: str) -> str:
        is_root = self.table is COMMANDS
        width = max(map(len, self.table))
        parts = [f"Usage: {path} [OPTIONS] COMMAND ...", f"  {self.summary}"]
        for title, table in (SECTIONS if is_root else {"Commands": self.table}).items():
            rows = (f"  {name:{width}}  {summary}" for name, (summary, _) in table.items())
            parts.append("\n".join([f"{title}:", *rows]))
        if is_root:
            parts.append(_ROOT_HELP.format(program=path))
        return "\n\n".join(parts)

    def hint(self, typed: str, path: str) -> str:
        """Return what to say to someone who typed a command that this group does not have."""
        meanings = {name: name for name in self.table}
        if self.table is COMMANDS:
            meanings |= {w: name for name, words in _OTHER_WORDS.items() for w in words.split()}
        if close := difflib.get_close_matches(typed.lower(), meanings, n=1):
            return f"Did you mean '{meanings[close[0]]}'?"
        return f"See: {path} --help"


_ROOT_HELP = """\
Words:
  wire name     The name under which a job is stored, such as its task's name.
  version       That of a job's payload. Tables leave it out while all are 1.
  parked        A job that will not run again by itself. It is quarantined if
                it never reached its handler, dead if it ran out of attempts,
                and failed if the store does not say which.
  registry      What tells jobctl which jobs your code can run: your app, a
                module, a folder of schemas or a command. Give it as --registry.

Options:
  --version     Show jobctl's version and exit.
  -h, --help    Show this message, or after a command its own, and exit.

Name the store with --url, JOBCTL_URL or a jobctl.toml.
New here? Run: {program} demo"""


def main(arguments: Sequence[str], program: str = "jobctl") -> int:
    """Run a command in this process, and return its exit code.

    `program` is what the user typed before `arguments`. Help and commands to paste start with it.
    """
    remember_stray_urls(arguments)
    command: TyperCommand | CommandGroup = CommandGroup()
    words, path = list(arguments), program
    while isinstance(command, CommandGroup):
        # Settings may come before the command's name, and are left for it to read.
        at = 0
        while at < len(words) and words[at].startswith("-"):
            at += 2 if words[at] in SETTINGS_WITH_A_VALUE else 1
        if at >= len(words):
            return _without_a_command(command, words, path)
        if (name := words.pop(at)) not in command.table:
            hint = command.hint(name, path)
            print(f"jobctl: No such command {redact(name)!r}. {hint}", file=sys.stderr)
            return UsageError.exit_code
        command, path = command.load(name), f"{path} {name}"
    try:
        command.main(words, prog_name=path, obj=program)
    except SystemExit as done:
        if isinstance(done.code, int):
            return done.code
    return JobctlError.exit_code


def _without_a_command(group: CommandGroup, words: list[str], path: str) -> int:
    """Print the version or the group's help, and return the exit code."""
    if "--version" in words:
        from importlib.metadata import version

        print(f"jobctl {version('jobctl')}")
        return 0
    asked = any(word in HELP for word in words)
    print(group.help(path), file=sys.stdout if asked else sys.stderr)
    return 0 if asked else UsageError.exit_code


def run(arguments: Sequence[str] | None = None, program: str = "jobctl") -> None:
    """Run the `jobctl` program, and end the process with its exit code."""
    # Imports and batches make many objects and few cycles, so the default pace only costs time.
    gc.set_threshold(100_000, 20, 20)
    # A thread that reads ahead would wait 5 ms for its turn before each word to the server.
    sys.setswitchinterval(0.0001)
    if line := os.environ.get(completion.LINE_VARIABLE):
        print("\n".join(completion.candidates(CommandGroup(), line)))
        return
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    code = main(sys.argv[1:] if arguments is None else arguments, program)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    # An application loaded as a registry may have started threads that never end.
    os._exit(code)
