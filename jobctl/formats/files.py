"""The text files that users keep: manifests, fixtures and settings."""

import json
from pathlib import Path

from jobctl.errors import JobctlError, UsageError


def read_text(path: Path, failure: type[JobctlError] = UsageError) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError:
        raise failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def as_text(document: object) -> str:
    """Sorted and indented, so that a change makes a small diff."""
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


def replace_text(path: Path, text: str) -> None:
    """In one step, so that a full disk cannot cost the file what it remembers."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.new")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Check the path.") from error
