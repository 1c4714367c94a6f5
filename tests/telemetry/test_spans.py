"""Test the attributes of the spans that are exported for a trace."""

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from proxy.core.trace import DELIVER, AttemptRecord, Step, Trace
from proxy.telemetry.spans import SpanEmitter


@pytest.mark.parametrize(
    ("endpoint", "translated_api", "expected_provider"),
    [
        ("/chat/completions", None, "openai"),
        ("/messages", None, "anthropic"),
        ("/chat/completions", "messages", "anthropic"),
        ("/messages", "responses", "openai"),
    ],
)
def test_attempt_span_names_provider_of_upstream_api(monkeypatch, endpoint, translated_api, expected_provider):
    exporter = InMemorySpanExporter()
    monkeypatch.setattr("proxy.telemetry.spans.OTLPSpanExporter", lambda: exporter)
    record = AttemptRecord(upstream="127.0.0.1:1", api=translated_api)
    step = Step(attempt=1, at_ms=0, category=None, decision=DELIVER, model_before="m", model_after="m", record=record)
    trace = Trace(id="id", started_at=1, endpoint=endpoint, model="m", steps=(step,))

    emitter = SpanEmitter()
    emitter.export_trace(trace, {})
    emitter.close()

    [attempt_span] = [span for span in exporter.get_finished_spans() if span.kind is SpanKind.CLIENT]
    assert attempt_span.attributes["gen_ai.provider.name"] == expected_provider
