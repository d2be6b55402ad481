"""The middleware that admits a message to its actor, with the current version of its payload."""

import time
from contextvars import ContextVar
from typing import Any

from dramatiq.middleware import Middleware, MiddlewareError, SkipMessage

from jobctl.errors import RegistryError, UsageError
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards import recording_failures
from jobctl.guards.admission import Gate, Refusal, log, version_in
from jobctl.guards.redis_stats import GuardStats
from jobctl.guards.startup_checks import Support
from jobctl.model import Call, Verdict
from jobctl.registry.contract import Contract
from jobctl.registry.signatures import Signature
from jobctl.systems.dramatiq.guard.actor_lookup import Actors
from jobctl.systems.dramatiq.guard.middleware_base import GuardMiddleware
from jobctl.systems.dramatiq.guard.revoked_messages import RevocationCheck

# The stored message that a worker thread is processing, and whether its actor is running. An
# async actor runs in another thread, with a copy of this.
current_message: ContextVar[tuple[Any, bool]] = ContextVar(
    "jobctl_current_message", default=(None, False)
)


def count_delivery(stats: GuardStats, stored: Any) -> None:
    """Count a delivery, with the time at which its message was made. It never raises."""
    with recording_failures.on_failure("count", "a delivery"):
        try:
            name, made = stored.actor_name, stored.message_timestamp
            call = Call(stored.args, stored.kwargs)
            version = version_in(call, stored.options.get(VERSION_HEADER))
            # Any producer wrote this number, and a huge one would overflow a float.
            made_at = (
                min(made, time.time() * 1000) / 1000 if isinstance(made, int | float) else None
            )
        except Exception as error:
            log.warning("A job is counted under no name: %r", error)
            name, version, made_at = OTHER_NAMES, None, time.time()
        stats.counters.dequeued(name, version, made_at)


class StartupCheck(Middleware):
    """Stops a worker whose release of Dramatiq or whose registry the guard cannot work with."""

    def __init__(self, gate: Gate, support: Support) -> None:
        self._gate, self._support = gate, support

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        try:
            self._support.require_for_worker()
            self._gate.check_registries()
        except (RegistryError, UsageError) as error:
            raise MiddlewareError(str(error)) from error  # any other is only logged


class Arrival(GuardMiddleware):
    """Notes a message's arguments, and counts it, before any other middleware sees it.

    So a message that middleware skips is counted too, and a slow count spends no time limit.
    """

    def __init__(self, stats: GuardStats) -> None:
        super().__init__()
        self._stats = stats

    def before_process_message(self, broker: Any, message: Any) -> None:
        stored = message._message
        message.jobctl_arrived = Call(stored.args, dict(stored.kwargs))
        count_delivery(self._stats, stored)


class Admission(GuardMiddleware):
    """Refuses a message, or upcasts it. It comes last, to see what the actor will get."""

    def __init__(self, actors: Actors, gate: Gate, stats: GuardStats) -> None:
        super().__init__()
        self._actors, self._gate, self._stats = actors, gate, stats

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        others = [each for each in broker.middleware if not isinstance(each, Arrival | Admission)]
        others.sort(key=lambda each: isinstance(each, RevocationCheck))
        broker.middleware = [Arrival(self._stats), *others, self]
        self._stats.announce()

    def before_process_message(self, broker: Any, message: Any) -> None:
        # Going through the proxy is slow. Other middleware may have put arguments on it.
        stored, own = message._message, vars(message)
        current_message.set((stored, True))
        if message.failed:
            return
        name = own.get("actor_name", stored.actor_name)
        call = Call(own.get("args", stored.args), own.get("kwargs", stored.kwargs))
        version = signature = None
        try:
            version = version_in(call, stored.options.get(VERSION_HEADER))
            signature = self._actors.signature(name)
            admitted = self._admit(name, call, own.get("jobctl_arrived", call), version, signature)
        except Exception as error:
            admitted = self._gate_failed(name, call, error)
        if isinstance(admitted, Refusal):
            message.jobctl_refusal = admitted
            message.fail()
            raise SkipMessage(admitted.error)
        if admitted is not call:
            # These shadow the stored message's own, which is what a retry copies.
            message.jobctl_shadowed = call
            message.args, message.kwargs = tuple(admitted.args), admitted.kwargs
        message.jobctl_running = self._gate.running(name, admitted, version, signature)
        message.jobctl_running.__enter__()

    def _gate_failed(self, name: str, call: Call, error: Exception) -> Call | Refusal:
        """Let a job that could not be checked run, unless it may need upcasting."""
        log.error("A job of '%s' could not be checked.", name, exc_info=error)
        if not self._gate.contract(name):
            return call
        problem = f"the guard could not check it ({type(error).__name__})"
        return Refusal(Verdict.UNDECODABLE, problem, may_pass=True)

    def _admit(
        self, name: str, call: Call, arrived: Call, version: int | None, signature: Signature | None
    ) -> Call | Refusal:
        """Return the actor's arguments. What middleware has added is no part of the payload."""
        gate = self._gate
        if _is_same(call, arrived) or not (contract := gate.contract(name)):
            return gate.admit(name, call, version, signature)
        supplied = _supplied_by_middleware(call, arrived, contract, signature)
        payload = Call(call.args, {k: v for k, v in call.kwargs.items() if k not in supplied})
        lenient = signature and signature.behind("middleware", Middleware.before_process_message)
        admitted = gate.admit(name, payload, version, lenient)
        if not isinstance(admitted, Refusal):
            given = Call(admitted.args, {**admitted.kwargs, **supplied})
            admitted = call if admitted is payload else given
        elif version == contract.version and not admitted.may_pass:
            # It may have turned a valid value into what the actor wants, such as an id into a row.
            is_valid = not isinstance(gate.admit(name, arrived, version, lenient), Refusal)
            admitted = call if is_valid else admitted
        if isinstance(admitted, Refusal) or not (signature and signature.is_certain):
            return admitted
        return gate.signature_mismatch(admitted, signature) or admitted

    def after_process_message(self, broker: Any, message: Any, **outcome: Any) -> None:
        current_message.set((message._message, False))
        # This runs first after the actor. Other middleware gets back the arguments that it left.
        if call := vars(message).pop("jobctl_shadowed", None):
            message.args, message.kwargs = call.args, call.kwargs

    def before_ack(self, broker: Any, message: Any) -> None:
        if running := vars(message).pop("jobctl_running", None):
            running.__exit__()

    before_nack = before_ack


def _supplied_by_middleware(
    call: Call, arrived: Call, contract: Contract, signature: Signature | None
) -> dict[str, Any]:
    """Return the keywords that middleware has added for the actor, beside the payload."""
    added = {
        key: value
        for key, value in call.kwargs.items()
        if key not in arrived.kwargs and key not in contract.model.fields
    }
    if arrived.kwargs.keys() <= call.kwargs.keys():
        return added
    # Middleware that takes keys away may have unpacked the payload from them.
    return {key: value for key, value in added.items() if signature and key in signature.hints}


def _is_same(call: Call, arrived: Call) -> bool:
    """Compare two calls by identity, since what middleware puts in may not be comparable."""
    return (
        call.args is arrived.args
        and call.kwargs.keys() == arrived.kwargs.keys()
        and all(value is arrived.kwargs[key] for key, value in call.kwargs.items())
    )
