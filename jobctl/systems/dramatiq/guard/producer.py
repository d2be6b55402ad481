"""Validates, stamps and counts a new job, and leaves one that is only sent again as it is."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dramatiq import MessageProxy
from dramatiq.middleware import Interrupt

from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards import recording_failures
from jobctl.guards.admission import Gate, version_in
from jobctl.guards.redis_stats import GuardStats
from jobctl.model import Call
from jobctl.systems.dramatiq.guard.actor_lookup import Actors
from jobctl.systems.dramatiq.guard.delivery import current_message
from jobctl.systems.dramatiq.guard.private_names import REDIS_ID


class Sender:
    def __init__(
        self, actors: Actors, gate: Gate, stats: GuardStats, send: Callable[..., Any]
    ) -> None:
        self._actors, self._gate, self._counters, self._send = actors, gate, stats.counters, send

    def enqueue(self, message: Any, *args: Any, **options: Any) -> Any:
        """Replace the broker's `enqueue`."""
        current, is_running = current_message.get()
        if current and _comes_from(message, current, is_running):
            if _is_retry(message, current, is_running):
                return self._send(message, *args, **options)
            # An actor sends a changed copy of its own message, in the shape that it knows.
            kept = {key: each for key, each in message.options.items() if key != VERSION_HEADER}
            message = replace(message, options=kept)
        elif REDIS_ID in message.options:
            return self._send(message, *args, **options)  # it has been stored before
        is_from_middleware = bool(current) and not is_running
        if not _is_passed_on(message.message_id):
            message = self._with_stamps(message, may_refuse=not is_from_middleware)
        sent = self._send(message, *args, **options)
        if is_from_middleware:
            # The actor is done, so a time limit or a shutdown must not fail it during this wait.
            with suppress(Interrupt):
                self._count(message)
        else:
            self._count(message)
        return sent

    def _count(self, message: Any) -> None:
        """Count an enqueue. An error must not reach the caller, who would send the job again."""
        with recording_failures.on_failure("count", "an enqueue"):
            call, header = Call(message.args, message.kwargs), message.options.get(VERSION_HEADER)
            self._counters.enqueued(message.actor_name, version_in(call, header))

    def _with_stamps(self, message: Any, *, may_refuse: bool) -> Any:
        """Validate a message and return it with its version."""
        name = message.actor_name
        try:
            stamps = self._stamps(name, Call(message.args, message.kwargs), message.options)
        except Exception:
            if may_refuse:
                raise
            # Middleware sends it, and an error would only be logged. It is checked on arrival.
            contract = self._gate.contract(name)
            stamps = {VERSION_HEADER: contract.version} if contract else {}
        return message.copy(options=stamps) if stamps else message

    def _stamps(self, name: str, call: Call, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options that stamp a message and those nested in it."""
        stamps: dict[str, Any] = {}
        if self._gate.contract(name):
            signature, header = self._actors.stored_signature(name), options.get(VERSION_HEADER)
            stamps[VERSION_HEADER] = self._gate.stamp(name, call, signature, header)
        if step := options.get("pipe_target"):
            own = getattr(self._actors.find(name), "options", {})
            ignores = step["options"].get("pipe_ignore") or own.get("pipe_ignore")
            stamps["pipe_target"] = self._stamped_step(step, None if ignores else -1)
        if group := options.get("group_completion_callbacks"):
            stamps["group_completion_callbacks"] = [
                self._stamped_step(each, None) for each in group
            ]
        return stamps

    def _stamped_step(self, fields: dict[str, Any], result_at: int | None) -> dict[str, Any]:
        """Return a nested message with its stamps. `result_at` is where a result is passed in."""
        if _is_passed_on(fields.get("message_id")):
            return fields
        call, options = Call(fields["args"], fields["kwargs"], result_at), fields["options"]
        return {**fields, "options": options | self._stamps(fields["actor_name"], call, options)}


def _is_retry(message: Any, current: Any, is_running: bool) -> bool:
    """Return whether a copy of the current message still has the stored version.

    Middleware sees only that version, so even a copy that it has changed is of that.
    """
    if isinstance(message, MessageProxy):
        return True
    return message.actor_name == current.actor_name and (
        not is_running or (message.args, message.kwargs) == (current.args, current.kwargs)
    )


def _comes_from(message: Any, current: Any, is_running: bool) -> bool:
    """Return whether a message is a copy of the current one. A StubBroker sets no Redis id."""
    if redis_id := message.options.get(REDIS_ID):
        return bool(redis_id == current.options.get(REDIS_ID))
    return isinstance(message, MessageProxy) or (
        is_running and message.message_id == current.message_id
    )


def _is_passed_on(message_id: object) -> bool:
    """Return whether this is a step of the current message, which another release has stamped."""
    current, _ = current_message.get()
    options = current.options if current else {}
    steps = [options.get("pipe_target"), *(options.get("group_completion_callbacks") or ())]
    return any(step and step.get("message_id") == message_id for step in steps)
