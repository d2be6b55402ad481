"""Counts the round trips that a worker makes for each job, on Redis or Postgres.

`work(url, jobs)` enqueues that many jobs straight to the store, runs a worker that connects to
`url` until they are done, and stops it.
"""

from tests.support.slow_link import SlowLink


def round_trips(store_url, work, jobs):
    with SlowLink(store_url, latency=0) as link:
        work(link.url, jobs)
    return link.round_trips


def round_trips_per_job(store_url, work, jobs=100):
    """A short run is subtracted from a long one, which leaves out starting and stopping."""
    few = 5
    short = round_trips(store_url, work, few)
    return (round_trips(store_url, work, few + jobs) - short) / jobs


def extra_round_trips(store_url, bare, guarded, jobs=100):
    """How many more the guarded worker makes for each job.

    It is rounded, because heartbeats and buffered counts go by the clock and not by the job.
    """
    without = round_trips_per_job(store_url, bare, jobs)
    return round(round_trips_per_job(store_url, guarded, jobs) - without)
