"""Measure the proxy's peak memory under loads near its default limits. Each load gets a new proxy process."""

import asyncio
import base64
import io

import aiohttp
import uvloop
from PIL import Image

from benchmarks.support.bodies import MESSAGE_BUILDERS, build_body, build_history
from benchmarks.support.cli import add_selection_option, create_parser, print_progress, print_table
from benchmarks.support.processes import MEGABYTE, read_memory_mb, run_proxy
from proxy.mock_provider import MockProvider, ModelOutput, RawResponse, Scenario, StreamFault
from tests.support.sockets import raise_file_limit

_CHAT = MESSAGE_BUILDERS["chat"]
_STREAM_COUNT = 2000
_LARGE_REQUEST_COUNT = 16
_LARGE_REQUEST_BYTES = 63 * MEGABYTE
_COMPACTED_HISTORY_KB = 40_000
_IMAGE_SIDE_PIXELS = 9950
_LOAD_TIMEOUT_S = 120


class LoadContext:
    """The mock provider and the HTTP session of one load."""

    def __init__(self, provider, session):
        self._provider = provider
        self._session = session

    def set_scenario(self, **fields):
        self._provider.default_scenario = Scenario(ModelOutput("word " * 20), **fields)

    async def post(self, body, expected_action=None):
        """Send `body` and return the open response. Raise an error unless it succeeded through `expected_action`."""
        headers = {"content-type": "application/json"}
        response = await self._session.post(_CHAT.path, data=io.BytesIO(body), headers=headers)
        action = response.headers.get("x-recovery-actions")
        if response.status != 200 or action != expected_action:
            raise RuntimeError(f"expected status 200 and action {expected_action}, got {response.status} and {action}")
        return response


async def send_small_request(context):
    await context.post(build_body("chat", build_history("chat")))


async def open_streams(context):
    """Open all streams at once. The provider stops in the middle of each."""
    context.set_scenario(persistent_fault=StreamFault("stall", after_tokens=10))
    body = build_body("chat", build_history("chat"), stream=True)
    await asyncio.gather(*(context.post(body) for _ in range(_STREAM_COUNT)))


async def send_large_requests(context):
    """Send all requests at once. The provider stops in the middle of each stream, so the proxy keeps every body."""
    first_frame = b'data: {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "word"}}]}\n\n'
    context.set_scenario(persistent_fault=RawResponse([first_frame, _LOAD_TIMEOUT_S]))
    body = build_body("chat", [_CHAT.build_user_message("x" * _LARGE_REQUEST_BYTES)], stream=True)
    await asyncio.gather(*(context.post(body) for _ in range(_LARGE_REQUEST_COUNT)))


async def compact_history(context):
    """Send a history of about twice the context window."""
    body = build_body("chat", build_history("chat", _COMPACTED_HISTORY_KB))
    context.set_scenario(context_window=len(body) // 8)
    await context.post(body, "compact")


async def shrink_image(context):
    image_file = io.BytesIO()
    Image.radial_gradient("L").resize((_IMAGE_SIDE_PIXELS,) * 2).convert("RGB").save(
        image_file, "PNG", compress_level=1
    )
    image_part = _CHAT.build_image_part("image/png", base64.b64encode(image_file.getvalue()).decode())
    context.set_scenario(max_image_bytes=image_file.tell() // 2)
    await context.post(build_body("chat", [_CHAT.build_user_message([image_part])]), "shrink_media")


LOADS = {
    "small": ("One small request", send_small_request),
    "streams": ("2,000 open streams", open_streams),
    "bodies": ("16 concurrent requests of 63 MB", send_large_requests),
    "compaction": ("Compaction of a 40 MB history", compact_history),
    "image": ("Shrinking a 99-megapixel image", shrink_image),
}


async def measure_peak_memory_mb(apply_load):
    async with (
        asyncio.timeout(_LOAD_TIMEOUT_S),
        MockProvider(record_requests=False).serve() as provider,
        run_proxy(provider.url) as proxy,
        aiohttp.ClientSession(proxy.url, connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        await apply_load(LoadContext(provider, session))
        return read_memory_mb(proxy.pid, "VmHWM")


def main():
    parser = create_parser("memory", __doc__)
    add_selection_option(parser, "--loads", LOADS)
    options = parser.parse_args()
    raise_file_limit()
    rows = []
    for name in options.loads:
        title, apply_load = LOADS[name]
        print_progress(title)
        rows.append([title, f"{uvloop.run(measure_peak_memory_mb(apply_load)):,.0f}"])
    print_table(["Load", "Peak resident memory, MB"], rows)


if __name__ == "__main__":
    main()
