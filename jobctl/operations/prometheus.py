"""A check's result as a file for node_exporter's textfile collector."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from prometheus_client import write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jobctl.model import Traffic, Verdict
from jobctl.operations.check import Health
from jobctl.operations.check_metrics import OLDEST_READY

Labels = TypeVar("Labels", bound=tuple[object, ...])

_PER_NAME = {
    OLDEST_READY: ("oldest_ready_age_seconds", "How long the oldest ready job has waited."),
    "stalled": ("stalled_jobs", "Running jobs whose worker has gone silent."),
    "recently-failed": ("recently_failed_jobs", "Jobs that became failed in the last day."),
    "unserved": ("unserved_jobs", "Jobs due for 5 minutes in a queue that no live worker reads."),
    "overdue": ("overdue_jobs", "Scheduled or retrying jobs over 5 minutes past their time."),
    "will-repeat": ("will_repeat_jobs", "Jobs due further ahead than the visibility timeout."),
    "recently-crashed": ("recently_crashed_jobs", "Jobs that crashed in the last day."),
    "recently-dead": ("recently_dead_jobs", "Jobs that became dead in the last day."),
    "expiring": ("expiring_jobs", "Parked jobs that the store will purge within 48 hours."),
    "dropped": ("dropped_jobs", "Jobs that the queue threw away in the last day."),
    "will-fail": ("will_fail_jobs", "Jobs in flight and schedules that will not decode."),
    "lossy": ("lossy_jobs", "Jobs in flight and schedules that decode but lose data."),
}


def write_textfile(path: Path, health: Health, check: str) -> None:
    """Replace `path` atomically. `check` labels every series, so that files can coexist."""
    # The exporter runs as another user, and cron's umask may hide the file from it.
    umask = os.umask(0o022)
    try:
        write_to_textfile(str(path), _Metrics(health, check))
    finally:
        os.umask(umask)


class _Metrics(Collector):
    def __init__(self, health: Health, check: str) -> None:
        self._health = health
        self._check = check

    def collect(self) -> Iterator[Metric]:
        health, measures = self._health, self._health.measures
        for name, meaning, value in (
            ("success", "1 if the last check read the store to the end.", bool(measures)),
            ("status", "0 OK, 1 WARNING, 2 CRITICAL, 3 UNKNOWN.", health.level),
            ("timestamp_seconds", "When the last check ran.", time.time()),
        ):
            yield self._family(f"check_{name}", meaning, (), {(): value})
        if not measures:
            return
        jobs = {(each.wire_name, each.version, each.state): each.count for each in measures.counts}
        yield self._family("jobs", "Unfinished jobs.", ("wire_name", "version", "state"), jobs)
        if measures.verdicts is not None:
            verdicts = {(verdict,): measures.verdicts[verdict] for verdict in Verdict}
            yield self._family(
                "verdict_jobs", "Unfinished jobs by verdict.", ("verdict",), verdicts
            )
        for metric, (name, meaning) in _PER_NAME.items():
            if measures.total(metric) is not None:
                is_whole = metric not in measures.partial
                values = {(key,): n for key, n in measures.values[metric].items() if n or is_whole}
                yield self._family(name, meaning, ("wire_name",), values)
        if (evictable := measures.total("evictable")) is not None:
            yield self._family("evictable", "1 if the store may evict jobs.", (), {(): evictable})
        if measures.traffic:
            yield from self._traffic(measures.traffic)

    def _traffic(self, traffic: Iterable[Traffic]) -> Iterator[Metric]:
        labels = ("wire_name", "version")
        rows = {(each.wire_name, each.version): each for each in traffic}
        for event in ("enqueued", "dequeued"):
            totals = {key: getattr(each, event) for key, each in rows.items()}
            yield self._family(f"{event}_total", f"Jobs {event} under a guard.", labels, totals)
            times = {key: getattr(each, f"last_{event}_at") for key, each in rows.items()}
            yield self._family(
                f"last_{event}_timestamp_seconds",
                f"When a job was last {event} under a guard.",
                labels,
                {key: at.timestamp() for key, at in times.items() if at},
            )

    def _family(
        self, name: str, meaning: str, labels: Iterable[str], rows: Mapping[Labels, float]
    ) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"jobctl_{name}", meaning, labels=["check", *labels])
        for values, value in rows.items():
            texts = ("unknown" if each is None else str(each) for each in values)
            family.add_metric([self._check, *texts], value)
        return family
