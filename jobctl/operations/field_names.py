"""Tells the field names in an error from keys that may be data, such as `alice` in `by.alice`."""

import re
from collections.abc import Collection

# A nested key is shown only if it is made of these words. None of them identifies a person.
_VOCABULARY = """
    account action active address amount args at attachment attempt attribute author balance batch
    bcc billing body bucket by callback card cart category cc cent channel charge city client code
    comment company config contact content context count country coupon created currency customer
    data date deadline delivery description destination detail discount document due duration email
    enabled end entry error event expires external field file filter first format from full group
    hash header height id image index info input invoice is item key kind label language last lat
    length level limit line link list lng locale location message meta metadata method mode name
    note number object offset option order org organization output owner page param parent password
    path payload payment period phone plan postal postcode price priority product profile project
    provider qty quantity query rate reason recipient record ref reference region request response
    result retry role row scope sender session setting shipping size sku slug source start state
    status street subject subscription tag target tax team template tenant text time timeout
    timestamp timezone title to token total type unit updated uri url user username uuid value
    variant version weight width zip
"""
_COMMON_WORDS = frozenset(_VOCABULARY.split())
_NAME = re.compile(r"[A-Za-z_]{1,40}\d{0,2}")
# Of the names with a number, only these are fields. `user42` and `order7` are ids.
_NUMBERED = re.compile(r"(?i).*(?:line|address|street)_?[1-4]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
ANY_STEP = "*"


def is_common_name(name: str) -> bool:
    """Return whether a name, such as `unitPrice` or `line1`, has only words common in fields."""
    if name[-1:].isdigit() and not _NUMBERED.fullmatch(name):
        return False
    words = [word.lower() for word in _WORD.findall(name)]
    return bool(_NAME.fullmatch(name) and words) and all(
        word in _COMMON_WORDS or word.removesuffix("s") in _COMMON_WORDS for word in words
    )


def shown_step(step: object, known: Collection[object]) -> str:
    """Return a step of a path if it is a field's name, or `*` for an index or a possible value.

    `known` has the names that are certain to be fields.
    """
    if isinstance(step, str) and _NAME.fullmatch(step) and (step in known or is_common_name(step)):
        return step
    return ANY_STEP
