"""Test that the span of an attempt names the provider whose API received it."""

import pytest
from opentelemetry.trace import SpanKind

from tests.support.harness import buffered_only


@buffered_only
@pytest.mark.parametrize(
    ("api", "upstream_api", "expected_provider"),
    [
        ("chat", "chat", "openai"),
        ("messages", "messages", "anthropic"),
        ("chat", "messages", "anthropic"),
        ("messages", "responses", "openai"),
    ],
)
async def test_attempt_span_names_provider_of_upstream_api(
    harness, start_proxy, get_spans, upstream_api, expected_provider
):
    client = await start_proxy(upstream={"apis": [upstream_api]})
    await client.send_request()
    [attempt_span] = [span for span in get_spans(harness) if span.kind is SpanKind.CLIENT]
    assert attempt_span.attributes["gen_ai.provider.name"] == expected_provider
