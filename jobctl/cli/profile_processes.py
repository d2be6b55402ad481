"""Runs a task on each profile at once, in a process for each.

Two services may each have a module `tasks`, or Django settings, and a process can import only one.
A process can also hang or exit without the others. The request and the result travel as pickles
over its standard input and output, so its command line holds nothing of them.
"""

import io
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import orjson

from jobctl.cli.error_report import as_jobctl_error
from jobctl.cli.printer import Printer
from jobctl.common.program import started_as
from jobctl.common.redaction import redact
from jobctl.config.profiles import profile_environment
from jobctl.config.session import Session
from jobctl.config.settings import load_settings
from jobctl.errors import JobctlError, RegistryError, StoreDown
from jobctl.registry.django_project import is_set_up
from jobctl.registry.importing import DJANGO_SETTINGS, loading_django

Answer = TypeVar("Answer")

# -P keeps the current folder's modules out of every profile's imports.
_CHILD = ("-P", "-c", f"from {__name__} import serve; serve()")
_LONGEST_WAIT = 86_400.0  # the operating system's timers take no timeout of years
_ORPHAN_GRACE = 5  # seconds


@dataclass
class ProfileResult(Generic[Answer]):
    """What a task returned and printed on one profile, or why it failed."""

    answer: Answer | None = None
    error: JobctlError | None = None  # already without secrets
    store: Mapping[str, Any] | None = None
    document: dict[str, Any] | None = None  # what it printed as JSON
    text: str = ""  # what else it printed on standard output
    notes: str = ""  # its standard error


@dataclass
class _Request:
    """All that the process of one profile is told."""

    task: Callable[[Printer], Any]
    flags: Mapping[str, Any]
    command: str
    spellings: Mapping[str, str | None]
    program: str
    timeout: float
    is_terminal: bool
    import_paths: list[str]
    sets_up_django: bool


def run_on_profiles(
    printer: Printer,
    names: list[str],
    task: Callable[[Printer], Answer],
    time_allowed: Callable[[float], float] = float,
) -> dict[str, ProfileResult[Answer]]:
    """Return each profile's result. `time_allowed` gives the seconds to wait for a --timeout."""
    results: dict[str, ProfileResult[Answer]] = {}
    # On Ctrl-C the processes end first, and with them the threads that wait for them.
    with ThreadPoolExecutor(len(names)) as threads, ExitStack() as processes:
        waits = {}
        for name in names:
            try:
                request, environment = _prepare(printer, name, task)
                process = processes.enter_context(_started(environment))
            except (JobctlError, OSError) as error:
                results[name] = ProfileResult(error=_without_secrets(error))
                continue
            waits[name] = threads.submit(_ask, process, request, time_allowed(request.timeout))
        results |= {name: wait.result() for name, wait in waits.items()}
    return {name: results[name] for name in names}


def _prepare(
    printer: Printer, name: str, task: Callable[[Printer], Any]
) -> tuple[_Request, dict[str, str]]:
    """Return the request and the environment for one profile's process."""
    flags = {**printer.flags, "profile": name, "all_profiles": False}
    environment = profile_environment(flags, name)
    settings = load_settings(flags, environment)
    if is_terminal := sys.stdout.isatty():
        environment["COLUMNS"] = str(shutil.get_terminal_size().columns)
    # Under manage.py, a profile is of that project unless it names an application of its own.
    current = os.environ.get(DJANGO_SETTINGS)
    is_this_app = not settings.app_folder and settings.django_settings in (None, current)
    request = _Request(
        task,
        flags,
        printer.command,
        printer.spellings,
        program=printer.program if is_this_app else "jobctl",
        timeout=min(settings.timeout, _LONGEST_WAIT),
        is_terminal=is_terminal,
        import_paths=list(sys.path) if is_this_app else [],
        sets_up_django=is_this_app and bool(current) and is_set_up(),
    )
    return request, environment


@contextmanager
def _started(environment: Mapping[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a profile's process, and kill it on exit if it still runs."""
    process = subprocess.Popen(
        [sys.executable, *_CHILD],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        _kill(process)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """End a process together with those that it started, such as a decoder."""
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _ask(process: "subprocess.Popen[bytes]", request: _Request, wait: float) -> ProfileResult[Any]:
    """Send the request, and return the result, or a failure if none comes in `wait` seconds."""
    failure: JobctlError
    try:
        reply, notes = process.communicate(pickle.dumps(request), wait)
        failure = RegistryError(
            f"Its process ended with code {process.returncode} before it answered. The code of "
            "its registry may exit or crash. Run the command with --profile to see."
        )
    except subprocess.TimeoutExpired as late:
        _kill(process)
        # It may have answered, while a process that the application started keeps a pipe open.
        reply, notes = late.stdout or b"", late.stderr or b""
        failure = StoreDown(
            f"No answer within --timeout ({request.timeout:g}s): the store is down or slow, or "
            "the registry hangs."
        )
    try:
        result: ProfileResult[Any] = pickle.loads(reply)
    except (EOFError, pickle.UnpicklingError):
        result = ProfileResult(error=failure)
    result.notes = notes.decode(errors="replace")
    return result


def _without_secrets(error: Exception) -> JobctlError:
    """Return an error for the parent to print, which may not know this process's secrets."""
    known = as_jobctl_error(error)
    safe = (StoreDown if isinstance(known, StoreDown) else JobctlError)(redact(str(known)))
    safe.exit_code = known.exit_code
    return safe


class _CapturedOutput(io.StringIO):
    """Collects text that is laid out and coloured for the parent's standard output."""

    def __init__(self, is_terminal: bool) -> None:
        super().__init__()
        self._is_terminal = is_terminal

    def isatty(self) -> bool:
        return self._is_terminal


class _DocumentKeeper(Printer):
    """A printer that keeps its JSON document for the parent."""

    document: dict[str, Any] | None = None

    def json(self, document: Mapping[str, Any]) -> None:
        with redirect_stdout(io.StringIO()) as printed:
            super().json(document)
        self.document = orjson.loads(printed.getvalue())


def serve() -> None:
    """Run the request on standard input, write its result on standard output, and exit."""
    request: _Request = pickle.load(sys.stdin.buffer)
    # A monitoring agent may kill the parent, which then cannot end this process.
    signal.alarm(math.ceil(request.timeout) + _ORPHAN_GRACE)
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)
        replies.write(pickle.dumps(_run(request)))
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    # The application may have started threads that never end.
    os._exit(0)


def _run(request: _Request) -> ProfileResult[Any]:
    """Run the task on one profile, and collect what it returns and prints."""
    sys.path[:0] = [each for each in request.import_paths if each not in sys.path]
    session, text = Session(request.flags), _CapturedOutput(request.is_terminal)
    printer = _DocumentKeeper(
        session, request.flags, request.command, request.spellings, request.program
    )
    result: ProfileResult[Any] = ProfileResult()
    try:
        with started_as(printer.program_with_profile), session, redirect_stdout(text):
            if request.sets_up_django:
                with loading_django():
                    pass
            result.answer = request.task(printer)
    except Exception as error:
        result.answer, result.error = None, _without_secrets(error)
    result.store = session.opened.source if session.opened else None
    result.document, result.text = printer.document, text.getvalue()
    return result
