"""Parses the Python tracebacks that a queue stores as text."""

import re
from typing import NamedTuple

_HEADER = "Traceback (most recent call last):\n"
_CHAIN = re.compile(
    r"\n\n(?:During handling of the above exception, another exception occurred"
    r"|The above exception was the direct cause of the following exception):\n\n"
)
_GROUP_HEADER = "  + Exception Group Traceback"
_FRAME = re.compile(r'^  File "([^\n]{0,4096})", line \d+, in (.+)', re.MULTILINE)
_UNINDENTED = re.compile(r"^\S", re.MULTILINE)
_BINDING = re.compile(
    r"TypeError: (?:\S+\(\) (?:got an unexpected keyword argument|got multiple values for"
    r"|got some positional-only arguments|missing \d+ required|takes (?:from )?\d+ [\w ]*positional"
    r"|takes no (?:keyword )?arguments|argument after \*)|keywords must be strings)"
)


class Frame(NamedTuple):
    """One line of a stack: a file and a function."""

    path: str  # with forward slashes
    function: str


class ParsedException(NamedTuple):
    """One exception of a traceback, with its stack."""

    frames: tuple[Frame, ...]  # outermost first
    message: str  # "ValueError: ...", with any further lines

    @property
    def is_binding_error(self) -> bool:
        """Whether the last frame made a call whose arguments did not fit the function."""
        return bool(_BINDING.match(self.message))


def read_traceback(text: str) -> list[ParsedException]:
    """Return the chain of exceptions, causes first. Other text is one message with no frames."""
    return [_read_exception(part) for part in _CHAIN.split(text.replace("\r\n", "\n"))]


def _read_exception(text: str) -> ParsedException:
    if text.startswith(_GROUP_HEADER):
        # The group's own frames and message are behind a margin. Its members are indented further.
        own = (line[4:] for line in text.split("\n") if line.startswith("  | "))
        text = _HEADER + "\n".join(own)
    if not text.startswith(_HEADER):
        return ParsedException((), text.strip())
    # The stack ends at the first unindented line: a message may quote another traceback.
    message = _UNINDENTED.search(text, len(_HEADER))
    end = message.start() if message else len(text)
    frames = (Frame(path.replace("\\", "/"), name) for path, name in _FRAME.findall(text, 0, end))
    return ParsedException(tuple(frames), text[end:].strip())
