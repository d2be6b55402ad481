"""Parses the Python tracebacks that a queue stores as text."""

import re
from functools import lru_cache
from typing import NamedTuple

from jobctl.model import ErrorOrigin

_HEADER = "Traceback (most recent call last):\n"
_CHAIN = re.compile(
    r"\n\n(?:During handling of the above exception, another exception occurred"
    r"|The above exception was the direct cause of the following exception):\n\n"
)
_GROUP_HEADER = "  + Exception Group Traceback"
_FRAME = re.compile(r'^  File "([^\n]{0,4096})", line (\d+), in (.+)', re.MULTILINE)
_UNINDENTED = re.compile(r"^\S", re.MULTILINE)
_BINDING = re.compile(
    r"TypeError: (?:\S+\(\) (?:got an unexpected keyword argument|got multiple values for"
    r"|got some positional-only arguments|missing \d+ required|takes (?:from )?\d+ [\w ]*positional"
    r"|takes no (?:keyword )?arguments|argument after \*)|keywords must be strings)"
)
_CLASS = re.compile(r"[A-Za-z_][\w.<>]{0,200}(?=:|\n|$)")
_LIBRARY = re.compile(r"/(?:site|dist)-packages/|/lib/python\d|^<|/jobctl/(?:systems|guards)/")
# How an import, and the loading of a pickle, say that code is gone.
_MISSING_CODE = re.compile(
    r"""
      ModuleNotFoundError:\ No\ module\ named\ '(?P<module>[\w.]+)'
    | (?:AttributeError:\ Can't\ get\ attribute|ImportError:\ cannot\ import\ name)
      \ '(?P<name>[\w.]+)'\ (?:on\ <module|from)\ '(?P<owner>[\w.]+)'
    | AttributeError:\ module\ '(?P<holder>[\w.]+)'\ has\ no\ attribute\ '(?P<attribute>[\w.]+)'
    """,
    re.VERBOSE | re.ASCII,
)


class Frame(NamedTuple):
    """One line of a stack: a file, a function and a line number."""

    path: str  # with forward slashes
    function: str
    line: str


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


@lru_cache(256)  # jobs that fail alike mostly share their traceback
def error_origin(text: str) -> ErrorOrigin | None:
    """Return a traceback's innermost exception, at the last line of the application's own code."""
    chain = [raised for raised in read_traceback(text) if raised.frames]
    if not (chain and (kind := _CLASS.match(chain[0].message))):
        return None
    frames = [frame for raised in reversed(chain) for frame in raised.frames]
    own = [frame for frame in frames if not _LIBRARY.search(frame.path)]
    path, function, line = (own or frames)[-1]
    missing = _missing_code(chain[0].message)
    return ErrorOrigin(kind[0], path.rpartition("/")[2], line, function, missing)


def _missing_code(message: str) -> str | None:
    """Return the module or class that an exception says is missing."""
    if not (found := _MISSING_CODE.match(message)):
        return None
    if found["module"]:
        return found["module"]
    return f"{found['owner'] or found['holder']}.{found['name'] or found['attribute']}"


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
    frames = (
        Frame(path.replace("\\", "/"), function, line)
        for path, line, function in _FRAME.findall(text, 0, end)
    )
    return ParsedException(tuple(frames), text[end:].strip())
