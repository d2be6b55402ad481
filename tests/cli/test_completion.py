import os
import subprocess
from pathlib import Path

import pytest

from jobctl.cli.completion import candidates
from jobctl.cli.main import COMMANDS, CommandGroup
from jobctl.model import State
from scripts.generate import commands, generated
from tests.support.command import JOBCTL
from tests.support.servers import ROOT, program

# Each loads the shipped script into a real shell, and completes $LINE.
DRIVERS = {
    "bash": """source completions/jobctl.bash; COMP_LINE=$LINE COMP_POINT=${#LINE}
        _jobctl jobctl "${LINE##*[ :]}"; printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """compdef() { :; }; compadd() { print -rl -- ${(P)2}; }; source completions/_jobctl
        words=("${(@s: :)LINE}"); CURRENT=$#words; _jobctl""",
    "fish": 'source completions/jobctl.fish; complete -C "$LINE"',
}


def test_generated_files_match_the_command_line():
    for path, text in generated().items():
        assert path.read_text() == text, "run scripts/generate.py"


def test_every_flag_of_every_command_is_offered():
    for path, command in commands(CommandGroup()):
        flags = {name for each in command.params for name in each.opts if name.startswith("--")}
        assert set(candidates(CommandGroup(), f"{path} --")) == flags | {"--help"}


@pytest.mark.parametrize("shell", DRIVERS)
def test_a_real_shell_completes_commands_flags_and_wire_names(shell, queue, monkeypatch):
    for name in ("send-email", "email:welcome", "s$(touch gotcha)"):
        queue.add(State.READY, name, [{}])
    monkeypatch.delenv("JOBCTL_URL")

    def complete(line):
        path = f"{Path(JOBCTL).parent}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "LINE": line, "HOME": os.getcwd()}
        words = [program(shell), "-c", DRIVERS[shell]]
        return set(subprocess.check_output(words, env=environment, cwd=ROOT, text=True).split())

    assert complete("jobctl ") == set(COMMANDS)
    assert complete("jobctl quarantine ") == {"list"}
    assert complete("jobctl requeue --dr") == {"--dry-run"}
    assert complete("jobctl list --state qu") == {"quarantined"}
    assert complete(f"jobctl --url {queue.url} drain-status s") == {"send-email"}
    after_colon = "welcome" if shell == "bash" else "email:welcome"
    assert complete(f"jobctl requeue --url {queue.url} email:w") == {after_colon}
