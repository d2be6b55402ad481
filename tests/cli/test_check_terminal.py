"""What `check` prints for a person."""

import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

from jobctl.model import State
from tests.support.command import JOBCTL, jobctl


def on_a_terminal(*words):
    """Return the exit code, and the lines that an 80-column terminal shows."""
    screen, device = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "dumb"}
    process = subprocess.Popen([JOBCTL, *words], stdout=device, env=environment)
    os.close(device)
    shown = b""
    with suppress(OSError):  # the end of a terminal's output is an error on Linux
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    return process.wait(), shown.decode().splitlines()


def test_each_problem_has_its_next_step_and_there_is_no_performance_data(queue):
    queue.add(State.QUARANTINED, "send", [{}])
    queue.add(State.DEAD, "resize", [{}, {}])

    code, lines = on_a_terminal("check", "--warn", "dead=1")

    assert code == 2
    assert lines[2:10] == [
        "CRITICAL: 2 problems.",
        "",
        "CRITICAL  1 job quarantined (send)",
        "          Next: jobctl quarantine list",
        "WARNING   2 jobs dead (resize)",
        "          Next: jobctl dead list",
        "",
        "No registry is set, so payloads were not checked.",
    ]
    assert lines[10].startswith("Not measured: stalled")
    assert ";" not in "".join(lines)
    assert jobctl("check").out.startswith("JOBCTL CRITICAL - 1 job quarantined (send) | ready=0;")


def test_all_profiles_end_with_the_answer(queue):
    Path("jobctl.toml").write_text(f'[profiles.web]\nurl = "{queue.url}"\n[profiles.mail]')

    code, lines = on_a_terminal("check", "--all-profiles")

    assert code == 3
    assert lines[0] == "[web]"
    assert lines[3].startswith("OK: 0 jobs in flight")
    assert lines[lines.index("[mail]") + 1].startswith("UNKNOWN: The profile mail names no store.")
    assert lines[-1] == "UNKNOWN: 2 profiles (1 UNKNOWN, 1 OK)."
