"""Export Prometheus metrics. The metric names and label names are public."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.core.enums import Action, FailureCategory
from proxy.core.trace import Step, Trace
from proxy.state import StateStore
from proxy.telemetry.usage import UsageTracker

OTHER_MODEL_LABEL = "other"
# Clients choose model names freely, so this limit on the unconfigured names bounds the cardinality of `model`.
_MAX_CLIENT_MODEL_LABELS = 50
_DURATION_BUCKETS_S = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
# A failure in one of these categories does not show that the requested model exists.
_INCONCLUSIVE_CATEGORIES = frozenset(
    {FailureCategory.MODEL_UNAVAILABLE, FailureCategory.AUTH, FailureCategory.INVALID_REQUEST}
)

type _ValuesByLabels = dict[tuple[str, ...], float]


class Metrics(Collector):
    """This sink counts steps and requests as they are recorded, and reads usage and target state at each scrape."""

    def __init__(self, state_store: StateStore, usage_tracker: UsageTracker, configured_models: Iterable[str]) -> None:
        self.registry = CollectorRegistry()
        # The server replaces this callback when it starts.
        self.count_in_flight: Callable[[], int] = lambda: 0
        self._state_store = state_store
        self._usage_tracker = usage_tracker
        self._model_labels: set[str] = set()
        self._max_model_labels = _MAX_CLIENT_MODEL_LABELS
        self.register_models(configured_models)

        add_counter = self._add_counter
        requests = add_counter("requests", "Finished requests.", "endpoint", "model", "outcome")
        self._failed_requests = add_counter("failed_requests", "Requests whose client received an error.", "model")
        self._attempts = add_counter("attempts", "Upstream attempts.")
        self._causes = add_counter("causes", "Failures that occurred or were predicted.", "category", "model")
        self._injected_faults = add_counter("injected", "Injected faults.", "kind")
        self._actions = add_counter("actions", "Recovery actions applied.", "action", "model")
        self._stops = add_counter("stops", "Requests for which recovery stopped or was not attempted.", "reason")
        self._wait_seconds = add_counter("wait_seconds", "Time that requests spent waiting.", "category")
        self._extra_tokens = add_counter("extra_tokens", "Billed tokens that no response's usage reports.", "model")
        durations = Histogram(
            "recovery_request_duration_seconds",
            "Time from a request's arrival to its end.",
            ["outcome"],
            buckets=_DURATION_BUCKETS_S,
            registry=self.registry,
        )
        self.reload_failed = Gauge("recovery_reload_failed", "1 if the last reload failed.", registry=self.registry)
        # Every request updates these two metrics, so the lookup of their labeled children is cached.
        self._get_request_counter = cache(requests.labels)
        self._get_duration_histogram = cache(durations.labels)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def register_models(self, configured_models: Iterable[str]) -> None:
        """Give each of `configured_models` a label that does not count toward `_MAX_CLIENT_MODEL_LABELS`."""
        new_models = set(configured_models) - self._model_labels
        self._model_labels |= new_models
        self._max_model_labels += len(new_models)

    def record_step(self, trace: Trace, step: Step) -> None:
        model = self._get_model_label(step.model_before, can_register=step.category not in _INCONCLUSIVE_CATEGORIES)
        if step.category:
            self._causes.labels(step.category, model).inc()
        if step.record and step.record.injected:
            self._injected_faults.labels(step.record.injected).inc()
        if isinstance(step.decision, Action):
            self._actions.labels(step.decision, model).inc()

    def record_request(self, trace: Trace) -> None:
        model = self._get_model_label(trace.model, can_register=trace.stop is None)
        self._get_request_counter(trace.endpoint, model, trace.outcome).inc()
        self._get_duration_histogram(trace.outcome).observe(trace.duration_ms / 1000)
        self._attempts.inc(trace.attempts)
        for step in trace.steps:
            if step.delay_ms:
                self._wait_seconds.labels(step.category).inc(step.delay_ms / 1000)
        if trace.stop:
            self._stops.labels(trace.stop).inc()
        if trace.has_failed:
            self._failed_requests.labels(model).inc()
        self.add_extra_tokens(trace, trace.extra_tokens)

    def add_extra_tokens(self, trace: Trace, token_count: int) -> None:
        if token_count:
            model = self._get_model_label(trace.model, can_register=False)
            self._extra_tokens.labels(model).inc(token_count)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are computed at scrape time."""
        yield from self._collect_current_state()
        yield from self._collect_usage()

    def _add_counter(self, name: str, documentation: str, *label_names: str) -> Counter:
        return Counter(f"recovery_{name}", documentation, label_names, registry=self.registry)

    def _collect_current_state(self) -> Iterator[Metric]:
        queue_depths: _ValuesByLabels = defaultdict(float)
        open_breakers: _ValuesByLabels = defaultdict(float)
        for target_state in self._state_store.list_target_states():
            labels = (self._get_model_label(target_state.model, can_register=False),)
            queue_depths[labels] += target_state.rate_limiter.queue_depth
            is_breaker_open = target_state.breaker_cause is not None
            open_breakers[labels] = max(open_breakers[labels], is_breaker_open)
        yield GaugeMetricFamily("recovery_in_flight", "Requests in flight.", self.count_in_flight())
        depth_family = GaugeMetricFamily("recovery_gate_depth", "Requests queued after a 429.", labels=["model"])
        yield _add_samples(depth_family, queue_depths)
        breaker_family = GaugeMetricFamily(
            "recovery_breaker_open", "1 while the model's circuit breaker is open for any key.", labels=["model"]
        )
        yield _add_samples(breaker_family, open_breakers)

    def _collect_usage(self) -> Iterator[Metric]:
        token_counts: _ValuesByLabels = defaultdict(float)
        costs_usd: _ValuesByLabels = defaultdict(float)
        extra_costs_usd: _ValuesByLabels = defaultdict(float)
        for totals in self._usage_tracker.list_totals():
            model = self._get_model_label(totals.model, can_register=True)
            token_counts[model, totals.provider, "input"] += totals.input_tokens - totals.cache_read_tokens
            token_counts[model, totals.provider, "cache_read"] += totals.cache_read_tokens
            token_counts[model, totals.provider, "output"] += totals.output_tokens
            if totals.cost_usd is not None:
                costs_usd[model, totals.provider] += totals.cost_usd
            if totals.extra_cost_usd is not None:
                extra_costs_usd[model, totals.provider] += totals.extra_cost_usd
        labels = ["model", "provider"]
        token_family = CounterMetricFamily("recovery_tokens", "Billed tokens.", labels=[*labels, "kind"])
        yield _add_samples(token_family, token_counts)
        cost_family = CounterMetricFamily(
            "recovery_cost_usd", "Cost of the attempts with a known price.", labels=labels
        )
        yield _add_samples(cost_family, costs_usd)
        extra_cost_family = GaugeMetricFamily(
            "recovery_extra_cost_usd",
            "Cost that recovery added to the requests for a model. A cheaper fallback lowers it.",
            labels=labels,
        )
        yield _add_samples(extra_cost_family, extra_costs_usd)

    def _get_model_label(self, model: str | None, *, can_register: bool) -> str:
        """Return `model` if it has a label, otherwise `OTHER_MODEL_LABEL`.

        Pass `can_register` if the model is known to exist. It then gets a label, unless the limit has been reached.
        """
        if not model:
            return OTHER_MODEL_LABEL
        if can_register and len(self._model_labels) < self._max_model_labels:
            self._model_labels.add(model)
        return model if model in self._model_labels else OTHER_MODEL_LABEL


def _add_samples(family: CounterMetricFamily | GaugeMetricFamily, values: _ValuesByLabels) -> Metric:
    """Add one sample to `family` for each entry of `values`, and return `family`."""
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
