"""Faults that simulate a provider outage. They apply to any request, and never contact the upstream."""

import asyncio
from typing import Never

import httpx

from proxy.faults.context import FaultContext
from proxy.faults.errors import InjectedError

RATE_LIMIT = InjectedError(
    429, "rate_limit_exceeded", "Rate limit reached for requests. Try again in 1s.", retry_after_s=1
)
OVERLOADED = InjectedError(503, "server_overloaded", "The model is overloaded.", messages_api_status=529)
SERVER_ERROR = InjectedError(500, "server_error", "The server had an error. Please try again.")
QUOTA = InjectedError(429, "insufficient_quota", "Your credit balance is too low.", messages_api_status=402)


async def refuse_connection(context: FaultContext) -> Never:
    context.was_injected = True
    raise httpx.ConnectError("connection failed") from ConnectionRefusedError()


async def wait_forever(context: FaultContext) -> Never:
    """Block until a timeout, a winning hedged attempt or a client disconnect cancels the attempt."""
    context.was_injected = True
    unresolved_future: asyncio.Future[Never] = asyncio.get_running_loop().create_future()
    await unresolved_future
