"""During shutdown, running attempts can finish and waiting requests end immediately."""

import asyncio

import pytest

from proxy.mock_provider import RawResponse, StreamFault
from tests.support.frames import DONE_FRAME
from tests.support.harness import (
    CHAT_REQUEST,
    RESPONSE_TEXT,
    buffered_only,
    build_rate_limit_error,
    expect_sdk_error,
    streaming_only,
)
from tests.support.processes import run_proxy_process


async def drain_after_delay(harness, delay_s=1, timeout_s=25):
    await asyncio.sleep(delay_s)
    await harness.proxy.in_flight.drain(timeout_s)


@pytest.mark.parametrize("latency_s", [0, 2], ids=["wait_starts_before_drain", "wait_starts_during_drain"])
async def test_waiting_request_ends_with_retryable_503(harness, start_proxy, latency_s):
    harness.set_scenario(persistent_fault=build_rate_limit_error(retry_after="60"), latency_s=latency_s)
    client = await start_proxy()
    async with asyncio.timeout(5):
        error, _ = await asyncio.gather(expect_sdk_error(client.send_request()), drain_after_delay(harness))
    assert error.status_code == 503
    assert client.headers["retry-after"] == "1"
    assert "x-should-retry" not in client.headers
    assert client.get_recovery_header("stop") == "shutdown"


@buffered_only
async def test_retained_truncated_response_is_delivered_on_shutdown(harness, start_proxy):
    harness.set_scenario(faults=[None], persistent_fault=build_rate_limit_error(retry_after="60"))
    client = await start_proxy()
    result, _ = await asyncio.gather(client.send_request(limit=100), drain_after_delay(harness))
    assert not result.is_complete
    assert result.output_tokens == 100


@streaming_only
async def test_interrupted_stream_is_resumed_while_draining(harness, start_proxy):
    harness.set_scenario(faults=[StreamFault("reset", after_tokens=50)], token_interval_s=0.06)
    client = await start_proxy()
    result, _ = await asyncio.gather(client.send_request(), drain_after_delay(harness))
    assert result.text == RESPONSE_TEXT


@streaming_only
async def test_stream_that_exceeds_drain_timeout_ends_in_error(harness, start_proxy):
    harness.set_scenario(token_interval_s=1)
    client = await start_proxy()
    drain = drain_after_delay(harness, delay_s=2, timeout_s=5)
    error, _ = await asyncio.gather(expect_sdk_error(client.send_request()), drain)
    assert "shutting down" in error.message


@pytest.mark.real_time
async def test_sigterm_lets_200_open_streams_finish(harness):
    first_frame = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
    last_frames = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n' + DONE_FRAME
    can_finish = asyncio.Event()
    start_events = [asyncio.Event() for _ in range(200)]

    def generate_frames():
        yield first_frame
        while not can_finish.is_set():
            yield 0.2
        yield last_frames

    async def read_stream(start_event):
        url = f"{harness.url}/v1/chat/completions"
        async with harness.http.post(url, json=CHAT_REQUEST | {"stream": True}) as response:
            start_event.set()
            return await response.read()

    harness.set_scenario(persistent_fault=lambda _request: RawResponse(generate_frames()))
    with run_proxy_process("--upstream", harness.provider.url) as process:
        harness.url = process.url
        streams = asyncio.gather(*map(read_stream, start_events))
        await asyncio.gather(*(event.wait() for event in start_events))

        process.terminate()
        while (await harness.request("GET", "/readyz")).status == 200:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert (await harness.request("GET", "/healthz")).status == 200
        assert (await harness.post()).status == 503

        can_finish.set()
        assert await streams == [first_frame + last_frames] * 200
        assert await asyncio.to_thread(process.wait, 20) == 0
