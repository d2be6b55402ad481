"""Finds the parts of an error that tell one failure from another, and are no private values.

These are HTTP status codes, error codes such as Elixir's atoms, and the fields that a validator or
decoder has refused. Masking hides most of them, since they look like numbers, strings or objects.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

from jobctl.formats.payload_paths import as_call
from jobctl.model import Body
from jobctl.operations.field_names import ANY_STEP, is_common_name, shown_step

_MOST_READ = 20_000  # characters. zod takes about 200 for each field

_PHRASES = {str(status.value): status.phrase for status in HTTPStatus}
_THREE_DIGITS = re.compile(r"[1-5][0-9][0-9](?<![\w.-]...)(?![\w@-]|[.,][0-9])")
_STATUS_LABEL = re.compile(
    r"""
    (?: status(?:[ _]?code)? | \bhttp(?:/\d(?:\.\d)?|[ _]?error|\ code)?
      | (?:response|error)\ code | responded\ with
      | indicate\ success | returned\ an\ error | error\ occurred )
    ['"]?[ :=(,'"]{1,3}$
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LONGEST_LABEL = 24
_LABELS_OF_REQUESTS = (" Client Error:", " Server Error:")  # Python's, after the code
# The atoms and the struct that an Elixir tuple starts with. Those further in may be data.
_ELIXIR_TUPLE = re.compile(r"\{:[a-z_]+(?:, (?:\{?:[a-z_]+|[%#][A-Z][A-Za-z.]+)\b)*")
_ELIXIR_TERM = re.compile(r":[a-z_]+|[%#][A-Za-z.]+")
_CODE = re.compile(
    r"""
      \breason:\ (:[a-z_]+)\b                                      # an Elixir exception
    | [{,]\ (?:kind|code):\ ((?:[A-Z][a-z]+){2,})(?=,|\ \})        # Rust's Debug output
    | ,\ expected\ ([iuf](?:8|16|32|64|128))\b                     # serde
    | ["'](?:error_)?(?:code|error)["']:\ ?["']([a-z]+(?:_[a-z]+)+)["']  # an API's reply
    """,
    re.VERBOSE | re.ASCII,
)
# A path in the group `declared` comes from the code's own types. One in `found` comes from data.
_FIELD_PATTERNS = (
    r"Go struct field \w*\.(?P<declared>[\w.]+) of type",
    r"Field validation for '(?P<declared>\w+)' failed on the '(?P<code>[a-z_]+)' tag",  # Go
    r"missing field `(?P<declared>\w+)`",  # serde
    r"missing required properties,? including[a-z ]*: '?(?P<declared>\w+)",  # System.Text.Json
    r"unknown field [`\"](?P<found>\w+)[`\"]",  # Go and serde
    r"Path: \$\.?(?P<found>\S+) \|",  # System.Text.Json
    r"Path '(?P<found>[^'\s]+)', line",  # Json.NET
    r"→ at (?P<found>\S+)",  # zod's prettifyError
    r"\(reading '(?P<found>\w+)'\)",  # JavaScript
)
_FIELDS = tuple(map(re.compile, _FIELD_PATTERNS))
_PYDANTIC_HEADER = re.compile(r" validation errors? for .{0,500}\n")
_PYDANTIC_ISSUE = re.compile(
    r"^(\S+)\n  .*(?:\[type=([a-z_]+), input_|\[type=([a-z_]+)\]$|\(type=([a-z]+_error[a-z_.]*))",
    re.MULTILINE,
)
_ZOD_START = re.compile(r'\[\s*(?=\{\s*")')
_ZOD_SEPARATOR = re.compile(r"\s*,?\s*")
_ZOD_CODE = re.compile(r"(?:invalid|too|not|unrecognized)_[a-z_]+|custom")


class Detail(NamedTuple):
    """One part of an error that tells its failure from others."""

    text: str
    # If the masked error has all of these, it tells this failure from others without the detail.
    telling_words: tuple[str, ...]
    is_always_shown: bool = False
    is_withheld: bool = False  # it tells causes apart, but may be a part of a value


class _Issue(NamedTuple):
    """A field that a validator or a decoder has refused."""

    path: tuple[object, ...]
    code: str | None = None
    declared: tuple[object, ...] = ()  # the steps that are known to come from the code
    is_code_telling: bool = True  # False where the error's prose says the same


def details_of(error: str, body: Body, values: Sequence[str] | None) -> list[Detail]:
    """Return an error's details. `values` are the payload's texts, or None if some are unread."""
    status, codes, issues = _parse(error[:_MOST_READ])
    details = []
    if status:
        phrase = _PHRASES.get(status, status)
        details.append(Detail(f"status {status}", (phrase,), is_always_shown=True))
    if codes and values is not None:  # a code may have been made from a value
        details += _code_details(codes, values)
    if issues:
        fields = call.kwargs if (call := as_call(body)) else {}
        details += sorted(_field_detail(issue, fields) for issue in issues)
    return list(dict.fromkeys(details))


def _code_details(codes: Sequence[str], values: Sequence[str]) -> Iterator[Detail]:
    """Yield each code that is not one of the payload's values."""
    private = set(map(_letters, values))
    for code in codes:
        letters = _letters(code)
        if is_common_name(code.lstrip(":")):
            yield Detail(code, (code,))
        elif letters not in private:
            # Prose may have it by chance, which must not split a cause.
            yield Detail(code, (code,), is_withheld=any(letters in each for each in private))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()


def _field_detail(issue: _Issue, fields: Collection[object]) -> Detail:
    """Return an issue as `items.*.sku: code`."""
    steps = [shown_step(step, {*fields, *issue.declared}) for step in issue.path]
    words = [step for step in steps if step != ANY_STEP]
    if issue.code and issue.is_code_telling:
        words.append(issue.code)
    return Detail(": ".join(filter(None, [".".join(steps), issue.code])), tuple(words))


@lru_cache(maxsize=256)
def _parse(error: str) -> tuple[str | None, list[str], list[_Issue]]:
    """Return an error's HTTP status, its error codes and its refused fields."""
    # A validator quotes its input, where a status or a code would be data.
    if issues := [*_zod_issues(error), *_pydantic_issues(error)]:
        return None, [], issues
    return _status(error), _codes(error), list(_decoder_issues(error))


def _status(error: str) -> str | None:
    """Return the first HTTP status code that is labelled as one, or has its own phrase after it."""
    for found in _THREE_DIGITS.finditer(error):
        code, (start, end) = found[0], found.span()
        before = error[max(0, start - _LONGEST_LABEL) : start]
        if _STATUS_LABEL.search(before) or error.startswith(_LABELS_OF_REQUESTS, end):
            return code
        has_phrase = code in _PHRASES and error.startswith(f" {_PHRASES[code]}", end)
        if has_phrase and before.endswith(("'", '"', "(")):
            return code
    return None


def _codes(error: str) -> list[str]:
    found = _ELIXIR_TUPLE.search(error)
    terms = [term for term in _ELIXIR_TERM.findall(found[0]) if term != ":error"] if found else []
    return terms + ["".join(groups) for groups in _CODE.findall(error)]


def _decoder_issues(error: str) -> Iterator[_Issue]:
    for pattern in _FIELDS:
        for found in pattern.finditer(error):
            groups = found.groupdict()
            path = _steps(groups.get("declared") or groups["found"])
            yield _Issue(path, groups.get("code"), path if "declared" in groups else ())


def _steps(path: str) -> tuple[str, ...]:
    """Split a path such as `items[0].sku`. A key in brackets stays one step, whatever it holds."""
    return tuple(re.findall(r"\[[^\]]*\]?|[^.\[]+", path))


def _pydantic_issues(error: str) -> Iterator[_Issue]:
    if not (header := _PYDANTIC_HEADER.search(error)):
        return
    for at, (location, *codes) in enumerate(_PYDANTIC_ISSUE.findall(error, header.end())):
        path, code = _steps(location), "".join(codes)
        declared = path[-1:] if code in ("missing", "value_error.missing") else ()
        # The first issue's message is within what a list shows.
        yield _Issue(path, code, declared, is_code_telling=at > 0)


def _zod_issues(error: str) -> Iterator[_Issue]:
    for issue in _leading_objects(error):
        path, code = issue.get("path"), issue.get("code")
        if not (isinstance(path, list) and isinstance(code, str) and _ZOD_CODE.fullmatch(code)):
            return
        steps = tuple(step if isinstance(step, str) else None for step in path)
        # zod 3 has a key for what it received, and zod 4 only its message.
        said = f"{issue.get('message')}, received {issue.get('received')}"
        if code == "invalid_type" and "received undefined" in said:
            yield _Issue(steps, f"{code} (missing)", steps[-1:])
        else:
            yield _Issue(steps, code)


def _leading_objects(error: str) -> Iterator[dict[str, Any]]:
    """Yield the objects of the first JSON array in `error`, which may have been cut short."""
    gap = _ZOD_START.search(error)
    while gap and error.startswith("{", gap.end()):
        try:
            item, end = json.JSONDecoder().raw_decode(error, gap.end())
        except (ValueError, RecursionError):
            return
        yield item
        gap = _ZOD_SEPARATOR.match(error, end)
