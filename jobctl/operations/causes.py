"""Masks the values in an error, and names what is left."""

import hashlib
import re
from collections.abc import Iterator
from functools import lru_cache

from jobctl.formats.payload import load_json
from jobctl.model import PARKED, Body, Call, Job, Verdict
from jobctl.redaction import redact

_READ = 2000  # characters of an error that are looked at
_SHOWN = 200
_SHORTEST_VALUE = 3
_MOST_VALUES = 5000

_MASKS = re.compile(
    r"""
      (?P<kept>   ^[A-Za-z_][\w.]*(?:Error|Exception)\b
                | <(?:value|address|id|n)>
                | \b(?:arguments?:?|attribute|field|parameter|property|module\ named|enum)
                  (?:,?(?:\ and)?\ '[A-Za-z_][\w.:]*')+
                | '\w+'(?=\ object\b) )
    | (?P<value>  (?<!\w)b?'(?:[^'\\]|\\.|'(?=\w))*'?  |  (?<!\w)b?"(?:[^"\\]|\\.)*"?
                | \{.*(?:\}|$)  |  (?<=input_value=).*?(?=,\ input_type|$)
                | (?<==)\(.*\)  |  (?<=contains\ )\(.*\)  |  (?<=\w=)[^\s,)\]'"]+ )
    | (?P<address> \b[a-z][a-z0-9+.-]*://\S+  |  (?<![\w.+-])[\w.+-]+@[\w.-]*\w
                | \b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?  |  \b(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b
                | \b0x[0-9a-f]+\b  |  (?<![\w/])/[\w.-]+/[\w./-]+ )
    | (?P<id>     (?<![\w-])(?=[\w-]*\d)[\w-]+(?:[.:,]\d[\w-]*)*  |  \b[0-9a-f]{8,}\b )
    """,
    re.VERBOSE | re.IGNORECASE,
)


def explain(job: Job) -> None:
    """Fill in the job's masked error and, if it is parked, its cause. Needs its body."""
    error = job.error[:_READ] if job.error else None
    # The system wrote that one, from the name alone.
    values = list(_strings(job.body)) if error and job.reason != Verdict.NO_HANDLER else []
    if error and values:
        error = _without_values(error, values, job.wire_name or "")
    masked, cause = _masked(job.wire_name, job.reason, error)
    job.cause = cause if job.state in PARKED else None
    # After the cause, which prose in a payload must not split.
    job.masked_error = (
        _without_words(masked, values, job.wire_name) if masked and values else masked
    )


@lru_cache(maxsize=1024)
def _masked(name: str | None, reason: str | None, error: str | None) -> tuple[str | None, str]:
    if error:
        error = " ".join(redact(error).split())
        # The wire name is no secret, and a digit in it is no id.
        kept = {name, name.rpartition(".")[2]} if name else set()
        error = _MASKS.sub(lambda found: _mask(found, kept), error)
        error = error if len(error) <= _SHOWN else error[: _SHOWN - 1] + "…"
    # Ids that happen to be all digits must not make a group of their own.
    identity = repr((name, reason, error and re.sub("<(?:n|id|value|address)>", "*", error)))
    return error, hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:8]


def _mask(found: re.Match[str], kept: set[str]) -> str:
    text = found[0]
    if found.lastgroup == "kept" or text.strip("'\"") in kept:
        return text
    return "<n>" if re.fullmatch(r"-?[\d.,]+", text) else f"<{found.lastgroup}>"


def _without_values(error: str, values: list[str], wire_name: str) -> str:
    """No pattern can tell `user alice not found` from prose, but the payload can."""
    quoted = {
        text
        for text in values
        if len(text) >= _SHORTEST_VALUE and text in error and text not in wire_name
    }
    for text in sorted(quoted, key=len, reverse=True):
        error = _blank_out(text, error)
    return error


def _without_words(masked: str, values: list[str], wire_name: str | None) -> str:
    """An error may also quote a part of a value, or change its case."""
    payload = " ".join(values).lower()
    suspects = [word for word in _words(masked, wire_name) if word in payload]
    for word in suspects:
        whole = rf"(?<![^\W_]){word}(?![^\W_])"
        if re.search(whole, payload):
            masked = re.sub(rf"(?i)(?<!<){whole}", "<value>", masked)
    return masked


@lru_cache(maxsize=1024)
def _words(masked: str, wire_name: str | None) -> frozenset[str]:
    words = re.findall(r"(?<![<\w])[^\W_]{4,}|(?<=_)[^\W_]{4,}", masked.lower())
    return frozenset(word for word in words if word not in (wire_name or "").lower())


def _blank_out(text: str, error: str) -> str:
    """Replace `text`, except where it is only a part of a longer word."""
    first, *rest = error.split(text)
    for after in rest:
        inside = (first[-1:] + text[0]).isalpha() and bool(first)
        inside |= (text[-1] + after[:1]).isalpha() and bool(after)
        first += (text if inside else "<value>") + after
    return first


def _strings(body: Body) -> Iterator[str]:
    """The text in a payload, but for the names of its own fields."""
    payload: object = load_json(body) if isinstance(body, bytes | str) else None
    pending = list(payload.values()) if isinstance(payload, dict) else [payload]
    if isinstance(body, Call):
        pending = [*body.args, *body.kwargs.values()]
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, bytes | bytearray):
            yield value.decode(errors="replace")
        elif isinstance(value, dict):
            pending += (*value, *value.values())
        elif isinstance(value, list | tuple | set | frozenset):
            pending.extend(value)
