"""The proxy stays within its file descriptor limit."""

import asyncio
from collections import Counter

import aiohttp
import pytest

from tests.support.harness import (
    CHAT_REQUEST,
)

REQUEST_CAPACITY = 10


@pytest.fixture(autouse=True)
def _reduce_request_capacity(monkeypatch):
    """Simulate a low limit. This process has both ends of every socket, so the real limit cannot be lowered."""
    monkeypatch.setattr("proxy.server.acceptor.compute_request_capacity", lambda: REQUEST_CAPACITY)


async def test_requests_above_capacity_are_rejected_and_disconnected(harness):
    harness.set_scenario(latency_s=30)
    await harness.start_proxy()
    responses = await asyncio.gather(*(harness.post() for _ in range(100)))
    assert Counter(response.status for response in responses) == {200: REQUEST_CAPACITY, 503: 100 - REQUEST_CAPACITY}
    rejection = next(response for response in responses if response.status == 503)
    assert rejection.headers["connection"] == "close"
    assert rejection.headers["retry-after"] == "1"
    assert b"open files" in rejection.data
    assert (await harness.post()).status == 200


async def test_idle_connections_are_closed_to_accept_new_clients(harness):
    await harness.start_proxy()
    for _ in range(10 * REQUEST_CAPACITY):
        session = await harness.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)))
        async with session.post(f"{harness.url}/v1/chat/completions", json=CHAT_REQUEST) as response:
            await response.read()
        assert response.status == 200
