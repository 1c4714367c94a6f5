"""Fixtures for the tests of the admin endpoints."""

import asyncio

import pytest

from tests.integration.observability.helpers import send_chat_request


@pytest.fixture
async def start_background_request(harness):
    """Return a function that starts a request with the body `fields`, and then sleeps for `sleep_s`."""
    tasks = []

    async def start_request(sleep_s, **fields):
        # A distinct `user` prevents the proxy from treating the request as a repeat of an earlier one.
        tasks.append(asyncio.create_task(send_chat_request(harness, user=str(len(tasks)), **fields)))
        await asyncio.sleep(sleep_s)

    yield start_request
    for task in tasks:
        task.cancel()
