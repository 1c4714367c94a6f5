"""This module reads Prometheus metrics from a running proxy."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


async def get_metric(harness, name, label=None):
    """Return the sum of the samples called `name`, or, if `label` is given, the sum for each value of that label."""
    response = await harness.request("GET", "/metrics")
    totals = Counter()
    for family in text_string_to_metric_families(response.data.decode()):
        for sample in family.samples:
            if sample.name == name:
                totals[sample.labels.get(label)] += sample.value
    return totals if label else totals.total()
