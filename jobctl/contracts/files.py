"""Manifests and fixtures on disk."""

import json
from pathlib import Path

from jobctl.errors import JobctlError


def read_text(path: Path, failure: type[JobctlError]) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError:
        raise failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def as_text(document: object) -> str:
    """Sorted and indented, so that a change makes a small diff."""
    return json.dumps(document, indent=2, sort_keys=True) + "\n"
