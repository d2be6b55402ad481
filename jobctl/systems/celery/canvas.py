"""The tasks that a Celery message names besides its own: chain steps, chord bodies, callbacks."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Call
from jobctl.systems.celery.inflight_records import TaskSummary

# Every signature that Celery writes has this key, wherever in the arguments it is.
SIGNATURE_MARK = "subtask_type"

# What a step gets besides its own arguments: nothing, its parent's result, or unknown.
Gets = Literal["nothing", "result", "unknown"]


class CanvasStep(NamedTuple):
    """The signature of a task that another job will send, and what it is passed then."""

    signature: dict[str, Any]
    gets: Gets

    @property
    def name(self) -> str:
        return str(self.signature["task"])

    @property
    def options(self) -> Mapping[str, Any]:
        return mapping(self.signature.get("options"))

    @property
    def stamp(self) -> object:
        """The version header of the signature, as stored."""
        return mapping(self.options.get("headers")).get(VERSION_HEADER)

    @property
    def own_call(self) -> Call:
        """The signature's own arguments, without the result that its parent may add."""
        args = self.signature.get("args")
        return Call(
            args if isinstance(args, list | tuple) else (),
            mapping(self.signature.get("kwargs")),
            0 if self.gets == "result" else None,
        )

    @property
    def version(self) -> int | None:
        return version_of(self.own_call, header=self.stamp)

    def named(self, host_id: str, number: int) -> TaskSummary:
        """Return the step's id, name, version and queue. Its own task id is preferred.

        Each member of a chord carries the chord's body under that one id, and the body runs once.
        """
        job_id = self.options.get("task_id") or f"{host_id}#{number}"
        queue = self.options.get("queue")
        queue = valid_unicode(queue) if isinstance(queue, str) else None
        return TaskSummary(valid_unicode(job_id), valid_unicode(self.name), self.version, queue)

    def set_option(self, name: str, value: object) -> None:
        # A new mapping, since signatures may share one.
        self.signature["options"] = {**self.options, name: value}

    def set_stamp(self, version: int | None) -> None:
        headers = mapping(self.options.get("headers"))
        self.set_option("headers", {**headers, VERSION_HEADER: version})


def mapping(value: object) -> Mapping[str, Any]:
    """Return the value if it is a dict, and an empty one otherwise."""
    return value if isinstance(value, dict) else {}


def linked_steps(links: Mapping[str, Any]) -> Iterator[CanvasStep]:
    """Yield the steps in a message's `embed`, a protocol 1 body or a signature's options."""
    for key in ("chain", "chord", "callbacks", "link"):
        yield from _steps(links.get(key), "result")
    yield from errbacks(links)


def errbacks(links: Mapping[str, Any]) -> Iterator[CanvasStep]:
    """Yield the steps that run if the task fails."""
    for key in ("errbacks", "link_error"):
        yield from _steps(links.get(key), "unknown")


def passed_steps(value: object) -> Iterator[CanvasStep]:
    """Yield the signatures among a task's arguments, such as those of `celery.chord_unlock`."""
    if isinstance(value, dict):
        if SIGNATURE_MARK in value and "task" in value:
            yield from _steps(value, "unknown")
        else:
            for each in value.values():
                yield from passed_steps(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from passed_steps(each)


def _steps(node: object, gets: Gets) -> Iterator[CanvasStep]:
    """Yield each task in a signature or a list of them, opening chains, groups and chords."""
    if not isinstance(node, dict):
        for each in _members(node):
            yield from _steps(each, gets)
        return
    if not isinstance(node.get("task"), str):
        return
    kind, parts = node.get(SIGNATURE_MARK), mapping(node.get("kwargs"))
    if node.get("immutable"):
        gets = "nothing"
    if kind in ("chain", "group", "chord"):
        if node.get("args"):
            gets = "unknown"
        members = parts.get("header" if kind == "chord" else "tasks")
        for position, member in enumerate(_members(members)):
            yield from _steps(member, "result" if position and kind == "chain" else gets)
        yield from _steps(parts.get("body"), "result")
    else:
        yield CanvasStep(node, gets)
        yield from passed_steps([node.get("args"), parts])
    yield from linked_steps(mapping(node.get("options")))


def _members(value: Any) -> list[Any]:
    """Return one signature, or any collection of them, as a list."""
    if isinstance(value, dict):
        return [value]
    # Before it is serialized, a group made from a generator holds a list-like object.
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str | bytes) else []
