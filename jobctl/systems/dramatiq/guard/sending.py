"""Validates, stamps and counts a new job, and leaves one that is only sent again as it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dramatiq import MessageProxy

from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.gate import Gate, version_in
from jobctl.guards.ledger import Ledger
from jobctl.model import Call
from jobctl.registry.failures import Undecodable
from jobctl.systems.dramatiq.guard.actors import Actors
from jobctl.systems.dramatiq.guard.delivery import in_hand
from jobctl.systems.dramatiq.guard.letters import REDIS_ID


class Sender:
    def __init__(
        self, actors: Actors, gate: Gate, ledger: Ledger, send: Callable[..., Any]
    ) -> None:
        self._actors, self._gate, self._counters, self._send = actors, gate, ledger.counters, send

    def enqueue(self, message: Any, *args: Any, **options: Any) -> Any:
        current, is_running = in_hand.get()
        if current and _comes_from(message, current, is_running):
            if _is_retry(message, current, is_running):
                return self._send(message, *args, **options)
            # An actor sends a changed copy of its own message, in the shape that it knows.
            kept = {key: each for key, each in message.options.items() if key != VERSION_HEADER}
            message = replace(message, options=kept)
        elif REDIS_ID in message.options:
            return self._send(message, *args, **options)  # it has been stored before
        name, call = message.actor_name, Call(message.args, message.kwargs)
        if not _is_passed_on(message.message_id):
            try:
                stamps = self._stamps(name, call, message.options)
            except Undecodable:
                if is_running or not current or not (contract := self._gate.contract(name)):
                    raise
                # Middleware sends it, and an error would only be logged. It is parked on arrival.
                stamps = {VERSION_HEADER: contract.version}
            if stamps:
                message = message.copy(options=stamps)
        sent = self._send(message, *args, **options)
        self._counters.enqueued(name, version_in(call, message.options.get(VERSION_HEADER)))
        return sent

    def _stamps(self, name: str, call: Call, options: dict[str, Any]) -> dict[str, Any]:
        """The options that stamp a message and those nested in it."""
        stamps: dict[str, Any] = {}
        if self._gate.contract(name):
            signature, header = self._actors.stored_signature(name), options.get(VERSION_HEADER)
            stamps[VERSION_HEADER] = self._gate.stamp(name, call, signature, header)
        if step := options.get("pipe_target"):
            own = getattr(self._actors.find(name), "options", {})
            ignores = step["options"].get("pipe_ignore") or own.get("pipe_ignore")
            stamps["pipe_target"] = self._stamped(step, None if ignores else -1)
        if group := options.get("group_completion_callbacks"):
            stamps["group_completion_callbacks"] = [self._stamped(each, None) for each in group]
        return stamps

    def _stamped(self, fields: dict[str, Any], result_at: int | None) -> dict[str, Any]:
        if _is_passed_on(fields.get("message_id")):
            return fields
        call, options = Call(fields["args"], fields["kwargs"], result_at), fields["options"]
        return {**fields, "options": options | self._stamps(fields["actor_name"], call, options)}


def _is_retry(message: Any, current: Any, is_running: bool) -> bool:
    """Middleware sees only the stored version, so even a copy that it has changed is of that."""
    if isinstance(message, MessageProxy):
        return True
    return message.actor_name == current.actor_name and (
        not is_running or (message.args, message.kwargs) == (current.args, current.kwargs)
    )


def _comes_from(message: Any, current: Any, is_running: bool) -> bool:
    """Whether it has the options of the message in hand. A StubBroker sets no id among them."""
    if redis_id := message.options.get(REDIS_ID):
        return bool(redis_id == current.options.get(REDIS_ID))
    return isinstance(message, MessageProxy) or (
        is_running and message.message_id == current.message_id
    )


def _is_passed_on(message_id: object) -> bool:
    """A step of the message in hand was made by another release, and may be an old payload."""
    current, _ = in_hand.get()
    options = current.options if current else {}
    steps = [options.get("pipe_target"), *(options.get("group_completion_callbacks") or ())]
    return any(step and step.get("message_id") == message_id for step in steps)
