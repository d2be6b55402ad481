"""What every guard decides about a job, when it is enqueued and when it is delivered."""

import logging
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from pydantic_core import to_json

from jobctl.errors import UsageError
from jobctl.formats.guard import Parking
from jobctl.formats.payload import VERSION_KEY, as_version, call_payload, version_of
from jobctl.model import Call, State, Verdict
from jobctl.registry import calls, schemas
from jobctl.registry.contract import Contract
from jobctl.registry.failures import FutureVersion, PayloadError, Undecodable, ruling_on
from jobctl.registry.registry import Registry
from jobctl.registry.running import RunningJob
from jobctl.registry.signatures import Signature

log = logging.getLogger("jobctl.guards")

# Celery and RQ deliver these as they are. Dramatiq and Procrastinate have only their JSON forms.
RICH_TYPES = (date, time, Decimal, UUID, bytes)
PATIENCE = 3600.0  # seconds for which a job is put off before it is quarantined
_SHORTEST_DELAY, _LONGEST_DELAY = 1.0, 60.0


class Refusal(NamedTuple):
    """Why a job must not reach its handler now. `error` holds no payload value."""

    reason: Verdict
    error: str
    may_pass: bool = False

    def delay(self, waited: float) -> float | None:
        """Seconds to put the job off, `waited` after it first was. None means quarantine it."""
        if not self.may_pass or waited >= PATIENCE:
            return None
        return min(max(waited / 4, _SHORTEST_DELAY), _LONGEST_DELAY)

    def parking(self, **native: Any) -> Parking:
        return Parking(State.QUARANTINED, self.reason, self.error, native=native)


NO_HANDLER = Refusal(Verdict.NO_HANDLER, "no handler has this name")
CORRUPT = Refusal(Verdict.UNDECODABLE, "the message cannot be decoded")


def version_in(call: Call, header: object = None) -> int | None:
    """`version_of`, quick for the usual stamp."""
    return as_version(header) or version_of(call, header=header)


