"""Help and wrong usage, which must read the same on every release of typer."""

import pytest

from jobctl.cli.main import COMMANDS, CommandGroup
from jobctl.model import State
from scripts.generate import commands
from tests.support.command import jobctl


def test_every_command_has_help():
    for path, _ in commands(CommandGroup()):
        result = jobctl(*path.split()[1:], "-h")
        assert result.code == 0
        assert result.out.startswith(f"Usage: {path} [OPTIONS]")
        assert "--url URL" in result.out


def test_help_is_an_answer_only_when_it_was_asked_for():
    asked, bare = jobctl("--help"), jobctl()

    assert (asked.code, bare.code, bare.out, bare.err) == (0, 2, "", asked.out)
    assert all(f"\n  {name} " in asked.out for name in COMMANDS)
    assert max(map(len, asked.out.splitlines())) <= 80
    assert all(
        f"\n  {word} " in asked.out for word in ("wire name", "version", "parked", "registry")
    )
    assert jobctl("--version").out.startswith("jobctl 0.")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stauts", "Did you mean 'status'?"),
        ("retry", "Did you mean 'requeue'?"),
        ("Replay send-email", "Did you mean 'requeue'?"),
        ("undo", "Did you mean 'restore'?"),
        ("purge", "Did you mean 'discard'?"),
        ("ls", "Did you mean 'list'?"),
        ("stats", "Did you mean 'status'?"),
        ("failed", "Did you mean 'dead list'?"),
        ("unpause", "Did you mean 'resume'?"),
        ("dead wake", "See: jobctl dead --help"),
        ("show", "Missing argument 'ID'. See: jobctl show --help"),
        ("show 1 2", "extra argument"),
        ("list --limit many", "--limit"),
        ("list --version 0", "--version"),
        ("list --queue", "--queue"),
        ("list --stat dead", "--state"),
    ],
)
def test_wrong_usage_gets_one_line(words, message):
    result = jobctl(*words.split())

    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err


def test_help_and_commands_to_paste_start_as_the_user_did(queue):
    queue.add(State.QUARANTINED, "send-email", [{}])
    program = "manage.py jobctl"

    assert f"Usage: {program} dead list " in jobctl("dead", "list", "-h", program=program).out
    assert f"Next: {program} " in jobctl("status", program=program).out
