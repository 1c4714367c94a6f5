"""This module supports tests that open thousands of connections."""

import resource
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def serve_upstream(handler):
    """Yield the base URL of a low-level loopback server that passes every request to `handler`."""
    server = web.Server(handler, handler_cancellation=True, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        _, port = runner.addresses[0]
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        await runner.cleanup()


def raise_file_limit():
    """Raise the open file limit to its hard limit, because this process holds both ends of every connection."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
