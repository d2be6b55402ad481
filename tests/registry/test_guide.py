"""Follows docs/change-a-payload.md from top to bottom."""

import re
import shlex
from contextlib import closing
from pathlib import Path

from jobctl.model import State
from tests.harnesses.table import TableOnSqlite
from tests.registry.helpers import write
from tests.support.command import jobctl
from tests.support.manual import blocks


def test_the_guides_commands_give_the_exit_codes_that_it_states():
    ran = 0
    with closing(TableOnSqlite(f"sqlite:///{Path.cwd()}/queue.db")) as table:

        def one_is_left():
            table.work()
            table.add(State.SCHEDULED, "email:welcome", [{"address": "b@example.com"}])

        def time_passes():
            table.sql("UPDATE jobs SET due_at = NULL")
            table.work()
            table.sql("UPDATE jobs SET enqueued_at = '2020-01-01T00:00:00+00:00'")

        events = {
            "producers switch": lambda: table.add(
                State.READY, "email:welcome", [{"email": "a", "locale": "en"}], version=2
            ),
            "the jobs finish, but for one that is due next month": one_is_left,
            "jobs are left with an old name and an old field": lambda: table.add(
                State.SCHEDULED, "email:hello", [{"user": 1}]
            ),
            "the window closes": time_passes,
        }
        table.add(State.READY, "email:welcome", [{"address": "a@example.com"}])
        for language, block, _ in blocks("change-a-payload.md"):
            if language != "sh":
                name = block.splitlines()[0].removeprefix("# ")
                write(block, name, header="")
                if name.startswith("tests/"):
                    exec(block + "\ntest_contracts()", {})
                continue
            for line in block.splitlines():
                command, _, comment = (part.strip() for part in line.partition("#"))
                words = shlex.split(command)
                if not words:
                    events[comment.removeprefix("... ")]()
                elif words[0] == "rm":
                    Path(words[1]).unlink()
                elif words[0] == "cp":
                    Path(words[2]).write_bytes(Path(words[1]).read_bytes())
                else:
                    stated = re.match(r"exit (\d)", comment)
                    result = jobctl(*words[1:])
                    assert result.code == int(stated[1] if stated else 0), (line, result.text)
                    ran += 1
    script = "".join(block.code for block in blocks("change-a-payload.md"))
    assert ran == len(re.findall(r"^jobctl ", script, re.M)) > 0
