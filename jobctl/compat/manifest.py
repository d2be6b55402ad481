"""The manifest: a record of each wire name, the versions that it reads and their schemas."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, PositiveInt, ValidationError

from jobctl.common.program import program
from jobctl.compat.schema_validation import SchemaModel
from jobctl.errors import JobctlError, UsageError
from jobctl.formats.text_files import as_text
from jobctl.registry.app_handlers import App, Handler
from jobctl.registry.build_checker import FileRegistry
from jobctl.registry.checker import Checker
from jobctl.registry.contract import Contract, SchemaContract, Upcaster
from jobctl.registry.failures import PayloadError
from jobctl.registry.schema_documents import from_document, to_document
from jobctl.registry.signatures import Signature

FORMAT = 1
DEFAULT_FILE = "jobs.manifest.json"
# Generous, because earlier releases wrote very large files for types that contain each other.
MAX_FILE_BYTES = 512 * 1024 * 1024


def _canonical(document: dict[str, Any]) -> dict[str, Any]:
    """Return a schema as jobctl writes it today, so that equal schemas compare as equal.

    Earlier releases wrote a shared type out in full at each use.
    """
    try:
        return to_document(from_document(document))
    except ValueError as error:
        raise ValueError(f"not a schema: {error}") from None
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("not a schema") from None


Document = Annotated[dict[str, Any], AfterValidator(_canonical)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Parameters(_StrictModel):
    """A handler's Signature in the form that the file has."""

    types: dict[str, Document] = {}
    required: list[str] = []
    positional: list[str] = []
    positional_only: int = 0
    more_positional: bool = False
    more_keywords: bool = False
    extra_keywords: list[str] = []
    decodes: bool = False
    enforced: list[str] = []
    # Neither of these says whether a stored job fits, so a change to one alone outdates no file.
    decorated: bool = False
    drops_keywords: bool = False  # written for releases that know no `extra_keywords`

    def __eq__(self, other: object) -> bool:
        aside = {"decorated", "drops_keywords"}
        return isinstance(other, Parameters) and (
            self.model_dump(exclude=aside) == other.model_dump(exclude=aside)
        )

    @classmethod
    def of(cls, signature: Signature) -> "Parameters":
        """Return the stored form of a signature."""
        return cls(
            types={name: to_document(each) for name, each in signature.types.items()},
            required=sorted(signature.required),
            positional=list(signature.positional),
            positional_only=signature.positional_only,
            more_positional=signature.more_positional,
            more_keywords=signature.more_keywords,
            extra_keywords=sorted(signature.extra_keywords),
            decodes=signature.decodes,
            enforced=sorted(signature.enforced),
            decorated=not signature.is_certain,
            drops_keywords=signature.more_keywords and not signature.extra_keywords,
        )

    def signature(self) -> Signature:
        """Return the Signature that this records."""
        return Signature(
            hints={name: from_document(each) for name, each in self.types.items()},
            required=frozenset(self.required),
            positional=self.positional,
            positional_only=self.positional_only,
            more_positional=self.more_positional,
            more_keywords=self.more_keywords,
            extra_keywords=frozenset(self.extra_keywords),
            decodes=self.decodes,
            intermediary="a decorator or hook" if self.decorated else None,
            enforced=dict.fromkeys(self.enforced, _cannot_validate),
        )


def _cannot_validate(*_: object) -> None:
    """Stand in for a handler's own validation, by making the job `unchecked`."""
    raise PayloadError("a manifest cannot run the validation that this handler asks for")


class Drift(_StrictModel):
    """A field that came or went within one version, and so may be one half of a rename."""

    path: str
    type: str
    added: bool = False


class JobRecord(_StrictModel):
    """What the manifest holds for one wire name."""

    aliases: list[str] = []
    # Each version that is read. Code holds only the newest schema: the file remembers the others.
    versions: dict[PositiveInt, Document | None] = {}
    json_schema: bool = False  # the versions are JSON Schema files, so the code holds each of them
    retired: list[str] = []
    handler: Parameters | None = None
    bare: bool = False  # no guard can stand in front of the handler
    # Fields that stored payloads may still hold, by path.
    removed: dict[str, Document] = {}
    drift: list[Drift] = []  # oldest first

    @property
    def version(self) -> int:
        """The current version."""
        return max(self.versions, default=1)

    @property
    def payload(self) -> dict[str, Any] | None:
        """The schema of the current version, or None if the name has no payload type."""
        return self.versions.get(self.version)


class Manifest(_StrictModel):
    """The whole file."""

    format: int
    jobs: dict[str, JobRecord]
    # Whether the names are those of handlers, or only of payloads.
    routes: bool = False
    modules: list[str] = []
    # Written from a jobctl.Registry. Set only where no contract shows that.
    guarded: bool = False
    takes_guard: bool = True
    settings: dict[str, dict[str, list[str]]] = {}  # by system

    def text(self) -> str:
        """Return the text of the file."""
        return as_text(self.model_dump(exclude_defaults=True))

    def owners(self) -> dict[str, str]:
        """Return the main name of each name and alias."""
        return {each: name for name, job in self.jobs.items() for each in (*job.aliases, name)}


def how_to_restore() -> str:
    """Return the advice for a manifest that cannot be read."""
    return f"Restore it from version control, or delete it and run `{program()} manifest write`."


