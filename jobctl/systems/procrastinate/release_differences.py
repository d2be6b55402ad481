"""The releases of Procrastinate that jobctl works with, and what differs between them."""

from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple

from jobctl.common.supported_releases import PROCRASTINATE, format_release
from jobctl.errors import StoreError

if TYPE_CHECKING:
    from jobctl.backends.sql import Database, Table

# What idle workers listen on, as (for any queue, before one queue's name): 2.x, then 3.x. All are
# notified, since both kinds of worker run during that upgrade.
CHANNELS = (
    ("procrastinate_any_queue", "procrastinate_queue#"),
    ("procrastinate_any_queue_v1", "procrastinate_queue_v1#"),
)


def installed_version() -> str:
    return metadata.version("procrastinate")


def middleware_around(task: Any, worker_options: Mapping[str, Any]) -> list[Any]:
    """Return the application's own middleware for a task. There is none before 3.9."""
    found = [
        *(worker_options.get("worker_middleware") or ()),
        *(worker_options.get("task_middleware") or ()),
        *getattr(task, "task_middleware", ()),
    ]
    # Procrastinate's own only closes Django's connections.
    return [e for e in found if not getattr(e, "__module__", "").startswith("procrastinate.")]


class Release(NamedTuple):
    """What a schema shows of its release. No table records a version."""

    name: str
    has_abort_flag: bool  # from 3.0
    has_heartbeats: bool  # from 3.1, once no worker can fetch without naming itself
    # From 3.3, a lock goes to the highest priority, and a job waits while its lock is held. Before,
    # a job waits only for older ones, and a worker that fetches one whose lock is held exits.
    locks_by_priority: bool


def release_of(db: "Database", jobs: "Table") -> Release:
    """Infer the release from a schema. Raise StoreError if that is too old."""
    [(has_index, fetchers, is_by_age)] = db.rows(
        """SELECT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid
                          AND starts_with(relname, 'procrastinate_jobs_priority_idx')), fetchers.*
           FROM pg_namespace n, LATERAL (
               SELECT array_agg(proname::text),
                      (array_agg(strpos(prosrc, 'earlier_jobs') > 0 ORDER BY proname DESC))[1]
               FROM pg_proc WHERE pronamespace = n.oid
               AND starts_with(proname, 'procrastinate_fetch_job')) fetchers
           WHERE nspname = :schema""",
        schema=jobs.schema,
    )
    has_abort_flag = "abort_requested" in jobs.columns
    if not (has_abort_flag or has_index):  # the last that 2.x added
        raise StoreError(
            f"jobctl works with Procrastinate {format_release(PROCRASTINATE.oldest)} and later, "
            f"and the schema '{jobs.schema}' is that of an older release."
        )
    count_nameless = {"procrastinate_fetch_job", "procrastinate_fetch_job_v1"}
    has_heartbeats = "worker_id" in jobs.columns and count_nameless.isdisjoint(fetchers or ())
    if not has_heartbeats:
        name = f"{'3.0' if has_abort_flag else '2.15'}, which does not show stalled jobs"
    else:
        name = "3.1 or 3.2" if is_by_age else "3.3 or later"
    return Release(name, has_abort_flag, has_heartbeats, not is_by_age)
