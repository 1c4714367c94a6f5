"""TCP clients and servers, for HTTP messages that a library would reject or normalize."""

import asyncio

from yarl import URL

CHAT_POST_PREFIX = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"


async def send_raw_request(harness, request):
    """Send the bytes `request` to the proxy, and return all bytes received until it closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(harness.url).port)
    writer.write(request)
    try:
        return await reader.read()
    except ConnectionResetError:
        return b""
    finally:
        writer.close()


def parse_status(response):
    """Return the status code in the bytes `response`, or None if `response` is empty."""
    return int(response.split(b" ", 2)[1]) if response else None


async def start_tcp_server(harness, handle_connection):
    """Serve `handle_connection(reader, writer)` on loopback until `harness` exits, and return "host:port"."""

    def abort_connection(writer):
        writer.transport.abort()

    async def accept_connection(reader, writer):
        # The callback also keeps `writer` alive, because garbage collection would close the connection.
        harness.callback(abort_connection, writer)
        await handle_connection(reader, writer)

    server = await asyncio.start_server(accept_connection, "127.0.0.1", 0)
    harness.callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
