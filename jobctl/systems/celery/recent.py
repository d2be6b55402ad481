"""Celery's finished jobs and recent traffic, from a Redis backend or django-celery-results."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime

from jobctl.backends.django_history import history_of, unread_history, wants_only_names
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.recent import Recent, Sighting, sample_finished
from jobctl.backends.store import GuardRecords
from jobctl.common.batches import BATCH, batched
from jobctl.errors import JobctlError
from jobctl.formats.payload import load_json
from jobctl.model import AppStore, Job, Selection, Worker
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.redis_results import MARK, RedisResults
from jobctl.systems.celery.result_format import NO_ARGUMENTS

_SET_BACKEND = "Set result_backend under [celery] to a Redis URL that jobctl can read."
_TOO_MANY = "The result backend holds too many results to read all the recent ones."


class FinishedJobs:
    """The tasks whose results are still stored."""

    def __init__(
        self, space: Namespace, app_store: AppStore | None, versioned: Collection[str]
    ) -> None:
        self._space, self._app_store, self._versioned = space, app_store, versioned
        self._table = history_of(app_store)

    def jobs(self, selection: Selection) -> Iterator[Job]:
        """Yield the selected jobs, but for those that the guard has parked."""
        server = self._space.server
        if self._table:
            found = self._table.jobs(selection, server.now(), server.timeout)
        elif wants_only_names(selection):
            found = self._newest_on_redis()
        else:
            found = RedisResults(self._space).jobs(selection.ids)
        for jobs in batched(self._as_sent(found), BATCH):
            parked = server.pipeline([("HEXISTS", self._space.parked, job.id) for job in jobs])
            yield from (job for job, is_parked in zip(jobs, parked, strict=True) if not is_parked)

    def _newest_on_redis(self) -> Iterator[Job]:
        """Yield the newest named jobs. A backend that cannot be read is a gap of the store."""
        with suppress(JobctlError):
            newest = RedisResults(self._space).newest(self._space.server.now())
            yield from (job for job in newest if job.wire_name)

    def recent(self, since: datetime, *, is_counted: bool) -> Recent:
        """Sample the results. `is_counted` says that guards count every name anyway."""
        server, now = self._space.server, self._space.server.now()
        step = None if is_counted else "Install the guard, or add --ignore recent."
        if self._table:
            try:
                recent = self._sample(self._table.sample(since, now, server.timeout), since, now)
                return recent._replace(sightings=[*recent.sightings, *self._dropped_rows(since)])
            except JobctlError as error:
                return Recent(gaps=[unread_history(error)])
        if model := self._space.app_config.unreadable_model:
            what = f"The results in {model} cannot be read: it lacks some of TaskResult's columns."
            return Recent(gaps=[Gap(Unseen.STORED_RESULTS, what, step)])
        try:
            results = RedisResults(self._space)
            recent = self._sample(results.newest(since), since, now)
        except JobctlError as error:
            return Recent(gaps=[_unread_backend(error)])
        if results.is_period_whole:
            return recent
        return recent._replace(gaps=[Gap(Unseen.STORED_RESULTS, _TOO_MANY, step)])

    def _dropped_rows(self, since: datetime) -> list[Sighting]:
        """Return the names of dropped tasks, whose rows may have no name in their column."""
        if not (self._app_store and self._app_store.dropped):
            return []
        dropped = self._app_store.dropped(since)
        return [Sighting(name, None, None, at) for name, _, at in dropped if name and at]

    def _sample(self, jobs: Iterable[Job], since: datetime, now: datetime) -> Recent:
        """Sample the jobs that have their arguments, and make a sighting of each other name."""
        last_at: dict[tuple[str, str | None], datetime] = {}

        def with_arguments() -> Iterator[Job]:
            for job in self._as_sent(jobs):
                if job.body is not NO_ARGUMENTS:
                    yield job
                elif job.wire_name and job.enqueued_at and job.enqueued_at >= since:
                    key = job.wire_name, job.queue
                    last_at[key] = max(job.enqueued_at, last_at.get(key, since))

        recent = sample_finished(with_arguments(), since, now)
        sightings = [Sighting(name, None, queue, at) for (name, queue), at in last_at.items()]
        return recent._replace(sightings=sightings)

    def _as_sent(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Take the arguments from jobs whose version is in doubt, since a result has no headers."""
        for job in jobs:
            if job.wire_name in self._versioned:
                job.body, job.version = NO_ARGUMENTS, None
            yield job


def versioned_names(records: GuardRecords, workers: Iterable[Worker]) -> set[str]:
    """Return the names that guards have counted, or that workers read, at a version above 1."""
    names = {each.wire_name for each in records.traffic() if each.version != 1}
    releases = sorted({each.release for each in workers if each.release})
    for manifest in records.manifests(releases).values():
        jobs: Mapping[str, object] = mapping(mapping(load_json(manifest)).get("jobs"))
        for name, record in jobs.items():
            if mapping(mapping(record).get("versions")).keys() - {"1"}:
                names.update([name, *mapping(record).get("aliases", ())])
    return names


def backend_gaps(space: Namespace) -> list[Gap]:
    """Return a gap if the results are known to be on a Redis that jobctl cannot read."""
    if space.settings.result_backend is None:
        if not space.app_config.has_unfollowed_backend:
            return []
        what = "jobctl cannot follow the app's settings for its Redis result backend."
        return [Gap(Unseen.STORED_RESULTS, what, _SET_BACKEND)]
    try:
        space.server_for("result_backend").call(
            "EXISTS", (space.app_config.result_prefix or b"") + MARK
        )
    except JobctlError as error:
        return [_unread_backend(error)]
    return []


def _unread_backend(error: JobctlError) -> Gap:
    return Gap(
        Unseen.STORED_RESULTS, f"The result backend could not be read: {error}", _SET_BACKEND
    )
