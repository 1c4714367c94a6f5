"""However a request ends, reference counting alone frees its buffers.

The garbage collector runs after a number of allocations, not of bytes, so a reference cycle that contains a request
body can retain many times `server.limits.max_buffered_mb`. These tests run with the collector disabled.
"""

import asyncio
import gc
import gzip
import json
from contextlib import suppress

import aiohttp
import httpx
import pytest

from proxy.faults import FaultInjection
from proxy.mock_provider import HttpError, ModelOutput, RawResponse, StreamFault
from proxy.protocol.history import LazyHistory
from proxy.protocol.request import RequestBody
from proxy.protocol.response import ParsedResponse
from proxy.server.request_reader import BodyReader
from tests.integration.server.raw_http import CHAT_POST_PREFIX, send_raw_request
from tests.support.harness import CHAT_REQUEST, OVERLOADED_ERROR, TOOL_CALL

BUFFER_TYPES = (RequestBody, LazyHistory, ParsedResponse, BodyReader, httpx.Request)
PATHS_BY_API = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
# This is shorter than the keep-alive timeouts, so an idle connection that retains a buffer is detected too.
SETTLE_DELAY_S = 15
SCENARIOS = {
    "success": {},
    "tool_call": {"output": ModelOutput(tool_calls=(TOOL_CALL,))},
    "rejection": {"persistent_fault": HttpError(400, "Bad request.")},
    "repair": {"unsupported_parameters": ("temperature",)},
    "overflow": {"context_window": 1},
    "retry": {"faults": [OVERLOADED_ERROR]},
    "fallback": {"persistent_fault": HttpError(404, "The model does not exist.", "model_not_found")},
    "outage": {"persistent_fault": OVERLOADED_ERROR},
    "reset_before_output": {"faults": [StreamFault("reset")]},
    "reset_after_output": {"faults": [StreamFault("reset", after_tokens=20)]},
    "error_event": {"persistent_fault": StreamFault("error", after_tokens=20)},
    "truncation": {"faults": [StreamFault("length", after_tokens=20)]},
    "stall": {"faults": [StreamFault("stall", after_tokens=20)]},
    "hedge": {"latency_s": 200},
    "malformed_response": {"faults": [RawResponse([b'data: {"a\n\n'])]},
    "oversized_response": {"faults": [RawResponse([b"data: " + b"x" * 300_000])]},
}
SETTINGS = {"model": {"fallback": "backup"}, "server": {"limits": {"max_body_mb": 0.2}}}


@pytest.fixture(autouse=True)
def _disable_garbage_collector():
    """Disable the collector, and hide the objects that already exist from `gc.get_objects`."""
    gc.disable()
    gc.freeze()
    yield
    gc.unfreeze()
    gc.enable()


async def list_live_buffer_types():
    await asyncio.sleep(SETTLE_DELAY_S)
    return sorted({type(value).__name__ for value in gc.get_objects() if type(value) in BUFFER_TYPES})


async def post_request(harness, api="chat", *, stream, prompt="Hello"):
    history_field = "input" if api == "responses" else "messages"
    history = [{"role": "user", "content": prompt}]
    body = {"model": "primary", history_field: history, "stream": stream, "temperature": 1}
    if api == "messages":
        body["max_tokens"] = 1000
    with suppress(aiohttp.ClientError):
        await harness.post(body, PATHS_BY_API[api])


@pytest.mark.parametrize("scenario_name", SCENARIOS)
async def test_request_frees_buffers_after_each_upstream_behavior(harness, stream, scenario_name):
    scenario_fields = SCENARIOS[scenario_name]
    harness.set_scenario(**scenario_fields | {"faults": list(scenario_fields.get("faults", ()))})
    await harness.start_proxy(**SETTINGS)
    await post_request(harness, stream=stream)
    assert await list_live_buffer_types() == []


@pytest.mark.parametrize("scenario_name", ["repair", "overflow", "outage"])
async def test_request_that_uses_worker_threads_frees_buffers(harness, scenario_name):
    harness.set_scenario(**SCENARIOS[scenario_name])
    await harness.start_proxy(**SETTINGS)
    await post_request(harness, stream=True, prompt="Hello. " * 25_000)
    assert await list_live_buffer_types() == []


@pytest.mark.parametrize("upstream_api", PATHS_BY_API)
async def test_continued_stream_frees_buffers_for_each_api_pair(harness, api, upstream_api):
    harness.set_scenario(faults=[StreamFault("reset", after_tokens=20)])
    await harness.start_proxy(upstream={"apis": [upstream_api]})
    await post_request(harness, api, stream=True)
    assert await list_live_buffer_types() == []


@pytest.mark.parametrize("fault", [None, StreamFault("reset", after_tokens=20)], ids=["success", "reset"])
async def test_request_without_recovery_frees_buffers(harness, stream, fault):
    harness.set_scenario(faults=[fault])
    await harness.start_proxy(FaultInjection({}, seed=1, is_recovery_enabled=False))
    await post_request(harness, stream=stream)
    assert await list_live_buffer_types() == []


@pytest.mark.parametrize("ending", ["disconnect", "shutdown"])
@pytest.mark.parametrize(
    ("scenario_fields", "delay_s"),
    [
        ({"latency_s": 1000}, 1),
        ({"latency_s": 1000}, 200),
        ({"token_interval_s": 1}, 5),
        ({"persistent_fault": HttpError(429, "Slow down.", headers={"retry-after": "20"})}, 5),
    ],
    ids=["before_output", "while_hedging", "during_output", "during_backoff"],
)
async def test_interrupted_request_frees_buffers(harness, stream, scenario_fields, delay_s, ending):
    harness.set_scenario(**scenario_fields)
    await harness.start_proxy()
    request_task = asyncio.create_task(post_request(harness, stream=stream))
    await asyncio.sleep(delay_s)
    if ending == "disconnect":
        request_task.cancel()
    else:
        await harness.proxy.in_flight.drain(0)
    await asyncio.wait([request_task])
    assert await list_live_buffer_types() == []


async def test_request_to_unreachable_upstream_frees_buffers(harness, stream):
    await harness.start_proxy(upstream={"base_url": "http://127.0.0.1:1/v1"})
    await post_request(harness, stream=stream)
    assert await list_live_buffer_types() == []


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/v1/chat/completions", b" " * 300_000, {}),
        ("/v1/chat/completions", gzip.compress(b" " * 300_000), {"content-encoding": "gzip"}),
        ("/v1/chat/completions", b'{"model": "primary", "messages": [', {}),
        ("/v1/chat/completions", json.dumps(CHAT_REQUEST | {"n": []}).encode(), {}),
        ("/v1/chat/completions", json.dumps(CHAT_REQUEST).encode(), {"x-recovery-disable": "unknown"}),
        ("/v1/embeddings", b'{"model": "primary", "input": "Hello"}', {}),
        ("/v1/files", b" " * 300_000, {}),
    ],
    ids=["too_large", "too_large_decompressed", "malformed", "invalid_field", "invalid_header", "embedding", "upload"],
)
async def test_unparsed_or_rejected_request_frees_buffers(harness, path, body, headers):
    await harness.start_proxy(**SETTINGS)
    await harness.post(body, path, headers=headers)
    assert await list_live_buffer_types() == []


async def test_request_with_incomplete_body_frees_buffers(harness):
    await harness.start_proxy()
    await send_raw_request(harness, CHAT_POST_PREFIX + b"content-length: 9\r\n\r\n{")
    assert await list_live_buffer_types() == []
