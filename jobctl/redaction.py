"""Keeps passwords out of messages."""

import re

_known: set[str] = set()

_IN_URL = re.compile(r"(://[^\s:/@]*:)\S+@")
_AS_SETTING = re.compile(r"""((?:password|pwd)['"]?\s*=\s*)('(?:[^'\\]|\\.)*'|[^\s&;]+)""", re.I)
_SHORTEST = 4  # a shorter one would blank out parts of ordinary words, and so give itself away


def remember(secret: str) -> None:
    if len(secret) >= _SHORTEST:
        _known.add(secret)


def redact(text: str) -> str:
    """`text` without the passwords that this process was given, or anything written like one."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    if "://" in text:
        text = _IN_URL.sub(r"\1***@", text)
    return _AS_SETTING.sub(r"\1***", text) if "=" in text else text
