"""The figures of `/metrics`, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import dtorch_models as dm
from dtorch_serve._errors import ApiError

_GAUGES = {
    "running": ("requests_running", "Requests that are being generated."),
    "waiting": ("requests_waiting", "Requests in the queue."),
    "cache_used": ("cache_used_tokens", "The part of the cache that running requests hold."),
    "cache_size": ("cache_size_tokens", "The size of the cache."),
}
_COUNTERS = {
    "prompt_tokens": "Tokens in the prompts of requests that have ended.",
    "cached_tokens": "Those of them that were in the cache already.",
    "generated_tokens": "Tokens in their replies.",
    "steps": "Steps of the model.",
    "preemptions": "Times that a request gave up its cache, and waited again.",
}


class Metrics(Collector):
    def __init__(self, engine: dm.Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.first_token = Histogram(
            "dtorch_first_token_seconds", "From a request to its first token.", registry=self.registry
        )
        self._errors = Counter(
            "dtorch_errors", "Requests that got an error.", ["status"], registry=self.registry
        )

    def respond(self, error: ApiError) -> Response:
        """Count an error, and give its response."""
        self._errors.labels(error.status).inc()
        return error.response()

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for key, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"dtorch_{name}", meaning, stats[key])
        for key, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"dtorch_{key}", meaning, stats[key])
        ended = CounterMetricFamily("dtorch_requests", "Requests that have ended.", labels=["reason"])
        for reason in ("stop", "length", "cancelled", "error"):
            ended.add_metric([reason], stats[reason])
        yield ended