def parse(text: str, path: Path, failure: type[JobctlError] = UsageError) -> Manifest:
    """Return the manifest in `text`, or raise `failure` with a message that names `path`."""
    try:
        return Manifest.model_validate(_load_json(text, path, failure))
    except MemoryError:
        raise failure(
            f"{path} is too large for the memory that is free. {how_to_restore()}"
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top"
        problem = f"{path} is not a jobctl manifest (at {place}: {first['msg']})"
        raise failure(f"{problem}. {how_to_restore()}") from None


def _load_json(text: str, path: Path, failure: type[JobctlError]) -> Any:
    """Parse a manifest's JSON, and refuse a format that is newer than this release."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise failure(f"{path} is not valid JSON: {error}. {how_to_restore()}") from None
    if isinstance(document, dict) and not {"$schema", "properties"}.isdisjoint(document):
        raise failure(
            f"{path} is a JSON Schema, not a manifest. Give its folder as the --registry."
        )
    found = document.get("format") if isinstance(document, dict) else None
    if isinstance(found, int) and found > FORMAT:
        raise failure(f"{path} has format {found}, and this jobctl reads {FORMAT}. Upgrade jobctl.")
    return document


def describe(checker: Checker, recorded: Iterable[str] = ()) -> Manifest:
    """Return the manifest of today's code. `recorded` are the names that the file has."""
    if checker.apps:
        jobs = _handler_records(checker, recorded)
    else:
        contracts = dict.fromkeys(checker.contracts.values())
        jobs = {contract.name: _job_record(contract, None) for contract in contracts}
    if not jobs:
        raise UsageError(
            "The registry lists no wire names, so there is nothing to record. Give a --registry "
            "that does: a jobctl.Registry, an app, a module or a folder of JSON Schema files. "
            "An exec: decoder lists none."
        )
    modules = sorted({module for app in checker.apps for module in app.modules})
    guarded = checker.is_guarded and all(job.payload is None for job in jobs.values())
    return Manifest.model_construct(
        format=FORMAT,
        jobs=jobs,
        routes=bool(checker.apps),
        modules=modules,
        guarded=guarded,
        takes_guard=not checker.apps or any(app.takes_guard for app in checker.apps),
        settings={key: each for app in checker.apps for key, each in app.settings.items()},
    )


def _handler_records(checker: Checker, recorded: Iterable[str]) -> dict[str, JobRecord]:
    """Return a record for each handler of the apps, with the aliases that their guards route."""
    jobs: dict[str, JobRecord] = {}
    names = [*recorded, *checker.contracts]
    for app in checker.apps:
        for handler in app.listing(names):
            if handler.name not in jobs:
                jobs[handler.name] = _job_record(checker.contracts.get(handler.name), handler)
    taken = {alias for job in jobs.values() for alias in job.aliases}.union(jobs)
    for alias, name in checker.main_names.items():
        if name in jobs and alias not in taken:
            jobs[name].aliases = sorted([*jobs[name].aliases, alias])
    return jobs


def _job_record(contract: Contract | None, handler: Handler | None) -> JobRecord:
    """Return the record of a name that has this contract, this handler or both."""
    owner = handler or contract
    job = JobRecord(aliases=sorted(owner.aliases if owner else ()))
    job.bare = bool(handler and handler.is_bare)
    if contract:
        job.versions = dict.fromkeys(contract.versions)
        job.versions[contract.version] = to_document(contract.model.schema)
        job.retired = sorted(contract.model.retired)
    if isinstance(contract, SchemaContract):
        job.json_schema = True
        job.versions = {key: to_document(each.schema) for key, each in contract.models.items()}
        job.retired = sorted({key for each in contract.models.values() for key in each.retired})
    if handler and handler.signature:
        job.handler = Parameters.of(handler.signature)
    return job


def as_registry(manifest: Manifest) -> FileRegistry:
    """Return a manifest's handlers and contracts, so that jobs can be checked with no code."""
    contracts: dict[str, Contract] = {}
    handlers = []
    for name, job in manifest.jobs.items():
        if job.json_schema and job.payload is not None:
            contracts[name] = _schema_contract(name, job)
        elif job.payload is not None:
            older = {
                each: Upcaster(job.version, None) for each in job.versions if each < job.version
            }
            model = SchemaModel(job.payload, job.retired)
            contract = Contract(name, job.version, model, job.aliases, older)
            contracts.update(dict.fromkeys((name, *job.aliases), contract))
        hidden = "the manifest has only this handler's name"
        signature = partial(_signature, job)
        handlers.append(Handler(name, signature, job.aliases, hidden=hidden, is_bare=job.bare))
    app = App(
        handlers,
        modules=manifest.modules,
        takes_guard=manifest.takes_guard,
        settings=manifest.settings,
    )
    return FileRegistry(app if manifest.routes else None, contracts, manifest.guarded)


def _schema_contract(name: str, job: JobRecord) -> Contract:
    """Return the contract of a record that was written from JSON Schema files."""
    # Only now, so that no other manifest waits for the validation library.
    from jobctl.registry.json_schema.validation import JsonSchemaModel

    documents = {key: each for key, each in job.versions.items() if each is not None}
    return SchemaContract.of(
        name,
        {key: JsonSchemaModel(from_document(each), job.retired) for key, each in documents.items()},
    )


def _signature(job: JobRecord) -> Signature | None:
    return job.handler.signature() if job.handler else None