def require_hooks(library: str, owner: object, *names: str) -> None:
    """Refuse a release of the queue library that lacks something private that a guard uses."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise UsageError(
            f"This release of {library} lacks {', '.join(missing)}, which jobctl's guard needs. "
            "Upgrade jobctl, or use a release that its manual lists as tested."
        )


class _Usual:
    """The usual job of one handler: current, valid keywords, with none to add or to leave out.

    All that does not depend on the job is settled here, once.
    """

    __slots__ = ("_keys", "_validate", "_version", "runs_own_code")

    def __init__(self, contract: Contract, signature: Signature | None) -> None:
        schema = contract.model.schema
        self._version, self._validate = contract.version, contract.model.validator.validate_json
        self._keys = schema.get("properties", {}).keys()  # None where no job is usual
        try:
            if signature:
                signature.refuse_misfit(Call((), dict.fromkeys(self._keys)))
        except Undecodable:
            self._keys = None
        if signature and signature.reads_version:
            self._keys = None
        # A validator, or the factory of a default further down.
        self.runs_own_code = any(
            "x-validator" in node
            or (node is not schema and node.get("properties", {}).keys() - node.get("required", ()))
            for node in schemas.walk(schema)
        )

    def fits(self, call: Call, version: int | None) -> bool:
        if version != self._version or call.args or call.kwargs.keys() != self._keys:
            return False
        try:
            self._validate(to_json(call.kwargs), strict=True)
        except (ValueError, TypeError, KeyError):
            return False
        return True


class Gate:
    def __init__(self, *registries: Registry | None, kept_types: tuple[type, ...] = ()) -> None:
        """`kept_types` are those that the queue delivers as they are, beyond JSON's own."""
        self._kept_types = kept_types
        self._registries = [each for each in registries if each is not None]
        for registry in self._registries:
            if not isinstance(registry, Registry):
                raise UsageError(
                    f"A guard takes a jobctl.Registry or None, not a {type(registry).__name__}."
                )
        self._contracts: dict[str, Contract] = {}
        self._usual = lru_cache(4096)(_Usual)

    def contract(self, name: str) -> Contract | None:
        # Misses are not kept: a payload may be registered after the guard is installed.
        if contract := self._contracts.get(name):
            return contract
        for registry in self._registries:
            if contract := registry.contract(name):
                return self._contracts.setdefault(name, contract)
        return None

    def main_name(self, name: str) -> str:
        """The name that an alias in the registry stands for. Any other name is its own."""
        contract = self.contract(name)
        return contract.name if contract else name

    def running(
        self, name: str, call: Call, version: int | None, signature: Signature | None
    ) -> RunningJob:
        """Enter this around each handler and its hooks, in the process that runs them.

        `call` is what `admit` gave, and `version` the stored one.
        """
        return RunningJob(self.contract(name), call, version, signature)

    def check_registries(self) -> None:
        """Call when a worker starts, so that an upcaster that leads nowhere stops it there."""
        for registry in self._registries:
            registry.contracts()

    def stamp(
        self, name: str, call: Call, signature: Signature | None, header: object = None
    ) -> int | None:
        """Validate a new job, and give the version to store. None where it has no contract.

        Raises Undecodable. A version that the caller states, as `header` or `_v`, is kept.
        """
        if not (contract := self.contract(name)):
            return None
        try:
            if header is None and VERSION_KEY not in call_payload(call):
                return calls.stamp(contract, call, signature)
            version = version_in(call, header)
            if version is None:
                contract.admit(version)
            if version == contract.version:
                calls.stamp(contract, call, signature)
            return version
        except Undecodable as error:
            raise Undecodable(f"'{name}' was not enqueued: {error}") from None

    def admit(
        self, name: str, call: Call, version: int | None, signature: Signature | None
    ) -> Call | Refusal:
        """The arguments for the handler, which are `call` itself where nothing changes.

        `call` is never altered, so a retry can store it again, with its stamp.
        """
        try:
            if not (contract := self._contracts.get(name) or self.contract(name)):
                return self._without_contract(call, version, signature)
            if self._usual(contract, signature).fits(call, version):
                return call
            return self._by_contract(contract, call, version, signature)
        except FutureVersion as error:
            return Refusal(error.verdict, str(error), may_pass=True)
        except PayloadError as error:
            return Refusal(Verdict.UNDECODABLE, str(error))
        except Exception as error:
            log.warning("The upcaster or validator of '%s' failed.", name, exc_info=True)
            return Refusal(Verdict.UNDECODABLE, str(ruling_on(error).detail), may_pass=True)

    def surely_admits(
        self, name: str, call: Call, version: int | None, signature: Signature | None
    ) -> bool:
        """Whether `admit` gives `call` itself. False where only the application's code can say."""
        if contract := self.contract(name):
            usual = self._usual(contract, signature)
            return not usual.runs_own_code and usual.fits(call, version)
        return self.admit(name, call, version, signature) is call

    def _by_contract(
        self, contract: Contract, call: Call, version: int | None, signature: Signature | None
    ) -> Call:
        contract.admit(version)
        try:
            bound = calls.bind(contract, call, version, signature)
        except Undecodable:
            raise
        except PayloadError:
            if version != contract.version:
                raise calls.unnamed(contract, version) from None
            return calls.without_stamp(call)
        payload = contract.upcast(bound.payload, version)
        decoded = contract.model.validate(payload)
        given = calls.handler_call(contract, bound, payload, decoded, signature, self._kept_types)
        if signature:
            signature.refuse_misfit(given)
        if bound.is_sole_argument:
            is_same = given.args[0].keys() == bound.payload.keys()
        else:
            is_same = (
                len(given.args) == len(call.args) and given.kwargs.keys() == call.kwargs.keys()
            )
        return call if is_same and version == contract.version else given

    def _without_contract(
        self, call: Call, version: int | None, signature: Signature | None
    ) -> Call:
        if self._registries:
            call = calls.without_contract(call, version, signature)
        if signature:
            signature.refuse_misfit(call)
        return call
