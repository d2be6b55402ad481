"""Captures fixtures from stored jobs: one for each shape of payload."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.compat import fixtures
from jobctl.compat.anonymize import Anonymizer
from jobctl.errors import UsageError
from jobctl.formats.payload import VERSION_KEY, load_json
from jobctl.formats.text_files import as_text
from jobctl.model import Body, Call, CheckResult, Job, Unreadable, Verdict
from jobctl.registry import schemas
from jobctl.registry.checker import Checker
from jobctl.registry.failures import literals, looks_like_field
from jobctl.registry.schemas import Schema
from jobctl.registry.signatures import AWAITED, positional_arguments

MOST_SHAPES = 100  # per wire name and version
_MOST_TRIES = 500  # at stand-ins, per wire name and version
_LONGEST_FOLDER_NAME = 255
_USABLE = (Verdict.OK, Verdict.UNCHECKED)

FAILING = "it does not decode today"
NO_STAND_INS = "no stand-in values pass its validators: write this fixture by hand, or use --raw"
UNREADABLE = "it has no JSON form that jobctl can read"
TOO_MANY = f"it has over {MOST_SHAPES} shapes"
BAD_NAME = "its wire name cannot be a folder's"


class _PayloadTypes:
    """The schemas of one wire name's arguments, which tell a payload's structure from its data."""

    def __init__(self, checker: Checker, name: str, version: int) -> None:
        handler, contract = checker.handler_and_contract(name)
        signature = handler.signature if handler else None
        self.positional = signature.positional if signature else ()
        self.types: dict[str, Schema] = dict(signature.types) if signature else {}
        self.payload: Schema = {}
        self.words: set[str] = set()
        if contract:
            model = contract.model_of(version)
            self.payload = model.schema
            self.types |= model.fields
            for node in schemas.walk(self.payload):
                members = (each for each in node.get("enum", ()) if isinstance(each, str))
                self.words.update(schemas.fields(node), members)
            for upcaster in contract.upcasters.values():
                self.words |= literals(upcaster.function)
        self._masker = Anonymizer(self.words)

    def _keyword_schema(self, stored: Iterable[Any]) -> Schema:
        """Return a schema in which the stored keys are fields, unless the type takes any key."""
        if "anyOf" in self.payload:
            return self.payload
        if others := self.payload.get("additionalProperties"):
            return {"properties": self.types, "additionalProperties": others}
        unknown = (key for key in stored if key not in self.types and looks_like_field(key))
        return {"properties": {key: {} for key in unknown} | self.types}

    def _arguments(self, call: Call) -> list[tuple[Any, Schema]]:
        """Return each stored positional argument with its schema."""
        given = list(enumerate(positional_arguments(call)))
        names = dict(enumerate(self.positional))
        return [(v, self.types.get(names.get(i, ""), {})) for i, v in given if v is not AWAITED]

    def _is_sole_mapping(self, call: Call) -> bool:
        """Whether the call's one argument is the whole payload."""
        if call.kwargs or len(call.args) != 1 or not isinstance(call.args[0], dict):
            return False
        return bool(self.payload) and schemas.fields(self.payload).keys().isdisjoint(
            self.positional
        )

    def shape(self, call: Call) -> Hashable:
        """Return a value that is equal for calls that differ only in their data."""
        shape = self._masker.shape
        if self._is_sole_mapping(call):
            return "sole", shape(call.args[0], self._keyword_schema(call.args[0]))
        args = tuple(shape(*each) for each in self._arguments(call))
        return args, call.result_at, shape(dict(call.kwargs), self._keyword_schema(call.kwargs))

    def mask(self, call: Call, *, keep_layout: bool) -> Call:
        """Return the call with stand-ins for its data, and with its version kept."""
        mask = Anonymizer(self.words, keep_layout=keep_layout).mask

        def payload(stored: Any) -> Any:
            stamp = {key: v for key, v in stored.items() if key == VERSION_KEY and type(v) is int}
            rest = {key: value for key, value in stored.items() if key not in stamp}
            return mask(rest, self._keyword_schema(rest)) | stamp

        if self._is_sole_mapping(call):
            return Call([payload(call.args[0])], {}, call.result_at)
        args = [mask(*each) for each in self._arguments(call)]
        return Call(args, payload(call.kwargs), call.result_at)


