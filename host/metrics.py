"""One process's metrics."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest


class Registry:
    """Implements `hookspecs.Metrics`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}:"
        self._registry = CollectorRegistry()

    def counter(self, name: str, help: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(self._prefix + name, help, labels, registry=self._registry)

    def gauge(self, name: str, help: str, labels: Sequence[str] = ()) -> Gauge:
        return Gauge(self._prefix + name, help, labels, registry=self._registry)

    def histogram(
        self, name: str, help: str, buckets: Sequence[float], labels: Sequence[str] = ()
    ) -> Histogram:
        return Histogram(
            self._prefix + name, help, labels, registry=self._registry, buckets=buckets
        )

    def render(self) -> bytes:
        """Prometheus's text format, with the colons in names left as they are."""
        return generate_latest(self._registry)
