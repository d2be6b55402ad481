"""Writes a check's result as a file for node_exporter's textfile collector."""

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
from jobctl.operations.check_metrics import METRICS, Measurements

Labels = TypeVar("Labels", bound=tuple[object, ...])


def write_textfile(path: Path, healths: Health | Mapping[str, Health], check: str) -> None:
    """Replace `path` atomically with one result, or with several by their profiles' names.

    `check` labels every series, so that files can coexist.
    """
    if isinstance(healths, Health):
        results = [_HealthMetrics(healths, {"check": check})]
    else:
        results = [
            _HealthMetrics(health, {"check": check, "profile": name})
            for name, health in healths.items()
        ]
    # The exporter runs as another user, and cron's umask may hide the file from it.
    umask = os.umask(0o022)
    try:
        write_to_textfile(str(path), _JoinedCollector(results))
    finally:
        os.umask(umask)


class _JoinedCollector(Collector):
    """Gives the Prometheus client library each metric once, with the samples of every result."""

    def __init__(self, results: Iterable["_HealthMetrics"]) -> None:
        self._results = results

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for result in self._results:
            for family in result.families():
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()


class _HealthMetrics:
    """Turns one check's result into Prometheus metrics, which all have the given labels."""

    def __init__(self, health: Health, labels: Mapping[str, str]) -> None:
        self._health = health
        self._labels = labels

    def families(self) -> Iterator[Metric]:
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
        yield from self._metrics(measures)
        if measures.traffic:
            yield from self._traffic(measures.traffic)

    def _metrics(self, measures: Measurements) -> Iterator[Metric]:
        """Yield each metric of `check` that has a Prometheus name and could be measured."""
        for key, metric in METRICS.items():
            total = measures.total(key)
            if not metric.prometheus or total is None:
                continue
            name, meaning = metric.prometheus
            if metric.is_by_name:
                is_whole = key not in measures.partial
                rows = {(each,): n for each, n in measures.values[key].items() if n or is_whole}
                yield self._family(name, meaning, ("wire_name",), rows)
            else:
                yield self._family(name, meaning, (), {(): total})

    def _traffic(self, traffic: Iterable[Traffic]) -> Iterator[Metric]:
        """Yield the guards' counts and times of enqueues and dequeues."""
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
        """Return one Prometheus metric, with a sample for each of `rows`."""
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"jobctl_{name}", meaning, labels=[*self._labels, *labels])
        for values, value in rows.items():
            texts = ("unknown" if each is None else str(each) for each in values)
            family.add_metric([*self._labels.values(), *texts], value)
        return family
