"""The middleware that admits a message to its actor, with the current version of its payload."""

from contextvars import ContextVar
from typing import Any

from dramatiq.middleware import Middleware, MiddlewareError, SkipMessage

from jobctl.errors import RegistryError
from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.gate import Gate, Refusal, version_in
from jobctl.guards.ledger import Ledger
from jobctl.model import Call
from jobctl.systems.dramatiq.guard.actors import Actors
from jobctl.systems.dramatiq.guard.fence import Fence

# The stored message that a worker thread has in hand, and whether its actor is running. An async
# actor runs in another thread, with a copy of this.
in_hand: ContextVar[tuple[Any, bool]] = ContextVar("jobctl_in_hand", default=(None, False))


def count_delivery(ledger: Ledger, stored: Any, call: Call) -> int | None:
    """Returns the version."""
    version, made = version_in(call, stored.options.get(VERSION_HEADER)), stored.message_timestamp
    made_at = made / 1000 if isinstance(made, int | float) else None
    ledger.counters.dequeued(stored.actor_name, version, made_at)
    return version


class Arrival(Middleware):
    """First of all, to note the arguments before other middleware changes them."""

    def before_process_message(self, broker: Any, message: Any) -> None:
        stored = message._message
        message.jobctl_arrived = Call(stored.args, dict(stored.kwargs))


class Delivery(Middleware):
    """Last before the actor, to see the arguments that it will get."""

    def __init__(self, actors: Actors, gate: Gate, ledger: Ledger) -> None:
        self._actors, self._gate, self.ledger = actors, gate, ledger

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        others = [each for each in broker.middleware if not isinstance(each, Arrival | Delivery)]
        others.sort(key=lambda each: isinstance(each, Fence))
        broker.middleware = [Arrival(), *others, self]
        try:
            self._gate.check_registries()
        except RegistryError as error:
            raise MiddlewareError(str(error)) from error  # any other is only logged
        self.ledger.announce()

    def before_process_message(self, broker: Any, message: Any) -> None:
        # Going through the proxy is slow. Other middleware may have put arguments on it.
        stored, own = message._message, vars(message)
        in_hand.set((stored, True))
        name = own.get("actor_name", stored.actor_name)
        call = Call(own.get("args", stored.args), own.get("kwargs", stored.kwargs))
        arrived = own.get("jobctl_arrived", call)
        version = count_delivery(self.ledger, stored, call)
        if message.failed:
            return
        signature = self._actors.signature(name)
        if _is_same(call, arrived):
            admitted = self._gate.admit(name, call, version, signature)
        else:
            admitted = self._admit_changed(name, call, arrived, version)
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

    def _admit_changed(
        self, name: str, call: Call, arrived: Call, version: int | None
    ) -> Call | Refusal:
        """Middleware has changed the arguments. What it supplies is no part of the payload."""
        gate, signature = self._gate, self._actors.signature(name)
        if not (contract := gate.contract(name)):
            return gate.admit(name, call, version, signature)
        # Middleware that takes keys away may have unpacked the payload from them.
        took_none = arrived.kwargs.keys() <= call.kwargs.keys()
        supplied = {
            key: value
            for key, value in call.kwargs.items()
            if key not in arrived.kwargs and key not in contract.model.fields
            if took_none or (signature and key in signature.hints)
        }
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
        return gate.misfit(admitted, signature) or admitted

    def after_process_message(self, broker: Any, message: Any, **outcome: Any) -> None:
        in_hand.set((message._message, False))
        # First after the actor. Other middleware finds what it left, and may tidy up for a retry.
        if call := vars(message).pop("jobctl_shadowed", None):
            message.args, message.kwargs = call.args, call.kwargs

    def before_ack(self, broker: Any, message: Any) -> None:
        if running := vars(message).pop("jobctl_running", None):
            running.__exit__()

    before_nack = before_ack


def _is_same(call: Call, arrived: Call) -> bool:
    """By identity, since what middleware puts in may not be comparable."""
    return (
        call.args is arrived.args
        and call.kwargs.keys() == arrived.kwargs.keys()
        and all(value is arrived.kwargs[key] for key, value in call.kwargs.items())
    )
