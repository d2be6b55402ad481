"""Wire names for the shell."""

from collections.abc import Mapping
from typing import Any

from jobctl.cli.session import Session
from jobctl.errors import JobctlError
from jobctl.records import Selection


def wire_names(flags: Mapping[str, Any], start: str) -> list[str]:
    # Pressing Tab must neither hang nor import the application.
    quick = {**flags, "timeout": "2s", "registry": [""]}
    try:
        with Session(quick) as session:
            names = {each.wire_name or "" for each in session.store.counts(Selection())}
    except JobctlError:
        return []
    # A shell would run some characters, and zsh's completion passes through eval.
    return sorted(
        name
        for name in names
        if name.startswith(start) and name.translate(str.maketrans("", "", "-_.:/@+")).isalnum()
    )
