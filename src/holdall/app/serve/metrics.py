"""The figures that Prometheus collects. No label takes its value from a request."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from holdall.app.serve.answers import Fault
from holdall.app.serve.watcher import Watcher

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self, watcher: Watcher) -> None:
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        ours.register(_OfModel(watcher))
        self.requests = Counter("holdall_requests", "Answers of /predict", ["status"], registry=ours)
        self.seconds = Histogram("holdall_request_seconds", "From headers to answer", buckets=_SECONDS, registry=ours)
        self.rows = Counter("holdall_rows", "Scores given", registry=ours)
        self.batch = Histogram("holdall_batch_requests", "Requests in a batch", buckets=_REQUESTS, registry=ours)
        self.queued = Gauge("holdall_queued_requests", "Requests that wait for a batch", registry=ours)
        self.held = Gauge("holdall_held_bytes", "Bytes of the bodies in memory", registry=ours)
        self.absent = Counter(
            "holdall_absent_column_requests", "Scored requests in which no row had a column", ["column"], registry=ours
        )
        self.unknown = Counter(
            "holdall_unknown_key_requests", "Scored requests with a key that is no column", registry=ours
        )
        # A series that starts at its first event has no rate for that event.
        for status in {200, *(fault.status for fault in Fault)} - {404, 405}:
            self.requests.labels(status)


class _OfModel(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        watcher = self._watcher
        yield InfoMetricFamily("holdall_model", "The model being served", {"model": watcher.model.digest})
        yield CounterMetricFamily("holdall_model_swaps", "New models taken", watcher.swaps)
        yield CounterMetricFamily("holdall_model_refusals", "New models refused", watcher.refusals)
        yield GaugeMetricFamily("holdall_model_refused", "1 while the folder is refused", watcher.refused is not None)
