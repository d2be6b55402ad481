"""Copies a run to the shared journal, after the local one. A failure here stops no change."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from jobctl.backends.shared_journal import PART_OVERHEAD, Part
from jobctl.common.formatting import format_size
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError
from jobctl.operations.journal import UNKNOWN, Journal, Line, outcome_of
from jobctl.operations.shared_journal import SharedJournal, encode, encode_archive

_IN_A_SUMMARY = ("at", "who", "action", "store", "archive", "note", "changes", "queue", "undoes")
_PRIVATE = ("error", "masked_error")
_MOST_NAMES = 50
_LONGEST_NAME = 200


class SharedJournalWriter:
    """Keeps one run's summary and lines up to date, and at the end adds its archive."""

    def __init__(
        self, shared: SharedJournal, journal: Journal, tell: Callable[[str], None]
    ) -> None:
        """Attach to a local journal, which then hands over each line that it has written."""
        self._shared, self._run, self._tell = shared, journal.run, tell
        journal.share, journal.shared_requeues = self.add, self._requeues
        self._summary: dict[str, Any] = {}
        self._outcomes: Counter[str] = Counter()
        self._subjects: list[str] = []  # of the current batch: its job ids, or its queue
        self._size = 0  # of the lines
        self._has_failed = False
        self.has_run = False
        self.has_archive = False

    def _requeues(self, since: datetime) -> Iterator[Line]:
        """Yield the outcomes of everyone's requeues since about then."""
        try:
            if self._shared.limits:
                summaries = self._shared.summaries(self._shared.run_ids(since))
                runs = [each["run"] for each in summaries if each["action"] == "requeue"]
                yield from self._shared.lines(runs, intents=False)
        except JobctlError as error:
            self._tell(
                "The shared journal cannot be read, so --tries counts only the runs of the local "
                f"one. {redact(str(error))}"
            )

    def add(self, line: Line) -> bool:
        """Share an intent or an outcome, and return whether the shared journal has this run."""
        with self._reporting():
            if self._has_failed or not self._shared.limits:
                return self.has_run
            if line["event"] == "intent":
                line = line | {"jobs": list(map(_without_errors, line["jobs"]))}
                self._begin_batch(line)
            else:
                self._outcomes[UNKNOWN] -= len(self._subjects)
                self._outcomes.update(outcome_of(each, line) for each in self._subjects)
            self._write(self._lines_part(line, self._shared.limits.per_run))
            self.has_run = True
        return self.has_run

    def _begin_batch(self, intent: Line) -> None:
        if not self._summary:
            self._summary = {key: intent[key] for key in _IN_A_SUMMARY if key in intent}
            self._summary |= {"wire_names": [], "has_all_jobs": True}
        names = (job.get("inner_name", job["wire_name"]) for job in intent["jobs"])
        known = [*self._summary["wire_names"], *(name and name[:_LONGEST_NAME] for name in names)]
        self._summary["wire_names"] = list(dict.fromkeys(known))[:_MOST_NAMES]
        self._subjects = [job["id"] for job in intent["jobs"]] or [intent.get("queue", "")]
        self._outcomes[UNKNOWN] += len(self._subjects)

    def _lines_part(self, line: Line, most_bytes: int) -> list[tuple[Part, bytes]]:
        """Return the part that holds a line, or none once the run's lines have filled its share."""
        if not self._summary["has_all_jobs"]:
            return []
        data = encode(line)
        self._size += len(data or b"") + PART_OVERHEAD
        # An intent that was shared gets its outcome, or else it would look cut off.
        if data and (self._size <= most_bytes or line["event"] == "outcome"):
            return [(Part.LINES, data)]
        self._summary["has_all_jobs"] = False
        self._tell("This run has too many jobs to list in the shared journal, which counts them.")
        return []

    def finish(self, archive: Path | None) -> None:
        """Remove the runs that no longer fit, and share this run's archive if it does."""
        if self._has_failed or not self.has_run:
            return
        with self._reporting():
            parts = self._archive_parts(archive) if archive and archive.is_file() else []
            size = sum(len(part) + PART_OVERHEAD for part in parts)
            self._shared.prune(room=size, spare={self._run, self._summary.get("undoes", "")})
            if parts and not self._shared.storage.has_room(size):
                self._tell(f"The store is nearly full, so the archive stays only in {archive}")
            elif parts:
                for part in parts[:-1]:
                    self._write([(Part.ARCHIVE, part)])
                self._summary["archive_parts"] = len(parts)
                self._write([(Part.ARCHIVE, parts[-1])])
                self.has_archive = True

    def _archive_parts(self, archive: Path) -> list[bytes]:
        assert self._shared.limits
        most_bytes = self._shared.limits.per_run
        parts = encode_archive(archive, most_bytes)
        if parts is None:
            self._tell(
                f"The archive is too large for the shared journal, which takes up to "
                f"{format_size(most_bytes)} compressed. It stays only in {archive}"
            )
        return parts or []

    def _write(self, parts: list[tuple[Part, bytes]]) -> None:
        """Write these parts with the run's summary as it now is."""
        summary = encode(self._summary | {"outcomes": +self._outcomes}) or b""
        parts = [*parts, (Part.SUMMARY, summary)]
        if not self._shared.storage.write(self._run, parts, is_new=not self.has_run):
            raise JobctlError("It was dropped meanwhile, or newer runs have pushed this one out.")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Report a failure in place of raising it, and share nothing more."""
        try:
            yield
        except (JobctlError, OSError) as error:
            self._has_failed = True
            lacks = "part of this run" if self.has_run else "this run"
            self._tell(
                f"The shared journal lacks {lacks}, which the local one has. {redact(str(error))}"
            )


def _without_errors(job: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in job.items() if key not in _PRIVATE}
