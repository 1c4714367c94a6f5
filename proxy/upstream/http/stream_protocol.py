"""Process the chunks of a response body in the socket's callback.

Waking a task for each chunk costs a fifth of a stream's CPU time. `StreamProtocol` avoids that by temporarily wrapping
aiohttp's protocol. aiohttp still receives every event and parses every byte.
"""

import asyncio
from collections.abc import Callable
from typing import cast

from aiohttp import StreamReader


class StreamProtocol(asyncio.Protocol):
    """Passes each body chunk to `on_chunk`, and detaches at the end of the body, on any error, or on a False result."""

    def __init__(self, transport: asyncio.Transport, content: StreamReader, on_chunk: Callable[[bytes], bool]) -> None:
        self._transport = transport
        self._content = content
        self._on_chunk = on_chunk
        self._wrapped_protocol = cast("asyncio.Protocol", transport.get_protocol())
        self._detached: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run_until_detached(self) -> None:
        """Attach to the transport and wait until detached. An exception from `on_chunk` is raised here."""
        self._transport.set_protocol(self)
        try:
            self._dispatch_chunks()
            await self._detached
        finally:
            self._detach()

    def data_received(self, data: bytes) -> None:
        self._wrapped_protocol.data_received(data)
        self._dispatch_chunks()

    def eof_received(self) -> bool | None:
        self._detach()
        return self._wrapped_protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._detach()
        self._wrapped_protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._wrapped_protocol.pause_writing()

    def resume_writing(self) -> None:
        self._wrapped_protocol.resume_writing()

    def _dispatch_chunks(self) -> None:
        """Pass all parsed body data to `on_chunk`, and detach unless more data is expected from the socket."""
        content = self._content
        try:
            # A read can make aiohttp parse more of its buffer, so read until `total_bytes` stops growing.
            while not (self._detached.done() or content.exception()):
                previous_total_bytes = content.total_bytes
                chunk = content.read_nowait()
                if chunk and not self._on_chunk(chunk):
                    break
                if content.total_bytes == previous_total_bytes and not content.exception():
                    if content.is_eof():
                        break
                    return
        except Exception as error:  # noqa: BLE001 - `run_until_detached` raises it
            self._detached.set_exception(error)
        self._detach()

    def _detach(self) -> None:
        # After the end of the body, the connection may already serve another request with another protocol.
        if not self._transport.is_closing() and self._transport.get_protocol() is self:
            self._transport.set_protocol(self._wrapped_protocol)
        if not self._detached.done():
            self._detached.set_result(None)
