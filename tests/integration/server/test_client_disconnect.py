"""A client may disconnect after the last event, shortly before the upstream closes its stream."""

import asyncio

import pytest

from proxy.faults import FaultInjection
from proxy.mock_provider import RawResponse
from tests.support.frames import DONE_FRAME, build_chat_chunk, build_event_frame
from tests.support.harness import (
    CHAT_REQUEST,
)
from tests.support.proxy_output import fetch_trace

STREAM_REQUEST = CHAT_REQUEST | {"stream": True, "input": "Hello", "max_tokens": 4000}
CHAT_PATH = "/v1/chat/completions"
TEXT_CHUNK = build_chat_chunk(role="assistant", content="Hi")
FINISHED_TEXT = TEXT_CHUNK + build_chat_chunk("stop")
USAGE_CHUNK = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}\n\n'
CLOSE_DELAY_S = 0.5

with_and_without_recovery = pytest.mark.parametrize(
    "fault_injection", [None, FaultInjection({}, seed=1, is_recovery_enabled=False)], ids=["recovery", "no_recovery"]
)


async def disconnect_after_reading(harness, path, expected_bytes):
    """Send a request, disconnect after reading `expected_bytes`, and return the final trace of the request."""
    async with harness.http.post(harness.url + path, json=STREAM_REQUEST) as response:
        assert await response.content.readexactly(len(expected_bytes)) == expected_bytes
    await asyncio.sleep(5)
    return await fetch_trace(harness, response)


@with_and_without_recovery
@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/responses", "/v1/messages"])
async def test_disconnect_after_last_event_is_clean_outcome(harness, path, fault_injection):
    scenario = harness.set_scenario()
    await harness.start_proxy(fault_injection)
    complete_stream = (await harness.post(STREAM_REQUEST, path)).data
    scenario.persistent_fault = RawResponse([complete_stream, CLOSE_DELAY_S])
    trace = await disconnect_after_reading(harness, path, complete_stream)
    assert trace["outcome"] == "clean"
    assert trace["stop"] is None
    assert trace["extra_tokens"] == 0
    # The proxy reads the stream to its end, so that it can reuse the connection.
    assert [request.was_disconnected for request in scenario.requests] == [False, False]


async def test_usage_that_arrives_after_disconnect_is_recorded(harness):
    harness.set_scenario(persistent_fault=RawResponse([FINISHED_TEXT, CLOSE_DELAY_S, USAGE_CHUNK + DONE_FRAME]))
    await harness.start_proxy()
    trace = await disconnect_after_reading(harness, CHAT_PATH, FINISHED_TEXT)
    assert trace["outcome"] == "clean"
    assert trace["input_tokens"] == 9
    assert trace["output_tokens"] == 2


@with_and_without_recovery
async def test_upstream_that_never_closes_is_disconnected(harness, fault_injection):
    pings = [CLOSE_DELAY_S, b": ping\n\n"] * 1000
    scenario = harness.set_scenario(persistent_fault=RawResponse([FINISHED_TEXT, *pings]))
    await harness.start_proxy(fault_injection)
    await disconnect_after_reading(harness, CHAT_PATH, FINISHED_TEXT)
    assert [request.was_disconnected for request in scenario.requests] == [True]
    assert harness.proxy.in_flight.requests == set()


async def test_disconnect_from_truncated_stream_prevents_continuation(harness):
    truncated_stream = TEXT_CHUNK + build_chat_chunk("length") + DONE_FRAME
    scenario = harness.set_scenario(persistent_fault=RawResponse([truncated_stream, CLOSE_DELAY_S]))
    await harness.start_proxy()
    trace = await disconnect_after_reading(harness, CHAT_PATH, TEXT_CHUNK)
    assert trace["stop"] == "caller_gone"
    assert len(scenario.requests) == 1


async def test_response_id_is_routed_to_its_provider_before_stream_closes(harness):
    lab_provider = await harness.add_provider()
    completed_response = {"id": "resp_0", "status": "completed", "output": []}
    frames = [
        build_event_frame("response.created", response=completed_response | {"status": "in_progress"}),
        build_event_frame("response.output_text.delta", item_id="msg_0", output_index=0, content_index=0, delta="Hi"),
        build_event_frame("response.completed", response=completed_response),
    ]
    lab_provider.default_scenario.faults = [RawResponse([*frames, CLOSE_DELAY_S])]
    await harness.start_proxy(providers={"lab": {"base_url": lab_provider.url}})
    body = STREAM_REQUEST | {"model": "lab:primary"}
    async with harness.http.post(f"{harness.url}/v1/responses", json=body) as response:
        await response.content.readuntil(b"response.completed")
        await harness.request("GET", "/v1/responses/resp_0")
    assert lab_provider.requests[-1].target == "/v1/responses/resp_0"
    assert harness.provider.requests == []
