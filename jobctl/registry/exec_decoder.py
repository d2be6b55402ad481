"""Runs an `exec:` decoder: a command that reads one JSON line per job, and answers with one."""

import base64
import os
import selectors
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import orjson
from pydantic_core import PydanticSerializationError, to_json

from jobctl.errors import RegistryError
from jobctl.formats.payload import MAX_BYTES, TOO_LARGE, call_payload
from jobctl.model import OK, Body, Call, CheckResult, Job, Unreadable, Verdict
from jobctl.registry.failures import OPAQUE, PayloadError

_CHUNK = 1 << 16
_LONGEST_ANSWER = 1 << 20
_LONGEST_DETAIL = 500
_SECONDS_TO_EXIT = 1
_MADE_UP_NAME = "jobctl.no-such-name"


class Question(NamedTuple):
    """A payload for the decoder, and the result that stands if the decoder answers `ok`."""

    payload: bytes
    if_ok: CheckResult = OK


def payload_for(body: Body, *, has_handler: bool) -> bytes | CheckResult:
    """Return the bytes to send to a decoder, or the result if there is nothing to send."""
    if body is None:
        return (
            OK
            if has_handler
            else CheckResult(Verdict.UNCHECKED, "no payload to give to the decoder")
        )
    if isinstance(body, Unreadable):
        return CheckResult(body.verdict, body.detail) if body.raw is None else body.raw
    if isinstance(body, Call):
        body = _call_as_json(body)
    data = body.encode(errors="surrogatepass") if isinstance(body, str) else bytes(body)
    return CheckResult(TOO_LARGE.verdict, TOO_LARGE.detail) if len(data) > MAX_BYTES else data


def _call_as_json(call: Call) -> bytes:
    """Return a call's payload as JSON, or raise PayloadError if it has no such form."""
    if call.has_opaque:
        raise PayloadError(OPAQUE)
    if call.result_at is not None:
        raise PayloadError("the payload lacks the result of an earlier step")
    payload = call_payload(call)
    if call.args and payload is call.kwargs:
        payload = {"args": call.args, "kwargs": call.kwargs}
    try:
        return to_json(payload)
    except PydanticSerializationError:
        raise PayloadError("payload holds binary data, and has no JSON form") from None


def _request_line(job: Job, payload: bytes) -> bytes:
    encoded = base64.b64encode(payload).decode()
    asked = {
        "id": job.id,
        "wire_name": job.wire_name,
        "version": job.version,
        "payload_base64": encoded,
    }
    return orjson.dumps(asked, option=orjson.OPT_APPEND_NEWLINE)


class Decoder:
    """A running decoder process. Any fault of it stops it and raises RegistryError."""

    def __init__(self, command: str, folder: Path, timeout: float) -> None:
        self._name = f"The decoder `{command}`"
        self._timeout = timeout
        try:
            words = shlex.split(command)
            if not words:
                raise ValueError("no command follows exec:")
            self._process = subprocess.Popen(
                words,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                # So that `go run` and the like can be ended with their children.
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise RegistryError(
                f"{self._name} cannot be started: {error}. Check that it runs in {folder}."
            ) from error
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    def probe(self, *, knows_names: bool) -> None:
        """Ask about a made-up name, and raise RegistryError if the decoder does not answer.

        With no job waiting, nothing else would show that it does not work. With `knows_names`
        no other registry lists the names, so the answer must be `no-handler`.
        """
        [answer] = self._ask([_request_line(Job.bare(_MADE_UP_NAME, 1), b"{}")])
        if knows_names and answer.verdict is not Verdict.NO_HANDLER:
            self._stop()
            raise RegistryError(
                f"{self._name} answered {answer.verdict} for the made-up name '{_MADE_UP_NAME}'. "
                "It must answer no-handler for each name that the worker does not have."
            )

    def fill_in(
        self, jobs: Sequence[Job], found: Sequence[CheckResult | Question | bytes]
    ) -> list[CheckResult]:
        """Return `found`, with the decoder's answer in place of each question or payload."""
        steps = [Question(each) if isinstance(each, bytes) else each for each in found]
        lines = [
            _request_line(job, step.payload)
            for job, step in zip(jobs, steps, strict=True)
            if isinstance(step, Question)
        ]
        answers = iter(self._ask(lines) if lines else ())

        def answer_to(question: Question) -> CheckResult:
            answer = next(answers)
            return question.if_ok if answer is OK else answer

        return [answer_to(step) if isinstance(step, Question) else step for step in steps]

    def _ask(self, questions: Sequence[bytes]) -> list[CheckResult]:
        """Send the request lines, and return the result on each."""
        if self._output.closed:
            self._fail("has stopped")
        check_results: list[CheckResult] = []
        unsent, partial = memoryview(b"".join(questions)), b""
        # Writing and reading take turns, since either pipe can fill up.
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            if selector.select(0) and self._read().strip():
                self._fail("wrote a line that answers no job")
            selector.register(self._input, selectors.EVENT_WRITE)
            deadline = time.monotonic() + self._timeout
            while len(check_results) < len(questions):
                if (left := deadline - time.monotonic()) <= 0:
                    self._fail(f"gave no answer in {self._timeout:g} s (see --timeout)")
                for key, _ in selector.select(left):
                    if key.fileobj is self._output:
                        answers, partial = self._read_answers(partial)
                        check_results += answers
                        if answers:
                            deadline = time.monotonic() + self._timeout
                    else:
                        written = self._write(unsent[:_CHUNK])
                        unsent = unsent[written:]
                        if not unsent:
                            selector.unregister(self._input)
        if len(check_results) > len(questions) or partial.strip() or unsent:
            self._fail("wrote a line that answers no job")
        return check_results

    def _read_answers(self, partial: bytes) -> tuple[list[CheckResult], bytes]:
        """Read on from a `partial` line. Return the complete answers and the next partial line."""
        *lines, partial = (partial + self._read()).split(b"\n")
        answers = [self._parse_answer(line) for line in lines if line.strip()]
        if len(partial) > _LONGEST_ANSWER:
            self._fail("wrote a line of over 1 MiB")
        return answers, partial

    def _write(self, data: memoryview) -> int:
        try:
            return os.write(self._input.fileno(), data)
        except BrokenPipeError:
            self._fail_as_ended()

    def _read(self) -> bytes:
        return os.read(self._output.fileno(), _CHUNK) or self._fail_as_ended()

    def _parse_answer(self, line: bytes) -> CheckResult:
        try:
            answer = orjson.loads(line)
            verdict, detail = Verdict(answer["verdict"]), answer.get("detail") or None
        except (ValueError, TypeError, KeyError):
            # The line is not shown: it may well be a payload.
            self._fail(f"wrote a line that is not JSON with a verdict ({', '.join(Verdict)})")
        if verdict is Verdict.OK:
            return OK
        return CheckResult(verdict, detail and str(detail)[:_LONGEST_DETAIL])

    def _fail_as_ended(self) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)
        self._fail(f"ended before it had answered (exit status {self._process.returncode})")

    def _fail(self, what: str) -> NoReturn:
        """Stop the process, and raise an error that says `what` it did."""
        self._stop()
        raise RegistryError(
            f"{self._name} {what}. For each line that it reads, it must write and flush one "
            'such as {"verdict": "ok"}, and send all else to standard error.'
        )

    def _stop(self) -> None:
        """Kill the process and its children, if it still runs, and close the pipes."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._input.close()
        self._output.close()

    def close(self) -> None:
        """Give the process a moment to end at the close of its input, and then kill it."""
        self._input.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)
        self._stop()
