"""Builds one Prometheus metric family from rows."""

from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily


def build_metric_family(
    name: str, help_text: str, label_names: str, rows: Iterable[tuple[object, ...]]
) -> Metric:
    """Return a counter if `name` ends in `_total`, else a gauge. Each row is (*labels, value)."""
    family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_class(f"fogward_{name}", help_text, labels=label_names.split())
    for *labels, value in rows:
        family.add_metric([str(label) for label in labels], float(value))  # type: ignore[arg-type]
    return family
