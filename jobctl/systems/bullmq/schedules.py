"""Reads BullMQ's job schedulers, and the older repeatable jobs of BullMQ and Bull.

Each has one stored run, and the worker that takes that run adds the next. So a schedule whose last
run has ended will make no more, although BullMQ goes on listing it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from typing import Any, NamedTuple

from jobctl.backends.redis import paging, text
from jobctl.formats.guard_records import from_milliseconds
from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.model import Schedule, schedule_job
from jobctl.systems.bullmq.job_format import (
    TOKEN_FIELDS,
    JobDetails,
    JobLinks,
    options_of,
    read_number,
    token_of,
)
from jobctl.systems.bullmq.keys import REPEAT, JobLocation, Namespace

_FIELDS = (*TOKEN_FIELDS, "pattern", "every", "ic", "limit", "endDate")
_RUN_FIELDS = ("name", "data", "opts", "rjk", "finishedOn")
_Fields = Mapping[str, Any]


class _Entry(NamedTuple):
    """A member of a queue's `repeat` set."""

    base: bytes
    member: bytes
    due_ms: int  # of its latest run


def read_schedules(space: Namespace) -> list[Schedule]:
    """Return the schedules of every queue, but for those that are spent."""
    server = space.server
    rounds = paging.sorted_sets(server, [base + REPEAT for base in space.queues])
    entries = sorted(
        _Entry(key.removesuffix(REPEAT), member, int(read_number(score)))
        for key, page in chain.from_iterable(map(dict.items, rounds))
        for member, score in page.items()
    )
    rows = server.each("HMGET", [b"%brepeat:%b" % each[:2] for each in entries], *_FIELDS)
    templates = {each: _named(_FIELDS, row) for each, row in zip(entries, rows, strict=True)}
    runs = _latest_runs(space, templates)
    spent = _spent(space, templates, runs)
    return [
        _schedule(space, each, templates[each], runs.get(each, {}))
        for each in entries
        if each not in spent
    ]


def _schedule(space: Namespace, entry: _Entry, template: _Fields, run: _Fields) -> Schedule:
    """Return the Schedule of one entry. Without data of its own, it passes on that of its run."""
    body = template.get("data") or run.get("data")
    if not body and "ic" in template:  # it is a job scheduler
        body = b"{}"
    header = (options_of(template.get("opts") or run.get("opts")) or {}).get(VERSION_HEADER)
    terms = _terms(run) | {k: text(template[k]) for k in ("pattern", "every") if k in template}
    spec = terms.get("pattern") or terms.get("cron")
    if terms.get("every"):
        spec = f"every {terms['every']} ms"
    queue = space.queues[entry.base].name
    schedule = Schedule(
        f"{queue}:{text(entry.member)}",
        text(template.get("name") or run.get("name") or entry.member.partition(b":")[0]),
        version_of(body, header=header) if body else None,
        queue,
        str(spec) if spec else None,
        from_milliseconds(entry.due_ms),
        body,
    )
    location = JobLocation(entry.base, entry.member, REPEAT, b"%d" % entry.due_ms)
    details = JobDetails(location, JobLinks(latest_run=run.get("key")))
    token = token_of([template.get(name) for name in TOKEN_FIELDS])
    job_id = space.job_id(location.key)
    return replace(schedule, as_job=schedule_job(schedule, job_id, details, token))


def _latest_runs(space: Namespace, templates: Mapping[_Entry, _Fields]) -> dict[_Entry, _Fields]:
    """Return the fields of each entry's latest run, where that is still stored."""
    likely = [(each, key) for each in templates for key in _likely_run_keys(each)]
    runs = dict(_read_runs(space, likely))
    # An older repeatable job's id may be made with a digest that cannot be worked out here.
    missing = defaultdict(list)
    for each in templates.keys() - runs.keys():
        if "ic" not in templates[each]:
            missing[each.base, b"%d" % each.due_ms].append(each)
    if missing:
        every_key = space.keys()
        places = filter(None, (space.split(key) for key in every_key if b":repeat:" in key))
        others = [
            (each, base + member)
            for base, member in places
            for each in missing.get((base, member.rpartition(b":")[2]), ())
        ]
        runs |= {each: run for each, run in _read_runs(space, others) if _is_run_of(each, run)}
    return runs


def _likely_run_keys(entry: _Entry) -> list[bytes]:
    """Return the key that the entry's run has in BullMQ 5 and later, in BullMQ 4 and in Bull."""
    name, _, rest = entry.member.partition(b":")
    labels = [entry.member]
    if rest:
        start, digest = name + rest.partition(b":")[0], _md5(entry.member)
        labels += [_md5(start + digest), _md5(start + b":" + digest)]
    return [b"%brepeat:%b:%d" % (entry.base, label, entry.due_ms) for label in labels]


def _read_runs(
    space: Namespace, candidates: Sequence[tuple[_Entry, bytes]]
) -> list[tuple[_Entry, _Fields]]:
    """Return each entry with its `key` and the fields there, unless there is no such job."""
    batches = space.server.stream("HMGET", [key for _, key in candidates], *_RUN_FIELDS)
    rows = chain.from_iterable(rows for _, rows in batches)
    found = zip(candidates, rows, strict=True)
    return [
        (entry, {**_named(_RUN_FIELDS, row), "key": key})
        for (entry, key), row in found
        if row and row[0]
    ]


def _is_run_of(entry: _Entry, run: _Fields) -> bool:
    if key := run.get("rjk") or str(_terms(run).get("key", "")).encode(errors="replace"):
        return key == entry.member
    return entry.member.startswith(run["name"] + b":")


def _spent(
    space: Namespace, templates: Mapping[_Entry, _Fields], runs: Mapping[_Entry, _Fields]
) -> set[_Entry]:
    """Return the entries whose latest run has ended or is gone, and has added no other."""
    if not templates:
        return set()
    # A run that was due before the keys were listed would have been among them.
    listed_at = space.server.now() - (space.server.keyspace.age or timedelta())
    ended = []
    for entry, template in templates.items():
        if run := runs.get(entry):
            terms = {**_terms(run), **template}
            has_ended = "finishedOn" in run and ("limit" in terms or "endDate" in terms)
        else:
            has_ended = entry.due_ms < listed_at.timestamp() * 1000
        if has_ended:
            ended.append(entry)
    # One whose run ended just now has moved on to its next.
    scores = space.server.pipeline([("ZSCORE", e.base + REPEAT, e.member) for e in ended])
    return {e for e, score in zip(ended, scores, strict=True) if read_number(score) == e.due_ms}


def _terms(run: _Fields) -> dict[str, Any]:
    """Return the `repeat` option of a run."""
    terms = (options_of(run.get("opts")) or {}).get("repeat")
    return terms if isinstance(terms, dict) else {}


def _named(names: Sequence[str], row: Sequence[bytes | None] | None) -> _Fields:
    """Return the fields of a row that have a value."""
    return {name: value for name, value in zip(names, row or (), strict=False) if value}


def _md5(value: bytes) -> bytes:
    return hashlib.md5(value, usedforsecurity=False).hexdigest().encode()
