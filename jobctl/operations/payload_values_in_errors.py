"""Finds where an error quotes a payload, whatever the letter case, accents or escapes."""

import html
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

PLACEHOLDER = re.compile("<(?:value|address|id|n)>")
# Short words that errors are made of. One that is in a payload too is probably there by chance.
COMMON_WORD = re.compile(
    "a|all|an|and|any|are|as|at|bad|be|but|by|can|did|do|for|get|got|had|has|i|id|if|in|is|it|its"
    "|key|may|new|nil|no|nor|not|of|off|on|one|or|out|pwd|s|set|so|t|the|to|too|try|up|use|was|yet",
    re.IGNORECASE,
)

_ESCAPE = re.compile(
    r"""
      (?P<bytes>  (?:(?:\\{1,2}x|%)[0-9a-fA-F]{2})+ )
    | (?P<utf16>  (?:\\{1,2}u[0-9a-fA-F]{4})+ )
    | (?P<point>  \\U000[0-9a-fA-F]{5} | \\u\{[0-9a-fA-F]{1,5}\} )
    | (?P<entity> &\#?\w{2,8}; )
    | (?P<space>  \\[\\nrt] )
    """,
    re.VERBOSE,
)
# What is folded as one: a placeholder, an escape, or letters with the marks that join them.
_UNIT = re.compile(
    f"{PLACEHOLDER.pattern}|{_ESCAPE.pattern}"
    "|(?:[A-Za-z]+|.)[\u0300-\u036f\u1160-\u11ff\u3099\u309a]*",
    re.VERBOSE | re.DOTALL,
)
_ACCENTS = re.compile("[\u0300-\u036f]")
_SEPARATORS = (string.punctuation + string.whitespace).encode()
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_MAY_ESCAPE = re.compile(r"[\\%&]")
_BETWEEN_VALUES = "\0"
# Scripts from Thai on may have no spaces between words, so any two characters count as a word.
_WORD = re.compile(r"(?=([^\W\0-\u0dff]{2}))|([^\W\u0e00-\U0010ffff]+)")

Span = tuple[int, int]


class _Folded(NamedTuple):
    """Text after `_fold`, with a map back to the original."""

    text: str
    origins: list[Span]  # for each character, where it was before folding
    words: frozenset[str]


class PayloadText:
    """The text values of one job. Whatever is also in its wire name is no secret."""

    def __init__(self, values: Sequence[str], wire_name: str) -> None:
        text = _BETWEEN_VALUES.join(values)
        if _MAY_ESCAPE.search(text):
            text += _BETWEEN_VALUES + _ESCAPE.sub(_unescape, text)
        self._text = _fold(text)
        self._values = set(map(str.strip, self._text.split(_BETWEEN_VALUES))) - {""}
        self._wire_name = _fold_with_origins(wire_name).text

    def values_in(self, error: str) -> list[Span]:
        """Return where `error` has a whole value."""
        folded = _fold_with_origins(error)
        return self._spans(filter(folded.text.__contains__, self._values), folded)

    def words_in(self, error: str) -> list[Span]:
        """Return where `error` has a word of a value, other than a common one."""
        folded = _fold_with_origins(error)
        words = [word for word in folded.words if word in self._text and has(self._text, word)]
        return self._spans(words, folded)

    def _spans(self, parts: Iterable[str], error: _Folded) -> list[Span]:
        return [
            (error.origins[start][0], error.origins[start + len(part) - 1][1])
            for part in parts
            if not has(self._wire_name, part)
            for start in _occurrences(error.text, part)
        ]


def has(text: str, part: str) -> bool:
    """Return whether `part` is in `text`, other than inside a longer word."""
    return next(_occurrences(text, part), None) is not None


def is_escaped(text: str) -> bool:
    """Return whether `text` has an escape, such as %20."""
    return bool(_ESCAPE.search(text))


def blank_out(text: str, spans: Iterable[Span]) -> str:
    """Return `text` with `<value>` for each span. Spans that touch or overlap become one."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not pieces:
            pieces += (text[done:start], "<value>")
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _occurrences(text: str, part: str) -> Iterator[int]:
    """Yield each index of `part` in `text`, except inside a longer word."""
    start = text.find(part)
    while start >= 0:
        end = start + len(part)
        if not (_joins(text[start - 1 : start], part[0]) or _joins(part[-1], text[end : end + 1])):
            yield start
        start = text.find(part, start + 1)


def _joins(left: str, right: str) -> bool:
    """Return whether two characters are in one word. Scripts with no letter case never say so."""
    return all(char.islower() or char.isupper() for char in (left, right))


def _fold(text: str) -> str:
    """Return `text` in lower case, without accents, and with one space for any punctuation."""
    if not text.isascii():
        # Through upper case, so that a dotless i meets the letter that it is capitalised as.
        text = unicodedata.normalize("NFKD", text).upper().casefold()
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", text))
    spaced = text.lower().encode(errors="replace").translate(_TO_SPACES)
    while b"  " in spaced:
        spaced = spaced.replace(b"  ", b" ")
    return spaced.decode()


@lru_cache(maxsize=64)
def _fold_with_origins(text: str) -> _Folded:
    """Unescape and fold `text`, and keep track of where each character came from."""
    folded = ""
    origins: list[Span] = []
    for unit in _UNIT.finditer(text):
        piece = _fold_unit(unit[0])
        if folded.endswith(" "):
            piece = piece.removeprefix(" ")
        folded += piece
        origins += [unit.span()] * len(piece)
    words = {pair or word for pair, word in _WORD.findall(folded)}
    return _Folded(folded, origins, frozenset(w for w in words if not COMMON_WORD.fullmatch(w)))


@lru_cache(maxsize=4096)
def _fold_unit(unit: str) -> str:
    return _BETWEEN_VALUES if PLACEHOLDER.fullmatch(unit) else _fold(_ESCAPE.sub(_unescape, unit))


def _unescape(escape: re.Match[str]) -> str:
    """Return the text that an escape of JSON, Python, Rust, a URL or HTML stands for."""
    if escape.lastgroup == "space":
        return " "
    if escape.lastgroup == "entity":
        return html.unescape(escape[0])
    digits = re.sub("[^0-9a-fA-F]", "", escape[0])
    if escape.lastgroup == "point":
        return chr(int(digits, 16))
    data = bytes.fromhex(digits)
    if escape.lastgroup == "utf16":
        return data.decode("utf-16-be", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")
