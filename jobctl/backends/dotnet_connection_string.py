"""Recognises the Redis connection strings of .NET, which Azure's portal hands out."""

import re

from jobctl.common import redaction

_STRING = re.compile(
    r"(?:rediss?://)?(?P<host>[\w.-]+)(?::(?P<port>\d{1,5}))?\s*(?:,\s*[\w.-]+:\d+\s*)*"
    r",\s*(?P<options>[A-Za-z]+\s*=.*)",
    re.DOTALL,
)
_OPTION = re.compile(r"(?:^|,)\s*([A-Za-z]+)\s*=\s*([^,]*)")
_USUAL_OPTIONS = {"password", "ssl", "abortconnect", "defaultdatabase"}


def equivalent_url(text: str) -> str | None:
    """Return the URL for `host:port,password=...,ssl=True`, or None for any other text.

    The URL has USER and *** in place of the login.
    """
    if not (found := _STRING.fullmatch(text.strip())):
        return None
    options = {key.lower(): value.strip() for key, value in _OPTION.findall(found["options"])}
    if _USUAL_OPTIONS.isdisjoint(options):
        return None
    redaction.remember(options.get("password", ""))
    has_tls = options.get("ssl", "").lower() == "true" or text.startswith("rediss:")
    user = "USER" if "user" in options else ""
    login = f"{user}:***@" if "password" in options else ""
    port = found["port"] or (6380 if has_tls else 6379)
    database = options.get("defaultdatabase", "")
    path = database if re.fullmatch(r"\d{1,2}", database) else "0"
    return f"{'rediss' if has_tls else 'redis'}://{login}{found['host']}:{port}/{path}"
