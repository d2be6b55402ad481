"""Reads and checks fixtures: payloads kept with the tests, as `<wire name>/v<N>[-k].json`.

In format 1 a file is the bare payload. Any other states its format under `_jobctl`, as does the
envelope for what a JSON object cannot hold:
`{"_jobctl": 1, "args": [...], "kwargs": {...}}`, or `{"_jobctl": 1, "base64": "..."}`.
"""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jobctl.errors import UsageError
from jobctl.formats.payload import MAX_BYTES, TOO_LARGE, load_json
from jobctl.formats.text_files import read_text
from jobctl.model import Call, Job, State, Unreadable, Verdict
from jobctl.registry.checker import Checker

DEFAULT_FOLDER = "tests/payloads"
FORMAT = 1
_FORMAT_KEY = "_jobctl"
_FILE_NAME = re.compile(r"v0*([1-9]\d{0,8})(-.+)?\.json", re.I)


class Fixture(NamedTuple):
    """One saved payload, with the name and version that its path gives."""

    path: Path
    wire_name: str
    version: int
    body: Call | str | bytes | Unreadable

    @property
    def job(self) -> Job:
        return Job(str(self.path), self.wire_name, self.version, None, State.READY, "", self.body)


class FixtureProblem(NamedTuple):
    """A fixture that is not `ok`, or a version that has no fixture."""

    wire_name: str
    version: int
    verdict: Verdict | Literal["missing"]
    detail: str | None
    file: str | None = None


class FixtureCheck(NamedTuple):
    """How many fixtures were checked, and the problems that were found."""

    checked: int
    problems: list[FixtureProblem]

    @property
    def breaking(self) -> bool:
        return any(each.verdict is not Verdict.UNCHECKED for each in self.problems)


class _Envelope(BaseModel):
    """The long form of a fixture file, for positional arguments or raw bytes."""

    model_config = ConfigDict(extra="forbid", strict=True)

    format: Annotated[int, Field(alias=_FORMAT_KEY)]
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    result_at: Literal[0, -1] | None = None
    base64: str | None = None


def folder_name(wire_name: str) -> str:
    """Return a wire name as one harmless path segment, from which it can be read back."""
    return re.sub(r"^\.", "%2E", quote(wire_name, safe=":@+="))


def document_of(body: Call | bytes) -> Any:
    """Return the JSON document that a fixture file holds for this body."""
    if isinstance(body, bytes):
        return {_FORMAT_KEY: FORMAT, "base64": base64.b64encode(body).decode()}
    if not body.args and body.result_at is None and _FORMAT_KEY not in body.kwargs:
        return body.kwargs
    chained = {} if body.result_at is None else {"result_at": body.result_at}
    return {_FORMAT_KEY: FORMAT, "args": list(body.args), "kwargs": body.kwargs, **chained}


def body_of(text: str, path: Path) -> Call | str | bytes:
    """Return the body in a fixture file's text. `path` is for error messages."""
    document = load_json(text)
    if not (isinstance(document, dict) and _FORMAT_KEY in document):
        return text
    if isinstance(found := document[_FORMAT_KEY], int) and found > FORMAT:
        raise UsageError(f"{path} has format {found}, and this jobctl reads {FORMAT}. Upgrade it.")
    try:
        envelope = _Envelope.model_validate(document)
        if envelope.base64 is not None:
            return base64.b64decode(envelope.base64, validate=True)
    except (ValidationError, ValueError):
        raise UsageError(f"{path} is not a well-formed fixture. Capture it again.") from None
    return Call(envelope.args, envelope.kwargs, envelope.result_at)


def read_fixtures(folder: Path) -> Iterator[Fixture]:
    """Yield the fixtures in a folder, reading one file at a time."""
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        is_json = path.suffix.lower() == ".json" and not path.is_dir()
        if not is_json or any(part.startswith(".") for part in parts):
            continue
        # A file that was passed over in silence would look as if it had been checked.
        if not (named := _FILE_NAME.fullmatch(path.name)) or len(parts) != 2:
            raise UsageError(
                f"{path} is not named like a fixture. Move it to {folder}/<wire name>/v<N>.json, "
                "or v<N>-2.json for a second one."
            )
        yield Fixture(path, unquote(parts[0]), int(named[1]), _read_body(path))


def _read_body(path: Path) -> Call | str | bytes | Unreadable:
    """Return a fixture's payload. A file over the limit for payloads is not read."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        return TOO_LARGE
    return body_of(read_text(path, max_bytes=MAX_BYTES), path)


def check_fixtures(checker: Checker, folder: Path) -> FixtureCheck:
    """Check each fixture in a folder, and that each version which the code reads has one."""
    checked, problems, covered = 0, [], set()
    for fixture in read_fixtures(folder):
        name, version = fixture.wire_name, fixture.version
        checked += 1
        covered.add((name, version))
        [check_result] = checker.check([fixture.job])
        if check_result.verdict is not Verdict.OK:
            file = str(fixture.path)
            problems.append(
                FixtureProblem(name, version, check_result.verdict, check_result.detail, file)
            )
    for names, versions in _expected_versions(checker):
        for version in versions:
            if not any((name, version) in covered for name in names):
                wanted = folder / folder_name(names[0]) / f"v{version}.json"
                detail = f"no fixture covers this version: capture one, or write {wanted}"
                problems.append(FixtureProblem(names[0], version, "missing", detail))
    if not checked and not problems:
        problems.append(FixtureProblem("*", 1, "missing", f"{folder} holds no fixtures"))
    return FixtureCheck(checked, problems)


def _expected_versions(checker: Checker) -> list[tuple[list[str], list[int]]]:
    """Return each name that needs fixtures, with its aliases, and the versions that it reads."""
    expected = {
        contract.name: ([contract.name, *contract.aliases], contract.versions)
        for contract in checker.contracts.values()
    }
    # A module does not say which of its functions are ever enqueued, so none is expected.
    for handler in (each for app in checker.apps if not app.modules for each in app.listing()):
        names, _ = expected.setdefault(handler.name, ([handler.name], [1]))
        names += handler.aliases
    return list(expected.values())
