"""Private files of JSON lines that must survive a crash: the journal and archives."""

import fcntl
import os
from pathlib import Path

from jobctl.errors import JobctlError


class DurableLines:
    """Appends whole lines to a file of mode 0600. They are on disk when `append` returns."""

    def __init__(self, path: Path, *, new: bool = False) -> None:
        self.path = path
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | (os.O_EXCL if new else 0)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = open(os.open(path, flags, 0o600), "r+b", buffering=0)  # noqa: SIM115
            _sync_folder(path.parent)
        except OSError as error:
            raise self._refusal(error) from None

    def append(self, lines: bytes, *, sync: bool = True) -> None:
        """Append under a lock. Without `sync`, do not wait for the disk."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                size = self._file.seek(0, os.SEEK_END)
                # A crash can leave half a line, which must not swallow the next one.
                if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                    lines = b"\n" + lines
                rest = memoryview(lines)
                while rest:
                    rest = rest[self._file.write(rest) :]
                if sync:
                    os.fsync(self._file.fileno())
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
        except OSError as error:
            raise self._refusal(error) from None

    def close(self) -> None:
        self._file.close()

    def _refusal(self, error: OSError) -> JobctlError:
        return JobctlError(
            f"Cannot write {self.path}: {error.strerror}. jobctl changes no job that it cannot "
            "record. Free space or choose another place, and run the command again."
        )


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that a new file in it survives a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