class FixtureCollector:
    """Adds fixtures to a folder, and never changes a file that is there."""

    def __init__(self, checker: Checker | None, folder: Path, *, raw: bool) -> None:
        self.written: list[Path] = []
        self.skipped: Counter[tuple[str | None, int | None, str]] = Counter()
        self._checker, self._folder, self._raw = checker, folder, raw
        self._types_of = lru_cache(4096)(partial(_PayloadTypes, checker or Checker()))
        self._shapes: defaultdict[tuple[str, int], set[Hashable]] = defaultdict(set)
        self._tries: Counter[Hashable] = Counter()
        with stdout_to_stderr():
            for fixture in fixtures.read_fixtures(folder):
                [check_result] = self._rule([fixture.job])
                # One that fails, as if captured with no registry, stands for no stored payload.
                if (
                    check_result.verdict in _USABLE
                    and (body := self._capturable(fixture.body)) is not None
                ):
                    shape = self._shape(fixture.wire_name, fixture.version, body)
                    self._shapes[fixture.wire_name, fixture.version].add(shape)

    def add(self, jobs: Sequence[Job]) -> None:
        """Write a fixture for each new shape among the jobs, and count those that are left out."""
        with stdout_to_stderr():
            for job, check_result in zip(jobs, self._rule(jobs), strict=True):
                name, version, body = job.wire_name, job.version, job.body
                if body is not None and (
                    why := self._capture(name, version, body, check_result.verdict)
                ):
                    self.skipped[name, version, why] += 1

    def _rule(self, jobs: Sequence[Job]) -> list[CheckResult]:
        return (
            self._checker.check(jobs)
            if self._checker
            else [CheckResult(Verdict.UNCHECKED)] * len(jobs)
        )

    def _capturable(self, body: Body) -> Call | bytes | None:
        """Return a body in a form that a fixture can hold, or None. Bytes need `raw`."""
        if isinstance(body, Call):
            return None if body.has_opaque else body
        if isinstance(body, Unreadable):
            return body.raw if self._raw else None
        if body is not None and isinstance(payload := load_json(body), dict):
            return Call((), payload)
        return (body.encode() if isinstance(body, str) else body) if self._raw else None

    def _shape(self, name: str, version: int, body: Call | bytes) -> Hashable:
        return "bytes" if isinstance(body, bytes) else self._types_of(name, version).shape(body)

    def _capture(
        self, name: str | None, version: int | None, stored: Body, verdict: Verdict
    ) -> str:
        """Write a fixture for a payload of a new shape. Return why it is left out, or else ""."""
        if name is None or version is None or verdict not in _USABLE:
            return FAILING
        if (body := self._capturable(stored)) is None:
            return UNREADABLE
        shape, known = self._shape(name, version, body), self._shapes[name, version]
        if shape in known:
            return ""
        if len(known) >= MOST_SHAPES:
            return TOO_MANY
        if not 0 < len(fixtures.folder_name(name)) <= _LONGEST_FOLDER_NAME:
            return BAD_NAME
        if self._tries[name, version] >= _MOST_TRIES:
            return NO_STAND_INS
        problem = self._save(name, version, body, verdict)
        if not problem:
            known.add(shape)
        return problem

    def _save(self, name: str, version: int, body: Call | bytes, verdict: Verdict) -> str:
        """Write the first masked form that decodes as well as the payload. Return why none did."""
        candidates = [body]
        if isinstance(body, Call) and not self._raw:
            types = self._types_of(name, version)
            candidates = [types.mask(body, keep_layout=each) for each in (False, True)]
        for candidate in candidates:
            try:
                text = as_text(to_jsonable_python(fixtures.document_of(candidate)))
            except (PydanticSerializationError, ValueError):
                return UNREADABLE
            job = Job.bare(name, version, fixtures.body_of(text, self._folder))
            if self._rule([job])[0].verdict in (verdict, Verdict.OK):
                # The file's shape can differ from the payload's, and a second run compares both.
                saved = self._shape(name, version, self._capturable(job.body) or candidate)
                if saved not in self._shapes[name, version]:
                    self._write(name, version, text)
                    self._shapes[name, version].add(saved)
                return ""
        self._tries[name, version] += 1
        return NO_STAND_INS

    def _write(self, name: str, version: int, text: str) -> None:
        """Write a fixture under the first free file name of its version."""
        folder = self._folder / fixtures.folder_name(name)
        names = (f"v{version}.json" if k == 1 else f"v{version}-{k}.json" for k in count(1))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path = next(folder / each for each in names if not (folder / each).exists())
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Name another."
            ) from error
        self.written.append(path)
