"""One process's metrics. The host makes one of these; a plugin's tests may too."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families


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
        """Prometheus's text format."""
        return generate_latest(self._registry)

    def value(self, name: str, **labels: str) -> float:
        return read_metric(self.render().decode(), name, **labels)


def read_metric(text: str, name: str, **labels: str) -> float:
    """The sum of the samples with this name, less its prefix, and these labels."""
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.partition(":")[2] == name and labels.items() <= sample.labels.items()
    ]
    if not values:
        raise KeyError(f"no metric {name} with labels {labels}")
    return sum(values)
