"""Tracks the jobs that guards are running in this process, so that none is upcast twice.

A guard hands over the current version of a payload, often with no `_v`. `registry.decode` would
take that for version 1.
"""

import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from jobctl.errors import RegistryError
from jobctl.formats.payload import VERSION_KEY
from jobctl.model import Call
from jobctl.registry.contract import Contract
from jobctl.registry.signatures import Signature

_in_context: ContextVar["RunningJob | None"] = ContextVar("jobctl_running_job", default=None)
# For a thread that a handler starts, which does not inherit its context.
_in_process: set["RunningJob"] = set()
_ever_run: set[Contract] = set()


class RunningJob:
    """Marks a job as running while its handler, which was given `call`, has not returned."""

    def __init__(
        self,
        contract: Contract | None,
        call: Call,
        version: int | None,
        signature: Signature | None,
    ) -> None:
        self.contract, self.version = contract, version
        self._call, self._names = call, signature.positional if signature else ()

    def __enter__(self) -> None:
        self._outer = _in_context.get()
        _in_context.set(self)
        _in_process.add(self)
        if self.contract:
            _ever_run.add(self.contract)

    def __exit__(self, *_: object) -> None:
        _in_process.discard(self)
        _in_context.set(self._outer)

    def was_given(self, payload: object) -> bool:
        """Whether `payload` equals the handler's keywords, named arguments or first argument."""
        args, kwargs = self._call.args, self._call.kwargs
        forms = [kwargs, {**dict(zip(self._names, args, strict=False)), **kwargs}, *args[:1]]
        return any(
            _without_version(form) == _without_version(payload)
            for form in forms
            if form or not args
        )


def version_to_read(contract: Contract, payload: object, stated: int | None) -> int:
    """Return the version that `registry.decode` takes a payload for.

    That is the `stated` one, or 1, unless a guard has already upcast the payload.
    """
    if contract.version in (1, stated) or contract not in _ever_run:
        return stated or 1
    own = _in_context.get()
    if own and own in _in_process and own.contract is not contract:
        return stated or 1  # another name's handler, which the guard gave no such payload
    jobs = [job for job in {own, *_in_process.copy()} if job and job.contract is contract]
    if _was_upcast(contract, payload, stated, jobs):
        return contract.version
    if stated is not None:
        return stated
    # Another thread may have outlived the job that started it.
    if jobs or threading.current_thread() is not threading.main_thread():
        raise RegistryError(
            f"This payload of '{contract.name}' has no version, and the guard may have upcast it "
            "already. If it is the job's own, put @jobctl.decodes on the handler and keep `_v` in "
            "the payload. If not, give registry.decode its version."
        )
    return 1


def _was_upcast(
    contract: Contract, payload: object, stated: int | None, jobs: list[RunningJob]
) -> bool:
    """Whether the payload is the one that a guard gave to one of these running jobs."""
    is_stamped = isinstance(payload, dict) and payload.get(VERSION_KEY) == contract.version
    # A handler may also state the version in its job's header, which the guard has dealt with.
    return any(
        stated in (None, job.version) and (is_stamped or job.was_given(payload)) for job in jobs
    )


def _without_version(payload: Any) -> Any:
    if not isinstance(payload, Mapping):
        return payload
    return {key: value for key, value in payload.items() if key != VERSION_KEY}
