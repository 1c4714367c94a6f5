"""The worker thread that shrinks a request's images stops when the request ends."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import ImageOps

from tests.support.images import encode_image, generate_noise_bitmap


@pytest.mark.real_time
async def test_client_disconnect_stops_shrinking_after_current_image(harness, monkeypatch):
    image_pool = ThreadPoolExecutor(max_workers=1)
    monkeypatch.setattr("proxy.core.offload._IMAGE_POOL", image_pool)
    decoded_bitmaps = []
    has_started = threading.Event()
    has_request_ended = threading.Event()

    def block_until_request_ends(bitmap, **_options):
        decoded_bitmaps.append(bitmap)
        has_started.set()
        has_request_ended.wait(20)

    # The proxy calls `exif_transpose` once for each image that it re-encodes.
    monkeypatch.setattr(ImageOps, "exif_transpose", block_until_request_ends)
    harness.set_scenario(max_image_bytes=40_000)
    proxy = await harness.start_proxy()
    client = harness.create_client()
    parts = [client.build_image_part(*encode_image(generate_noise_bitmap(seed=seed))) for seed in range(4)]
    request_task = asyncio.create_task(client.send_request([client.build_user_message(parts)]))
    await asyncio.to_thread(has_started.wait, 20)
    request_task.cancel()
    await proxy.in_flight.drain(20)  # This returns once the proxy has handled the disconnect.
    has_request_ended.set()
    await asyncio.to_thread(image_pool.shutdown)
    assert len(decoded_bitmaps) == 1
