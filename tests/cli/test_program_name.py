"""A suggested command starts with what the user typed, as under manage.py."""

import ast
import re

from jobctl.cli.main import COMMANDS
from jobctl.model import State
from tests.support.command import jobctl
from tests.support.servers import ROOT

TYPED = "./manage.py jobctl"
SUGGESTION = re.compile(rf"(?:`|: |[Uu]se |[Rr]un )jobctl (?:{'|'.join(COMMANDS)})(?![\w-])")
# A worker, a test suite and the demo's own folder are not run through the typed program.
OUTSIDE_A_COMMAND = ("guards/", "testing.py", "demo/", "cli/demo.py")


def messages(file):
    """Yield each string of a source file that is not a docstring."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_no_message_has_the_programs_name_written_in():
    files = {str(each.relative_to(ROOT / "jobctl")): each for each in ROOT.glob("jobctl/**/*.py")}

    found = [
        (name, text)
        for name, file in files.items()
        if not name.startswith(OUTSIDE_A_COMMAND)
        for text in messages(file)
        if SUGGESTION.search(text)
    ]

    assert not found, "Start each command with jobctl.common.program.program()."


def test_a_sentence_has_the_typed_program_and_stored_text_is_left_alone(queue):
    stored = "Run `jobctl list` and see: jobctl status"
    [job] = queue.add(State.DEAD, stored, [{}], error=stored)

    assert f"`{TYPED} list` shows" in jobctl("show", "999", program=TYPED).text
    assert "`jobctl list` shows" in jobctl("show", "999").text
    for words in (["show", job], ["check", "--warn", "dead=0"]):
        text = jobctl(*words, program=TYPED).text
        assert stored in text
        assert f"`{TYPED}" not in text
