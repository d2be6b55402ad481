"""Reads the finished jobs that a queue's Django app records in a table of the project."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.recent import NEWEST_WITHIN, SAMPLE_SIZE
from jobctl.common.batches import batched
from jobctl.common.django_database import as_stored, reading, within
from jobctl.model import AppStore, Job, Selection, State

_PAGE = 500  # rows, and so also the most parameters of one query
_OLDER_ROWS = 200_000  # how far back the newest job of each name is looked for


@dataclass(frozen=True)
class HistoryTable:
    """A model with a row for each job, and an index on the time that the job ended."""

    model: str  # "app.Model"
    what: str  # the rows, as an error names them
    id_field: str
    name_field: str
    time_field: str
    finished: Mapping[str, Any]  # the filter for jobs that have ended
    read_jobs: Callable[[Any], list[Job]]  # converts the rows of a queryset

    def jobs(self, selection: Selection, now: datetime, timeout: float) -> Iterator[Job]:
        """Yield the selected jobs. Each page has `timeout` seconds."""
        if selection.ids:
            for ids in batched(selection.ids, _PAGE):
                yield from within(timeout, self._read_by_id)(ids)
            return
        if wants_only_names(selection):
            yield from self.sample(now, now, timeout)
            return
        last = None
        while True:
            jobs, last = within(timeout, self._read_page)(selection.names, last)
            yield from jobs
            if last is None:
                return

    def sample(self, since: datetime, now: datetime, timeout: float) -> list[Job]:
        """Return a sample of each name's jobs that ended since then, and its newest before."""
        return within(timeout, self._read_sample)(as_stored(since), as_stored(now - NEWEST_WITHIN))

    def _read_by_id(self, ids: list[str]) -> list[Job]:
        with reading(self.model, self.what) as rows:
            field = rows.model._meta.get_field(self.id_field)
            valid = [each for each in ids if _is_valid(field, each)]
            return self.read_jobs(rows.filter(**self.finished, **{f"{self.id_field}__in": valid}))

    def _read_page(self, names: frozenset[str], after: Any) -> tuple[list[Job], Any]:
        """Return the jobs that follow a primary key, and the last key unless they are the last."""
        with reading(self.model, self.what) as rows:
            wanted = self._named(rows).order_by("pk")
            if names:
                wanted = wanted.filter(**{f"{self.name_field}__in": names})
            if after is not None:
                wanted = wanted.filter(pk__gt=after)
            keys = list(wanted.values_list("pk", flat=True)[:_PAGE])
            return self.read_jobs(rows.filter(pk__in=keys)), keys[-1] if keys[_PAGE - 1 :] else None

    def _read_sample(self, since: datetime, oldest: datetime) -> list[Job]:
        time = self.time_field
        with reading(self.model, self.what) as rows:
            earlier = rows.filter(**{f"{time}__lt": since, f"{time}__gte": oldest})
            times = earlier.order_by(f"-{time}").values_list(time, flat=True)
            if limit := list(times[_OLDER_ROWS : _OLDER_ROWS + 1]):
                earlier = earlier.filter(**{f"{time}__gte": limit[0]})
            keys = self._newest_keys(rows.filter(**{f"{time}__gte": since}), SAMPLE_SIZE)
            keys += self._newest_keys(earlier, 1)
            pages = (rows.filter(pk__in=some) for some in batched(keys, _PAGE))
            return [job for page in pages for job in self.read_jobs(page)]

    def _newest_keys(self, rows: Any, most: int) -> list[Any]:
        """Return the primary keys of each name's newest rows, up to `most` of them.

        Each page leaves out the names that have enough, so a busy name costs no further query.
        """
        time, name_field = self.time_field, self.name_field
        unread = rows = self._named(rows).order_by(f"-{time}", "-pk")
        taken: Counter[str] = Counter()
        keys = []
        while True:
            page = list(unread.values_list("pk", name_field, time)[:_PAGE])
            for key, name, _ in page:
                taken[name] += 1
                if taken[name] <= most:
                    keys.append(key)
            if len(page) < _PAGE:
                return keys
            last_key, _, last_at = page[-1]
            full = [name for name, number in taken.items() if number >= most]
            unread = (
                rows.filter(**{f"{time}__lte": last_at})
                .exclude(**{time: last_at, "pk__gte": last_key})
                .exclude(**{f"{name_field}__in": full})
            )

    def _named(self, rows: Any) -> Any:
        """Narrow a queryset to the finished jobs whose name is recorded."""
        return rows.filter(**self.finished, **{f"{self.name_field}__isnull": False})


def wants_only_names(selection: Selection) -> bool:
    """Return whether a selection has finished jobs only to learn which names exist.

    The newest jobs answer that, and a history can be too long to read for a hint.
    """
    return selection.states == frozenset(State) and not (selection.states_named or selection.ids)


def _is_valid(field: Any, text: str) -> bool:
    """Return whether a column can hold this id, which for a UUID column is not any text."""
    from django.core.exceptions import ValidationError

    try:
        field.to_python(text)
    except ValidationError:
        return False
    return True


@dataclass(frozen=True, slots=True)
class AppStoreWithHistory(AppStore):
    """The store of an application that also records its finished jobs in a table."""

    history: HistoryTable | None = None


def with_history(app_store: AppStore, history: HistoryTable) -> AppStore:
    """Return a copy of `app_store` that knows this table."""
    fields = {name: getattr(app_store, name) for name in AppStore.__dataclass_fields__}
    return AppStoreWithHistory(**fields, history=history)


def history_of(app_store: AppStore | None) -> HistoryTable | None:
    return app_store.history if isinstance(app_store, AppStoreWithHistory) else None


def unread_history(error: Exception) -> Gap:
    """Return the gap of a table that could not be read."""
    return Gap(Unseen.STORED_RESULTS, "The finished jobs were not read.", str(error))
