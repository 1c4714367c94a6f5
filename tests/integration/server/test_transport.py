"""These tests check the bytes that the proxy sends to an upstream, and when it reuses a connection."""

import asyncio
import base64
from contextlib import suppress

import pytest

from proxy.core.errors import StartupError
from tests.integration.server.raw_http import start_tcp_server

OK_RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


class ScriptedServer:
    """A TCP server that sends the next of `responses` after each request head, and reads no request body.

    A response is bytes, or a list of byte chunks that are sent one second apart.
    """

    def __init__(self, responses):
        self.address = None  # "host:port", once the server is listening.
        self.request_heads = []
        self.connection_numbers = []  # The 1-based connection number of each request.
        self.connection_count = 0
        self._responses = list(responses)

    async def handle_connection(self, reader, writer):
        self.connection_count += 1
        connection_number = self.connection_count
        with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
            while self._responses:
                self.request_heads.append(await reader.readuntil(b"\r\n\r\n"))
                self.connection_numbers.append(connection_number)
                await self._send_response(self._responses.pop(0), writer)
        writer.close()

    async def _send_response(self, response, writer):
        first_chunk, *later_chunks = response if isinstance(response, list) else [response]
        writer.write(first_chunk)
        for chunk in later_chunks:
            await asyncio.sleep(1)
            writer.write(chunk)


async def start_with_scripted_upstream(harness, *responses):
    """Start a `ScriptedServer` and a proxy in front of it, and return the server."""
    upstream = ScriptedServer(responses)
    upstream.address = await start_tcp_server(harness, upstream.handle_connection)
    await harness.start_proxy(upstream={"base_url": f"http://{upstream.address}/v1"})
    return upstream


@pytest.fixture
def _proxy_loopback(monkeypatch):
    """Send loopback requests through the outbound proxy, which they otherwise bypass."""
    monkeypatch.setattr("proxy.upstream.http.client.is_loopback", lambda host: False)
    monkeypatch.setenv("no_proxy", "")


@pytest.mark.parametrize(
    ("method", "framing_headers"),
    [("GET", []), ("POST", [b"content-length: 0", b"connection: close"])],
    ids=["get", "post"],
)
async def test_only_host_via_and_framing_headers_are_added(harness, method, framing_headers):
    upstream = await start_with_scripted_upstream(harness, OK_RESPONSE)
    automatic_headers = ["user-agent", "accept", "accept-encoding", "content-type"]
    await harness.request(method, "/v1/batches/1/cancel?a=%20b", skip_auto_headers=automatic_headers)
    request_line, *headers = upstream.request_heads[0].strip().split(b"\r\n")
    assert request_line == f"{method} /v1/batches/1/cancel?a=%20b HTTP/1.1".encode()
    headers_without_via = [header for header in headers if not header.startswith(b"via: ")]
    assert sorted(headers_without_via) == sorted([b"host: " + upstream.address.encode(), *framing_headers])


async def test_repeated_and_non_ascii_headers_are_forwarded_unchanged(harness):
    upstream = await start_with_scripted_upstream(harness, b"HTTP/1.1 204 No Content\r\nx-two: a\r\nx-two: b\r\n\r\n")
    response = await harness.request("GET", "/v1/models", headers=[("x-two", "é"), ("x-two", "b")])
    assert "x-two: é\r\nx-two: b\r\n".encode() in upstream.request_heads[0]
    assert response.headers.getall("x-two") == ["a", "b"]


async def test_interim_responses_are_skipped_and_connection_is_reused(harness):
    interim_responses = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n"
    upstream = await start_with_scripted_upstream(harness, interim_responses + OK_RESPONSE, OK_RESPONSE)
    for _ in range(2):
        assert (await harness.request("GET", "/v1/models")).data == b"{}"
    assert upstream.connection_count == 1


async def test_response_without_content_length_is_read_until_close(harness):
    await start_with_scripted_upstream(harness, b"HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\n\r\nall of it")
    assert (await harness.request("GET", "/v1/files/1/content")).data == b"all of it"


