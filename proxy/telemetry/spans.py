"""Export a finished trace as OpenTelemetry spans: a server span for the request and a client span for each attempt."""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from proxy import __version__
from proxy.core.trace import AttemptRecord, Step, Trace

_SERVICE_NAME = "recovery-proxy"
_TRACE_CONTEXT_HEADERS = ("traceparent", "tracestate")
_OPERATION_BY_ENDPOINT = frozendict(
    {"/chat/completions": "chat", "/responses": "chat", "/messages": "chat", "/embeddings": "embeddings"}
)


class SpanEmitter:
    """This sink exports spans to the destination that the `OTEL_*` environment variables select."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": _SERVICE_NAME}))
        is_console_export = os.environ.get("OTEL_TRACES_EXPORTER") == "console"
        exporter = ConsoleSpanExporter() if is_console_export else OTLPSpanExporter()
        self._tracer_provider = TracerProvider(resource=resource)
        self._tracer_provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._tracer_provider.get_tracer(_SERVICE_NAME, __version__)

    def export_trace(self, trace: Trace, request_headers: dict[bytes, bytes]) -> None:
        """Export the spans of `trace` under the parent span that `request_headers` identify, if any."""
        carrier = {name: request_headers.get(name.encode(), b"").decode("latin-1") for name in _TRACE_CONTEXT_HEADERS}
        request_span = self._tracer.start_span(
            trace.endpoint,
            context=TraceContextTextMapPropagator().extract(carrier),
            kind=SpanKind.SERVER,
            attributes=_build_request_attributes(trace),
            start_time=_compute_timestamp_ns(trace, 0),
        )
        for step in trace.steps:
            self._export_step(trace, step, request_span)
        if trace.stop:
            request_span.set_status(StatusCode.ERROR, trace.stop)
        request_span.end(_compute_timestamp_ns(trace, trace.duration_ms))

    def close(self) -> None:
        self._tracer_provider.shutdown()

    def _export_step(self, trace: Trace, step: Step, request_span: Span) -> None:
        """Export `step` as a child span if it has an attempt, and otherwise as an event of `request_span`."""
        attributes = _build_step_attributes(trace, step)
        end_time_ns = _compute_timestamp_ns(trace, step.at_ms)
        if step.record is None:
            request_span.add_event(step.decision, attributes, end_time_ns)
            return
        operation = _OPERATION_BY_ENDPOINT.get(trace.endpoint, trace.endpoint)
        attempt_span = self._tracer.start_span(
            f"{operation} {step.model_before or ''}".strip(),
            context=set_span_in_context(request_span),
            kind=SpanKind.CLIENT,
            attributes=attributes,
            start_time=_compute_timestamp_ns(trace, step.at_ms - step.record.duration_ms),
        )
        if step.category:
            attempt_span.set_status(StatusCode.ERROR)
        attempt_span.end(end_time_ns)


def _compute_timestamp_ns(trace: Trace, offset_ms: float) -> int:
    """Return the Unix time in nanoseconds that is `offset_ms` after the request's arrival."""
    return int(trace.started_at * 1e9 + offset_ms * 1e6)


def _build_request_attributes(trace: Trace) -> dict[str, AttributeValue]:
    return _normalize_attributes(
        {
            "gen_ai.operation.name": _OPERATION_BY_ENDPOINT.get(trace.endpoint),
            "gen_ai.request.model": trace.model,
            "gen_ai.response.model": trace.last_model,
            "http.route": trace.endpoint,
            "http.response.status_code": trace.status,
            "recovery.id": trace.id,
            "recovery.outcome": trace.outcome,
            "recovery.attempts": trace.attempts,
            "recovery.causes": ",".join(trace.causes) or None,
            "recovery.injected": ",".join(trace.injected_faults) or None,
            "recovery.actions": ",".join(trace.actions) or None,
            "recovery.wait_ms": trace.wait_ms,
            "recovery.extra_tokens": trace.extra_tokens,
            "recovery.stop": trace.stop,
        }
    )


def _build_step_attributes(trace: Trace, step: Step) -> dict[str, AttributeValue]:
    attributes: dict[str, AttributeValue | None] = {
        "gen_ai.operation.name": _OPERATION_BY_ENDPOINT.get(trace.endpoint),
        "gen_ai.request.model": step.model_before,
        "error.type": step.category,
        "recovery.attempt": step.attempt,
        "recovery.decision": step.decision,
        "recovery.delay_ms": step.delay_ms,
    }
    record = step.record
    if record:
        attributes |= {
            "gen_ai.provider.name": _get_provider_name(trace, record),
            "gen_ai.usage.input_tokens": record.input_tokens or None,
            "gen_ai.usage.output_tokens": record.output_tokens or None,
            "server.address": record.upstream,
            "http.response.status_code": record.status,
            "recovery.injected": record.injected,
            "recovery.error_code": record.error_code,
            "recovery.upstream_request_id": record.upstream_request_id,
        }
    return _normalize_attributes(attributes)


def _get_provider_name(trace: Trace, record: AttemptRecord) -> str:
    """Return the vendor of the API in which the attempt was sent. After translation, that is not the client's API."""
    is_messages_api = record.api == "messages" if record.api else trace.endpoint == "/messages"
    return "anthropic" if is_messages_api else "openai"


def _normalize_attributes(attributes: dict[str, AttributeValue | None]) -> dict[str, AttributeValue]:
    """Return `attributes` without None values, and with string enum members converted to plain strings."""
    normalized: dict[str, AttributeValue] = {}
    for name, value in attributes.items():
        if isinstance(value, str):
            normalized[name] = str(value)
        elif value is not None:
            normalized[name] = value
    return normalized
