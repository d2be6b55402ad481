"""Reads and writes the text files that users keep: manifests, fixtures and settings."""

import json
from pathlib import Path

from jobctl.errors import JobctlError, UsageError

_MIB = 1024 * 1024


def read_text(
    path: Path, failure: type[JobctlError] = UsageError, *, max_bytes: int = 4 * _MIB
) -> str:
    """Return the text of a UTF-8 file, or raise `failure` if it is unreadable or too large."""
    too_large = f"{path} is over the limit of {max_bytes // _MIB} MiB. Check the path."
    try:
        if path.stat().st_size > max_bytes:
            raise failure(too_large)
        # A pipe has no size, so what is read is counted too.
        chunks, length = [], 0
        with path.open(encoding="utf-8-sig") as file:
            while chunk := file.read(_MIB):
                chunks.append(chunk)
                length += len(chunk)
                if length > max_bytes:
                    raise failure(too_large)
        return "".join(chunks)
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError:
        raise failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except MemoryError:
        raise failure(f"{path} is too large for the memory that is free. Check the path.") from None


def as_text(document: object) -> str:
    """Return a document as sorted and indented JSON, so that a change makes a small diff."""
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


def replace_text(path: Path, text: str) -> None:
    """Replace a file's text atomically, so that a full disk cannot destroy the old text."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.new")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Check the path.") from error
