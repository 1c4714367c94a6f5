"""The proxy bounds body sizes, concurrent requests and the time that it waits for a client."""

import asyncio
import gzip
import json
import os

import pytest

from proxy.mock_provider import HttpError, RawResponse
from tests.integration.server.raw_http import CHAT_POST_PREFIX, parse_status, send_raw_request
from tests.support.harness import (
    CHAT_REQUEST,
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
)
from tests.support.proxy_output import parse_error

SMALL_BODY_LIMIT = {"limits": {"max_body_mb": 0.1}}
DEFAULT_MAX_BUFFERED_BYTES = 1024 << 20
GZIP_JSON_HEADERS = {"content-type": "application/json", "content-encoding": "gzip"}


@pytest.mark.parametrize(
    "encoding_options", [{}, {"chunked": True}, {"compress": "gzip"}], ids=["plain", "chunked", "gzip"]
)
@pytest.mark.parametrize(("padding_bytes", "expected_status"), [(100_000, 200), (3_000_000, 413)])
async def test_request_body_is_rejected_only_above_limit(harness, encoding_options, padding_bytes, expected_status):
    await harness.start_proxy(server=SMALL_BODY_LIMIT)
    body = json.dumps(CHAT_REQUEST | {"pad": " " * padding_bytes}).encode()
    response = await harness.post(body, **encoding_options)
    assert response.status == expected_status
    assert len(harness.provider.requests) == (1 if expected_status == 200 else 0)
    assert harness.proxy.in_flight.available_bytes == DEFAULT_MAX_BUFFERED_BYTES


@pytest.mark.parametrize(
    "oversized_response",
    [
        RawResponse([b"data: " + b"x" * 300_000]),
        RawResponse([b'data: {"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}\n\n'] * 3000),
        RawResponse([gzip.compress(b" " * 10**7)], headers=GZIP_JSON_HEADERS),
    ],
    ids=["unterminated_frame", "unterminated_tool_call", "decompression_bomb"],
)
async def test_oversized_response_is_rejected_without_opening_circuit_breaker(harness, oversized_response):
    harness.set_scenario(faults=[oversized_response] * 6)
    await harness.start_proxy(server=SMALL_BODY_LIMIT, model={"fallback": "backup"})
    for _ in range(6):
        assert parse_error(await harness.post()) == (413, "reply_too_large")
    assert (await harness.post()).headers["x-recovery-outcome"] == "clean"


@pytest.mark.parametrize("chunked", [None, True])
async def test_upload_above_limit_is_streamed_and_not_retried(harness, chunked):
    upload = os.urandom(3 << 20)
    harness.provider.default_scenario.faults = [None, OVERLOADED_ERROR]
    await harness.start_proxy(server={"limits": {"max_body_mb": 1}})
    for expected_status in (200, 529):
        response = await harness.post(upload, "/v1/files", chunked=chunked)
        assert response.status == expected_status
    # Booleans keep 3 MB of bytes out of the failure message.
    assert [request.raw_body == upload for request in harness.provider.requests] == [True, True]


async def test_body_with_over_one_million_values_is_not_parsed(harness):
    harness.provider.default_scenario.persistent_fault = HttpError(400, "Unsupported parameter: seed")
    await harness.start_proxy()
    response = await harness.post(b'{"model": "primary", "seed": 1, "messages": [%b[]]}' % (b"[]," * 1_100_000))
    assert response.status == 400
    assert len(harness.provider.requests) == 1


@pytest.mark.parametrize("limits", [{"max_in_flight": 2}, {"max_buffered_mb": 0.25}])
async def test_saturated_proxy_returns_503_with_retry_after(harness, limits):
    harness.set_scenario(latency_s=5)
    await harness.start_proxy(server={"limits": limits})
    body = CHAT_REQUEST | {"pad": " " * 100_000}
    responses = await asyncio.gather(*(harness.post(body) for _ in range(3)))
    [rejection] = [response for response in responses if response.status != 200]
    assert parse_error(rejection) == (503, "proxy_overloaded")
    assert rejection.headers["retry-after"] == "1"
    result = await harness.create_client().send_request()
    assert result.text == RESPONSE_TEXT


@pytest.mark.parametrize(
    ("partial_request", "expected_status"),
    [(b"", None), (CHAT_POST_PREFIX, None), (CHAT_POST_PREFIX + b"content-length: 9\r\n\r\n{", 408)],
    ids=["no_bytes", "partial_headers", "partial_body"],
)
async def test_stalled_client_request_times_out(harness, partial_request, expected_status):
    await harness.start_proxy()
    async with asyncio.timeout(61):
        response = await send_raw_request(harness, partial_request)
    assert parse_status(response) == expected_status
    assert harness.proxy.in_flight.requests == set()


async def test_oversized_headers_are_rejected(harness):
    await harness.start_proxy()
    async with asyncio.timeout(5):
        response = await send_raw_request(harness, CHAT_POST_PREFIX + b"x-pad: " + b"x" * 10**6)
    assert parse_status(response) in (400, None)


async def test_stalled_upload_is_not_counted_as_upstream_failure(harness):
    await harness.start_proxy(server={"limits": {"max_body_mb": 0.001}})
    partial_upload = b"POST /v1/files HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9999\r\n\r\nabc"
    assert parse_status(await send_raw_request(harness, partial_upload)) == 408
    target_states = harness.proxy.services.state_store.list_target_states()
    assert sum(state.attempt_stats.failure_count for state in target_states) == 0
