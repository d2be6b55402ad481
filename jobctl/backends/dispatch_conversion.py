"""Converts a dispatcher's job between its stored form and its inner form.

A dispatcher is a task that only calls another. `run_job("ops.Backup", full=True)` is the stored
form. The inner form has the wire name `ops.Backup`, the payload `full=True`, and `via` set.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from jobctl.common.name_patterns import is_pattern
from jobctl.common.name_rules import NameRules
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, payload_paths
from jobctl.formats.payload import call_payload
from jobctl.formats.payload_paths import ABSENT, Path
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Body, Call, Job, Schedule

Named = TypeVar("Named", Job, Schedule)


@dataclass(slots=True)
class _InnerCall(Call):
    """A call without its inner name, which keeps the call that it was taken from."""

    stored: Call | None = None


class Dispatchers:
    """The wire names that have a `dispatch` setting. It is false if there are none."""

    def __init__(self, rules: NameRules) -> None:
        self.rules = rules
        self.names = rules.names_with("dispatch")

    def __bool__(self) -> bool:
        return bool(self.names)

    def __contains__(self, name: str | None) -> bool:
        return self.path_of(name) is not None

    @cached_property
    def has_patterns(self) -> bool:
        return any(map(is_pattern, self.names))

    def path_of(self, name: str | None) -> Path | None:
        """Return where this dispatcher's payload has the inner name. None for any other name."""
        return self.rules.rules_for(name).dispatch

    def inner(self, job: Named) -> Named:
        """Return the inner form, or `job` itself if it has none or is in that form already."""
        path = self.path_of(job.wire_name)
        if path is None or job.via or not (found := _split(job.body, path)):
            return job
        return replace(job, wire_name=found[0], via=job.wire_name, body=found[1])

    def stored(self, job: Job) -> Job:
        """Return the stored form, with the inner name back in the payload if there is one."""
        path = self.path_of(job.via)
        if path is None or job.wire_name is None:
            return job
        return replace(job, wire_name=job.via, via=None, body=_join(job.body, path, job.wire_name))

    def schedules(self, stored: Iterable[Schedule], names: frozenset[str]) -> Iterator[Schedule]:
        """Yield each schedule under every one of `names` that it counts against.

        With no `names`, yield it once, in its inner form.
        """
        for schedule in stored:
            inner = self.inner(schedule)
            if not names or schedule.wire_name not in self:
                yield inner
                continue
            if schedule.wire_name in names:
                yield schedule
            if inner.via:
                yield inner
            else:  # its arguments are unknown, so it may make jobs of any inner name
                for name in sorted(name for name in names if name not in self):
                    yield replace(schedule, wire_name=name, via=schedule.wire_name)


def stored_name(job: Job) -> str | None:
    """Return the wire name that the store and the workers know a job by."""
    return job.via or job.wire_name


def with_stored_name(job: Job) -> Job:
    """Return a job under its stored name, for a use that does not read its body."""
    return replace(job, wire_name=job.via, via=None) if job.via else job


def _split(body: Body, path: Path) -> tuple[str, Body] | None:
    """Return the name at `path` and the body without it, or None if no name is there."""
    call = payload_paths.as_call(body)
    # A chain will put its parent's result in front, and so move each positional argument.
    if not call or (payload_paths.is_position(path[0]) and (call.result_at == 0 or not call.args)):
        return None
    place = payload_paths.locate(call.args, call_payload(call), path)
    if not (place and isinstance(place.value, str) and place.value):
        return None
    name = valid_unicode(place.value)
    if not isinstance(body, bytes | str):
        return name, _inner_call(call, path)
    try:
        return name, _changed_json(body, path, ABSENT)
    except NotEditable:
        return None


def _join(body: Body, path: Path, name: str) -> Body:
    """Return the body that `_split` took this name from."""
    if isinstance(body, _InnerCall):
        return body.stored
    return _changed_json(body, path, name) if isinstance(body, bytes | str) else body


def _inner_call(call: Call, path: Path) -> Call:
    """Return a call without the value at `path`."""
    args, kwargs = call.args, call.kwargs
    if payload_paths.is_position(path[0]):
        args = _changed(args, path, ABSENT)
    elif call_payload(call) is kwargs:
        kwargs = _changed(kwargs, path, ABSENT)
    else:
        args = [_changed(args[0], path, ABSENT)]
    return _InnerCall(args, kwargs, call.result_at, call.has_opaque, stored=call)


def _changed_json(body: bytes | str, path: Path, value: Any) -> bytes:
    changed = _changed(lossless_json.loads(body), path, value)
    return lossless_json.dumps(changed).encode(errors="surrogatepass")


def _changed(holder: Any, path: Path, value: Any) -> Any:
    """Return a copy of a list or a mapping, with `value` inserted at `path`. ABSENT removes one."""
    step, rest = path[0], path[1:]
    is_list = isinstance(holder, list | tuple)
    copy: Any = list(holder) if is_list else dict(holder)
    is_number = payload_paths.is_position(step) and step not in copy and int(step) in copy
    key = int(step) if is_list or is_number else step
    if rest:
        copy[key] = _changed(copy[key], rest, value)
    elif value is ABSENT:
        del copy[key]
    elif is_list:
        copy.insert(key, value)
    else:
        copy[key] = value
    return copy
