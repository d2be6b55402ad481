"""Converts jobs, payloads, counts, schedules and workers to JSON values."""

import base64
import json
import math
from collections.abc import Mapping
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import orjson

from jobctl.common.redaction import redact
from jobctl.formats.payload import load_json
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Body, Call, CheckResult, Count, Job, Opaque, Schedule, Unreadable, Worker


def job_document(job: Job, check_result: CheckResult | None = None) -> dict[str, Any]:
    """Return a job's public fields, with its error masked."""
    document = {
        "id": job.id,
        "wire_name": job.wire_name,
        "version": job.version,
        "queue": job.queue,
        "state": job.state,
        "native_state": job.native_state,
        "attempts": job.attempts,
        "reason": job.reason,
        "error": job.masked_error,
        "cause": job.cause,
        "enqueued_at": job.enqueued_at,
        "due_at": job.due_at,
        "failed_at": job.failed_at,
        "expires_at": job.expires_at,
        "stalled": job.stalled,
        "holder": job.holder,
        "stuck": job.stuck,
        "via": job.via,
    }
    if check_result:
        document |= {
            "verdict": check_result.verdict,
            "detail": check_result.detail or check_result.note,
        }
    return document


def whole_job_document(
    job: Job, check_result: CheckResult | None, details: Mapping[str, Any], *, payload: bool
) -> dict[str, Any]:
    """Return all that is known of one job. Its errors are whole, but for passwords."""
    public = {key: value for key, value in details.items() if key != "private"}
    whole = _redacted({"error": job.error, "history": [], "parents": [], "children": [], **public})
    document = job_document(job, check_result) | {"error": whole["error"]}
    document |= {"started_at": job.started_at, "silent_since": job.silent_since}
    document |= {key: value for key, value in whole.items() if key not in document}
    if payload:
        document |= {"payload": payload_document(job.body), **_plain(details.get("private", {}))}
    return document


def _redacted(value: Any) -> Any:
    """Return `value` as JSON values, with passwords removed from its text."""
    if isinstance(value, Mapping):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(each) for each in value]
    if isinstance(value, str):
        return redact(valid_unicode(value))
    return value if isinstance(value, datetime) else _plain(value)


def count_document(count: Count) -> dict[str, Any]:
    return {name: getattr(count, name) for name in ("wire_name", "version", "state", "count")}


def schedule_document(schedule: Schedule) -> dict[str, Any]:
    fields = ("id", "wire_name", "version", "queue", "spec", "next_at", "inferred", "via")
    return {name: getattr(schedule, name) for name in fields}


def worker_document(worker: Worker) -> dict[str, Any]:
    fields = ("id", "host", "pid", "queues", "state", "started_at", "seen_at", "guarded", "release")
    return {name: getattr(worker, name) for name in fields}


def payload_document(body: Body) -> Any:
    """Return a payload for display, with exact numbers. What is not JSON becomes base64."""
    if isinstance(body, Call):
        return _plain({"args": body.args, "kwargs": body.kwargs} if body.args else body.kwargs)
    if isinstance(body, bytes | str):
        payload = load_json(body)
        if not isinstance(payload, Unreadable):
            return _plain(payload)
        raw = body if isinstance(body, bytes) else body.encode(errors="surrogatepass")
        body = Unreadable(payload.verdict, payload.detail, raw)
    return body and {"unreadable": body.detail, "base64": _base64(body.raw)}


def _plain(value: object) -> Any:
    """Return `value` in a form that orjson can write."""
    if isinstance(value, Mapping):
        return {valid_unicode(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(each) for each in value]
    if isinstance(value, str):
        return valid_unicode(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, int):
        # orjson stops at 64 bits, and str() at 4,300 digits.
        return value if abs(value) < 2**63 else orjson.Fragment(f"{Decimal(value):f}")
    if isinstance(value, bytes | bytearray):
        return {"base64": _base64(bytes(value))}
    if isinstance(value, Opaque):
        return {"opaque": value.type_name}
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _base64(raw: bytes | None) -> str | None:
    return None if raw is None else base64.b64encode(raw).decode()