@pytest.mark.parametrize("body_bytes", [900_000, 30 << 20], ids=["single_write", "chunked_writes"])
async def test_error_sent_before_request_body_is_read_reaches_client(harness, body_bytes):
    request_heads = []

    async def reject_without_reading_body(reader, writer):
        request_heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.transport.pause_reading()
        writer.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 2\r\n\r\nNo")

    address = await start_tcp_server(harness, reject_without_reading_body)
    await harness.start_proxy(upstream={"base_url": f"http://{address}"})
    response = await harness.post(b"x" * body_bytes, "/v1/moderations")
    assert response.status == 403
    assert response.data == b"No"
    assert len(request_heads) == 1


async def test_connection_with_partly_read_response_is_not_reused(harness):
    upstream = await start_with_scripted_upstream(
        harness, b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", OK_RESPONSE
    )
    async with harness.http.get(f"{harness.url}/v1/files/1/content") as response:
        assert await response.content.readany() == b"half"
        response.close()
    await asyncio.sleep(1)
    assert (await harness.request("GET", "/v1/models")).data == b"{}"
    assert upstream.connection_numbers == [1, 2]


async def test_unsolicited_response_on_idle_connection_is_discarded(harness):
    unsolicited_response = b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 4\r\n\r\nidle"
    upstream = await start_with_scripted_upstream(harness, [OK_RESPONSE, unsolicited_response], OK_RESPONSE)
    await harness.request("GET", "/v1/models")
    await asyncio.sleep(5)
    response = await harness.request("GET", "/v1/models")
    assert response.data == b"{}"
    assert response.headers["x-recovery-outcome"] == "clean"
    assert upstream.connection_numbers == [1, 2]


async def test_malformed_chunk_is_network_failure(harness):
    response_start = b"HTTP/1.1 500 Oops\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n"
    await start_with_scripted_upstream(harness, [response_start, b"no size\r\n"], OK_RESPONSE)
    response = await harness.request("GET", "/v1/models")
    assert response.data == b"{}"
    assert response.headers["x-recovery-causes"] == "network"


@pytest.mark.usefixtures("_proxy_loopback")
async def test_http_proxy_receives_absolute_url(harness, monkeypatch):
    outbound_proxy = ScriptedServer([OK_RESPONSE])
    address = await start_tcp_server(harness, outbound_proxy.handle_connection)
    monkeypatch.setenv("http_proxy", f"http://user:pass@{address}")
    await harness.start_proxy(upstream={"base_url": "http://127.0.0.1:9/v1"})
    assert (await harness.request("GET", "/v1/models")).data == b"{}"
    head = outbound_proxy.request_heads[0]
    assert head.startswith(b"GET http://127.0.0.1:9/v1/models HTTP/1.1\r\nhost: 127.0.0.1:9\r\n")
    assert head.lower().count(b"proxy-authorization: basic dxnlcjpwyxnz\r\n") == 1


@pytest.mark.usefixtures("_proxy_loopback")
async def test_https_proxy_receives_connect_without_api_key(harness, monkeypatch):
    outbound_proxy = ScriptedServer([b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n"])
    address = await start_tcp_server(harness, outbound_proxy.handle_connection)
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://user:pass@{address}")
    await harness.start_proxy(upstream={"base_url": "https://127.0.0.1:9/v1"}, retry={"max_retries": 0})
    response = await harness.post(headers={"authorization": "Bearer sk-client"})
    assert response.status == 502
    head = outbound_proxy.request_heads[0]
    assert head.startswith(b"CONNECT 127.0.0.1:9 ")
    assert base64.b64encode(b"user:pass") in head
    assert b"sk-client" not in head


@pytest.mark.usefixtures("_proxy_loopback")
async def test_socks_proxy_fails_startup(harness, monkeypatch):
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:9")
    with pytest.raises(StartupError, match="must be an http"):
        await harness.start_proxy(upstream={"base_url": "https://127.0.0.1:9/v1"})
