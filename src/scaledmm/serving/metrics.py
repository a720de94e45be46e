"""What the server counts, for Prometheus."""

from __future__ import annotations

from collections.abc import Callable

import prometheus_client as prometheus
from starlette.responses import Response

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, "scaledmm", registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, labels, "scaledmm", registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._seconds = histogram("request_seconds", "From a request's start to its end.", "route")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts and inputs that were accepted.")
        self.generated_tokens = counter("generated_tokens", "Tokens of the answers.")
        self.answers = counter("answers", "Answers that have ended.", "finish_reason")
        self.first_token_seconds = histogram(
            "first_token_seconds", "From joining the queue to an answer's first token."
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(name, meaning, namespace="scaledmm", registry=self._registry).set_function(read)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def response(self) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
