"""Validates a job when it is enqueued and when it is delivered, for every guard."""

import logging
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from traceback import format_exception
from typing import Any, NamedTuple
from uuid import UUID

from jobctl.errors import UsageError
from jobctl.formats.guard_records import FailureRecord
from jobctl.formats.payload import VERSION_KEY, as_version, call_payload, version_of
from jobctl.model import Call, State, Verdict
from jobctl.registry.app_handlers import Handler
from jobctl.registry.call_binding import bind
from jobctl.registry.contract import Contract
from jobctl.registry.failures import FutureVersion, PayloadError, Undecodable, result_for_error
from jobctl.registry.job_decision import Decision
from jobctl.registry.registry import Registry
from jobctl.registry.running_jobs import RunningJob
from jobctl.registry.signatures import Signature

log = logging.getLogger("jobctl.guards")

# Some queues deliver these as they are. The others have only their JSON forms.
RICH_TYPES = (date, time, Decimal, UUID, bytes)
PATIENCE = 3600.0  # seconds for which a job is put off before it is quarantined
_SHORTEST_DELAY, _LONGEST_DELAY = 1.0, 60.0


class Refusal(NamedTuple):
    """Why a job must not reach its handler now. `error` holds no payload value."""

    reason: Verdict
    error: str
    may_pass: bool = False  # True if a later delivery or a newer worker may accept the job
    traceback: str | None = None  # of a decoder that raised. Unlike `error`, it may quote values

    def delay(self, waited: float) -> float | None:
        """Return the seconds to postpone the job, or None to quarantine it.

        `waited` is the seconds since it was first postponed.
        """
        if not self.may_pass or waited >= PATIENCE:
            return None
        return min(max(waited / 4, _SHORTEST_DELAY), _LONGEST_DELAY)

    def failure_record(self, **native: Any) -> FailureRecord:
        """Return the record with which to quarantine the job."""
        return FailureRecord(
            State.QUARANTINED, self.reason, self.error, self.traceback, native=native
        )


NO_HANDLER = Refusal(Verdict.NO_HANDLER, "no handler has this name")
CORRUPT = Refusal(Verdict.UNDECODABLE, "the message cannot be decoded")


def corrupt_because(error: BaseException) -> Refusal:
    """Return CORRUPT, with the traceback of the decoder's error."""
    return CORRUPT._replace(traceback="".join(format_exception(error)))


def version_in(call: Call, header: object = None) -> int | None:
    """Return a job's payload version, as `version_of` does but faster for a plain header."""
    return as_version(header) or version_of(call, header=header)


class Gate:
    """Checks jobs against the application's registries and its handlers' signatures."""

    def __init__(self, *registries: Registry | None, kept_types: tuple[type, ...] = ()) -> None:
        """`kept_types` are those that the queue delivers as they are, beyond JSON's own."""
        self._kept_types = kept_types
        self._registries = [each for each in registries if each is not None]
        for registry in self._registries:
            if not isinstance(registry, Registry):
                raise UsageError(
                    f"A guard takes a jobctl.Registry or None, not a {type(registry).__name__}."
                )
        self.has_registry = bool(self._registries)
        self._decision = lru_cache(4096)(self._make_decision)

    def contract(self, name: str) -> Contract | None:
        """Return the contract for a name, from the first registry that has one."""
        for registry in self._registries:
            if contract := registry.contract(name):
                return contract
        return None

    def main_name(self, name: str) -> str:
        """Return the name that an alias stands for, or `name` itself if it is no alias."""
        contract = self.contract(name)
        return contract.name if contract else name

    def running(
        self, name: str, call: Call, version: int | None, signature: Signature | None
    ) -> RunningJob:
        """Return a context manager to enter around a handler and its hooks, where they run.

        `call` is what `admit` returned, and `version` is the stored one.
        """
        return RunningJob(self.contract(name), call, version, signature)

    def check_registries(self) -> None:
        """Raise if a registry is invalid, so that a broken upcaster stops a worker at its start."""
        for registry in self._registries:
            registry.contracts()

    def build_validators(self) -> None:
        """Build every validator now, so that each forked process need not build its own."""
        for registry in self._registries:
            for contract in registry.contracts():
                with suppress(Exception):  # it is met again, by the first job of that name
                    _ = contract.model.schema, contract.model.validator

    def prepare(self, name: str, version: int | None, signature: Signature | None) -> None:
        """Work out ahead of a fork what `admit` needs for such a job."""
        self._decision(self.contract(name), version, signature)

    def stamp(
        self, name: str, call: Call, signature: Signature | None, header: object = None
    ) -> int | None:
        """Validate a new job, and give the version to store. None where it has no contract.

        Raises Undecodable. A version that the caller states, as `header` or `_v`, is kept.
        """
        if not (contract := self.contract(name)):
            return None
        is_stated = header is not None or VERSION_KEY in call_payload(call)
        version = version_in(call, header) if is_stated else contract.version
        try:
            if version is None:
                contract.admit(version)
            # A producer need not have the handler to name arguments by. The worker will validate.
            if version == contract.version and (bound := bind(contract.model, call, signature)):
                payload = contract.upcast(bound.payload, version)
                contract.model.validate(payload, awaited=bound.awaited)
        except Undecodable as error:
            raise Undecodable(f"'{name}' was not enqueued: {error}") from None
        except PayloadError:
            pass  # the payload is the result of an earlier step
        return version

    def admit(
        self, name: str, call: Call, version: int | None, signature: Signature | None
    ) -> Call | Refusal:
        """Return the arguments for the handler, or a Refusal.

        The result is `call` itself if nothing changes. `call` is never altered, so a retry can
        store it again, with its stamp.
        """
        try:
            return self._decision(self.contract(name), version, signature).arguments(call)
        except FutureVersion as error:
            return Refusal(error.verdict, str(error), may_pass=True)
        except PayloadError as error:
            return Refusal(Verdict.UNDECODABLE, str(error))
        except Exception as error:
            log.warning("The upcaster or validator of '%s' failed.", name, exc_info=True)
            return Refusal(Verdict.UNDECODABLE, str(result_for_error(error).detail), may_pass=True)

    def signature_mismatch(self, call: Call, signature: Signature | None) -> Refusal | None:
        """Return a Refusal if the arguments, as hooks have left them, do not fit the function."""
        try:
            if signature:
                signature.certain().check(call)
        except Undecodable as error:
            return Refusal(error.verdict, str(error))
        return None

    def _make_decision(
        self, contract: Contract | None, version: int | None, signature: Signature | None
    ) -> Decision:
        return Decision(
            contract,
            version,
            Handler("", lambda: signature),
            has_registry=self.has_registry,
            kept_types=self._kept_types,
        )
