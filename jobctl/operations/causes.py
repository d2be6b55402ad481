"""Masks the values in a job's error, and derives a cause id that groups like errors."""

import hashlib
import re
from functools import lru_cache

from jobctl.common.redaction import redact
from jobctl.formats.payload import load_json
from jobctl.model import PARKED, Body, Call, Job, Opaque, State, Unreadable, Verdict
from jobctl.operations import payload_values_in_errors
from jobctl.operations.error_details import Detail, details_of

_READ = 2000  # characters of an error that are looked at
_SHOWN = 200
_SHORTEST_VALUE = 3
_TELLING_PART = 8  # characters, as where an error cuts a value short
_MOST_VALUES = 5000
_MOST_DETAILS = 5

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

# The masks above make cause ids, and so can never change. Those below come after the id.
_TYPE = re.compile(
    r"""
      [A-Za-z_][\w.]*(?:Error|Exception)\b(?![\w@/-])
    | (?:Error|Exception)(?=[:(]|$)
    | (?:[a-z_]\w*\.)+(?:[A-Z]\w*\.|<locals>\.)*[A-Z][A-Za-z]+(?=[:(]|$)
    | [A-Z]*(?:[A-Z][a-z]{2,}){2,}(?=[:(])
    """,
    re.VERBOSE | re.ASCII,
)
_LABELLED_SECRET = re.compile(
    r"""
    ( (?:key|token|secret|pass(?:word|wd|phrase)|pwd|credentials?|signature|cookie|authorization)
      (?:\ (?:provided|given|used))?\ ?[:=]\ ?(?:(?:bearer|basic|digest|token)\ )?
    | \bbearer\ (?:token:?\ )? )
    [^\s,;)\]]+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TOKEN = re.compile(r"(?:[\w+/.~*-]|<(?:id|n|value|address)>)*(?:[\w*]|<(?:id|n|value|address)>)=*")
_KEY_LIKE = re.compile(
    r"^(?:[spr]k[_-]|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|whsec_|eyJ|AKIA|ASIA|AIza|SG\.)"
    r"|_(?:live|test)_[A-Za-z]{8}|[a-z]{20}|[A-Z]{20}|[A-Za-z]\+<|>\+[A-Za-z]|<id>\.<id>\.|==$"
)
_MASKED_LIST = re.compile(r"\[ ?<value>$")  # all that masking leaves of zod's list of issues
_CAMEL_CASE = re.compile(r"[a-z]*+(?:[A-Z]++[a-z]{2,}+|Id|By|Of|To|Is|In|On|No|Db)*+[A-Z]*+")


def explain(job: Job) -> None:
    """Set the job's `masked_error` and, if it is parked, its `cause`. The job needs its body."""
    error = job.error[:_READ] if job.error else None
    # The system wrote that one, from the name alone.
    may_quote = error and job.reason != Verdict.NO_HANDLER
    values, is_whole = _strings(job.body) if may_quote else ([], True)
    masked, cause = _mask_and_identify(job, error, values)
    if not is_whole:
        masked, cause = _without_message(job, masked, cause)
    elif error and masked and values:
        payload = payload_values_in_errors.PayloadText(values, job.wire_name or "")
        # Only an error that still shows a value is masked again, so that other causes keep the
        # ids that journals and scripts have for them.
        if shown := _quotes_still_shown(error, masked, payload):
            masked, cause = _mask_and_identify(
                job, payload_values_in_errors.blank_out(error, shown), values
            )
        masked = masked and _without_quotes(masked, payload)
    if job.error and may_quote:
        details = details_of(job.error, job.body, values if is_whole else None)
        masked, cause = _with_details(job, masked, cause, details, values)
    job.cause = cause if job.state in PARKED else None
    job.masked_error = masked


def _without_message(job: Job, masked: str | None, cause: str) -> tuple[str | None, str]:
    """Return an error's type and origin, and its cause, where there is no payload to mask it by."""
    kind, origin = error_type(job.error), job.error_origin
    if origin is None:
        return kind, cause
    place = f"{origin.file}:{origin.line} in {origin.function}"
    if kind in (None, origin.type_name):
        text = f"{origin.type_name}: raised at {place}"
    else:
        text = f"{kind}: from {origin.type_name} at {place}"
    if origin.missing:
        text += f", as {origin.missing} is missing"
    # The line is no part of the id, since any deploy can move it.
    if job.state is not State.QUARANTINED:
        cause = _digest((cause, origin.type_name, origin.file, origin.function, origin.missing))
    elif origin.missing and origin.missing.rpartition(".")[2] not in (masked or ""):
        cause = _digest((cause, origin.missing))
    return text, cause


def _with_details(
    job: Job, masked: str | None, cause: str, details: list[Detail], values: list[str]
) -> tuple[str | None, str]:
    """Add to a masked error, and to its cause, the details that masking has hidden.

    A cause that already tells its failure from others keeps its id.
    """
    if not (details and job.error):
        return masked, cause
    error = _without_values(job.error[:_READ], values, job.wire_name or "")
    identified_by = _masked(job.wire_name, job.reason, error)[0]
    if hidden := [each.text for each in details if not _says(identified_by, each)]:
        cause = _digest((cause, *hidden[:_MOST_DETAILS]))
    shown = (each for each in details if not each.is_withheld)
    texts = [each.text for each in shown if each.is_always_shown or not _says(masked, each)]
    if not texts:
        return masked, cause
    if len(texts) > _MOST_DETAILS:
        texts[_MOST_DETAILS:] = ["…"]
    start = _MASKED_LIST.sub("", masked or "").strip()
    if start == error_type(start):
        start += ":"  # or it would no longer be recognised as a type
    return f"{start} [{', '.join(texts)}]".strip(), cause


def _says(masked: str | None, detail: Detail) -> bool:
    """Return whether a masked error tells what a detail does."""
    return all(payload_values_in_errors.has(masked or "", word) for word in detail.telling_words)


def _digest(identity: tuple[str | None, ...]) -> str:
    return hashlib.sha256(repr(identity).encode(errors="replace")).hexdigest()[:8]


def _mask_and_identify(job: Job, error: str | None, values: list[str]) -> tuple[str | None, str]:
    """Return `error` masked by pattern and by the payload's `values`, and the id of its cause."""
    if error and values:
        error = _without_values(error, values, job.wire_name or "")
    masked, cause = _masked(job.wire_name, job.reason, error)
    if masked:
        masked = _without_secrets(masked, job.wire_name or "")
        # After the cause, which prose in a payload must not split.
        masked = _without_words(masked, values, job.wire_name) if values else masked
    return masked, cause


def _quotes_still_shown(
    error: str, masked: str, payload: payload_values_in_errors.PayloadText
) -> list[payload_values_in_errors.Span]:
    """Return the spans of `error` that quote the payload and still show in `masked`."""
    spans = payload.values_in(error)
    if payload_values_in_errors.is_escaped(error):
        spans += [
            span
            for span in payload.words_in(error)
            if payload_values_in_errors.is_escaped(error[slice(*span)])
        ]
    if not spans:
        return []
    left = payload_values_in_errors.PLACEHOLDER.sub(" ", masked)

    def is_shown(quote: str) -> bool:
        words = re.findall(r"[^\W_]+|[^\0-\x7f\s]", quote)
        return any(
            payload_values_in_errors.has(left, w)
            and not payload_values_in_errors.COMMON_WORD.fullmatch(w)
            for w in words
        )

    if not (spans := [(start, end) for start, end in spans if is_shown(error[start:end])]):
        return []
    # To blank out a part of an address, say, would keep its pattern from hiding the rest.
    settled = [found.span() for found in _MASKS.finditer(error) if found.lastgroup != "kept"]
    settled.append((0, len(error_type(error) or "")))
    return [span for span in spans if not any(a <= span[0] and span[1] <= b for a, b in settled)]


def _without_quotes(masked: str, payload: payload_values_in_errors.PayloadText) -> str:
    """Mask each value or word of the payload, even where it may be there by chance."""
    kind = error_type(masked) or ""
    message = masked.removeprefix(kind)
    return kind + payload_values_in_errors.blank_out(
        message, payload.values_in(message) + payload.words_in(message)
    )


def error_type(error: str | None) -> str | None:
    """Return the exception class that an error starts with, or None if it may be a value.

    That is all of an error that mail or a CI log may hold.
    """
    found = _TYPE.match(error[:_SHOWN].strip()) if error else None
    return found[0] if found else None


@lru_cache(maxsize=1024)
def _masked(name: str | None, reason: str | None, error: str | None) -> tuple[str | None, str]:
    """Return `error` masked by pattern and cut to length, and the id of its cause."""
    if error:
        error = " ".join(redact(error).split())
        # The wire name is no secret, and a digit in it is no id.
        kept = {name, name.rpartition(".")[2]} if name else set()
        error = _MASKS.sub(lambda found: _mask(found, kept), error)
        error = error if len(error) <= _SHOWN else error[: _SHOWN - 1] + "…"
    # Ids that happen to be all digits must not make a group of their own.
    return error, _digest((name, reason, error and re.sub("<(?:n|id|value|address)>", "*", error)))


def _mask(found: re.Match[str], kept: set[str]) -> str:
    """Return the placeholder for a match of `_MASKS`, or its text if that is to be kept."""
    text = found[0]
    if found.lastgroup == "kept" or text.strip("'\"") in kept:
        return text
    return "<n>" if re.fullmatch(r"-?[\d.,]+", text) else f"<{found.lastgroup}>"


@lru_cache(maxsize=1024)
def _without_secrets(masked: str, wire_name: str) -> str:
    """Mask what looks like a key or token. These come from settings, so no payload has them."""

    def mask(token: re.Match[str]) -> str:
        is_random = not all(map(_CAMEL_CASE.fullmatch, re.findall("[A-Za-z]{8,}", token[0])))
        is_secret = (is_random or _KEY_LIKE.search(token[0])) and token[0] not in wire_name
        return "<value>" if is_secret else token[0]

    kind = error_type(masked) or ""
    # What is left of a word that was cut short can no longer be recognised.
    message = re.sub(r"[^\s>]+…$", "…", masked.removeprefix(kind))
    return kind + _TOKEN.sub(mask, _LABELLED_SECRET.sub(r"\1<value>", message))


def _without_values(error: str, values: list[str], wire_name: str) -> str:
    """Mask each payload value in `error`, such as the name in `user alice not found`."""
    quoted = {
        text
        for text in values
        if len(text) >= _SHORTEST_VALUE and text in error and text not in wire_name
    }
    for text in sorted(quoted, key=len, reverse=True):
        error = _blank_out(text, error)
    return error


def _without_words(masked: str, values: list[str], wire_name: str | None) -> str:
    """Mask each word that is also in the payload, in any letter case."""
    payload = " ".join(values).lower()
    suspects = [word for word in _words(masked, wire_name) if word in payload]
    for word in suspects:
        whole = rf"(?<![^\W_]){word}(?![^\W_])"
        if len(word) >= _TELLING_PART or re.search(whole, payload):
            masked = re.sub(rf"(?i)(?<!<){whole}", "<value>", masked)
    return masked


@lru_cache(maxsize=1024)
def _words(masked: str, wire_name: str | None) -> frozenset[str]:
    """Return the words of four or more characters in `masked` that the wire name lacks."""
    words = re.findall(r"(?<![<\w])[^\W_]{4,}|(?<=_)[^\W_]{4,}", masked.lower())
    return frozenset(word for word in words if word not in (wire_name or "").lower())


def _blank_out(text: str, error: str) -> str:
    """Replace `text` in `error` by `<value>`, except inside a longer word."""
    first, *rest = error.split(text)
    for after in rest:
        inside = (first[-1:] + text[0]).isalpha() and bool(first)
        inside |= (text[-1] + after[:1]).isalpha() and bool(after)
        first += (text if inside else "<value>") + after
    return first


def _unless_field_name(key: object) -> object:
    """Return a nested key, which may be data, or None for one like `id` or `to`."""
    is_short = isinstance(key, str) and len(key) < _SHORTEST_VALUE
    return None if is_short and str(key).isascii() and str(key).islower() else key


def _strings(body: Body) -> tuple[list[str], bool]:
    """Return the text values in a payload, and whether all of it could be read."""
    payload: object = load_json(body) if isinstance(body, bytes | str) and body else body
    pending = list(payload.values()) if isinstance(payload, dict) else [payload]
    if isinstance(body, Call):
        pending = [*body.args, *body.kwargs.values()]
    strings: list[str] = []
    is_whole = not (isinstance(body, Call) and body.has_opaque)
    for _ in range(_MOST_VALUES):
        if not pending:
            break
        value = pending.pop()
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, bytes | bytearray):
            strings.append(value.decode(errors="replace"))
        elif isinstance(value, dict):
            pending += (*map(_unless_field_name, value), *value.values())
        elif isinstance(value, list | tuple | set | frozenset):
            pending.extend(value)
        elif isinstance(value, Opaque | Unreadable):
            is_whole = False
    return strings, is_whole and not pending
