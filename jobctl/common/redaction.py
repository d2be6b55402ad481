"""Keeps passwords out of messages."""

import re
from collections.abc import Sequence
from itertools import pairwise

_known: set[str] = set()
_stray_logins: set[str] = set()

_IN_URL = re.compile(r"(://[^\s:/@]*:)\S+@")
_AS_SETTING = re.compile(r"""((?:password|pwd)['"]?\s*=\s*)('(?:[^'\\]|\\.)*'|[^\s&;]+)""", re.I)
_SHORTEST = 4  # a shorter one would blank out parts of ordinary words, and so give itself away


def remember(secret: str) -> None:
    """Have `redact` hide this secret from now on."""
    if len(secret) >= _SHORTEST:
        _known.add(secret)


def remember_stray_urls(arguments: Sequence[str]) -> None:
    """Remember the logins of URLs typed anywhere but after --url, since errors quote them."""
    _stray_logins.clear()
    for before, argument in pairwise(["", *arguments]):
        url = re.match(r"(?!--url=)(?:--[\w-]+=)?[\w+.-]+://(.+)@", argument, re.DOTALL)
        if url and before != "--url":
            _stray_logins.update((url[1], repr(url[1])[1:-1]))


def redact(text: str) -> str:
    """Return `text` without the passwords that this process was given, or anything written like
    one.
    """
    for login in _stray_logins:
        text = text.replace(f"/{login}@", "/***@")  # as a path, a URL has lost one slash
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    if "://" in text:
        text = _IN_URL.sub(r"\1***@", text)
    return _AS_SETTING.sub(r"\1***", text) if "=" in text else text
