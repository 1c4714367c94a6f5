"""These tests cover requests whose images exceed a provider's limit on size, dimensions or count."""

from unittest.mock import Mock

import pytest
from PIL import ImageOps

from proxy.mock_provider import HttpError
from tests.support.harness import buffered_only, each_api_once, expect_sdk_error, parametrize_apis
from tests.support.images import decode_image, encode_image, generate_noise_bitmap
from tests.support.sdk_clients import TASK_PROMPT

MAX_IMAGE_BYTES = 40_000


def build_noise_part(client, **bitmap_options):
    return client.build_image_part(*encode_image(generate_noise_bitmap(**bitmap_options)))


def get_sent_images(request):
    return [*turn.images for turn in request.turns]


@each_api_once
async def test_each_distinct_image_in_messages_and_tool_results_is_shrunk_once(harness, start_proxy, monkeypatch):
    # The proxy calls `exif_transpose` once for each image that it re-encodes.
    exif_transpose = Mock(wraps=ImageOps.exif_transpose)
    monkeypatch.setattr(ImageOps, "exif_transpose", exif_transpose)
    scenario = harness.set_scenario(max_image_bytes=MAX_IMAGE_BYTES)
    client = await start_proxy()
    small_part = build_noise_part(client, size=(20, 20))
    large_part = build_noise_part(client)
    history = [client.build_user_message([small_part, large_part]), *client.build_tool_exchange({"look": [large_part]})]
    await client.send_request(history)
    history += client.build_tool_exchange({"again": [build_noise_part(client, seed=1)]})
    await client.send_request(history)
    original_images, shrunk_images, next_turn_images = map(get_sent_images, scenario.requests)
    assert shrunk_images[0] == original_images[0]
    assert next_turn_images[:3] == shrunk_images
    assert len(next_turn_images) == 4
    assert exif_transpose.call_count == 2
    assert client.get_recovery_header("attempts") == "1"
    assert client.get_recovery_header("actions") == "shrink_media"


@buffered_only
async def test_image_is_resized_to_reported_pixel_limit(harness, start_proxy):
    error = HttpError(400, "At least one of the image dimensions exceed max allowed size: 120 pixels")
    scenario = harness.set_scenario(faults=[error])
    client = await start_proxy()
    await client.send_request([client.build_user_message([build_noise_part(client)])])
    [image] = get_sent_images(scenario.requests[1])
    assert decode_image(image).size == (120, 80)


@buffered_only
async def test_image_count_limit_removes_oldest_images_but_none_in_last_message(harness, start_proxy):
    scenario = harness.set_scenario(faults=[HttpError(400, "This model supports at most 2 images per prompt.")])
    client = await start_proxy()
    images = [encode_image(generate_noise_bitmap((8, 8), seed=seed)) for seed in range(4)]
    parts = [client.build_image_part(*image) for image in images]
    history = [client.build_user_message(TASK_PROMPT)]
    for index, part in enumerate(parts):
        history += client.build_tool_exchange({f"look{index}": [part]})
    await client.send_request(history)
    await client.send_request([client.build_user_message(parts)])
    assert get_sent_images(scenario.requests[1]) == [image.base64 for image in images[2:]]
    assert len(get_sent_images(scenario.requests[2])) == 4


@buffered_only
async def test_images_in_oversized_body_are_shrunk_identically_on_next_request(harness, start_proxy):
    def reject_large_body(request):
        return HttpError(413, "Too big.") if len(request.raw_body) > 250_000 else None

    scenario = harness.set_scenario(persistent_fault=reject_large_body)
    client = await start_proxy()
    history = [client.build_user_message([build_noise_part(client, seed=seed) for seed in range(2)])]
    for _ in range(2):
        await client.send_request(history)
    assert [request.was_accepted for request in scenario.requests] == [False, True, True]
    assert len(get_sent_images(scenario.requests[1])) == 2
    assert scenario.requests[2].raw_body == scenario.requests[1].raw_body


@buffered_only
@pytest.mark.parametrize(
    ("base64_length", "max_megapixels"), [(100_000, 100), (None, 0.01)], ids=["truncated", "too_many_pixels"]
)
async def test_undecodable_image_returns_provider_error(harness, start_proxy, base64_length, max_megapixels):
    scenario = harness.set_scenario(max_image_bytes=MAX_IMAGE_BYTES)
    client = await start_proxy(server={"limits": {"max_megapixels": max_megapixels}})
    image = encode_image(generate_noise_bitmap())
    part = client.build_image_part(image.media_type, image.base64[:base64_length])
    await expect_sdk_error(client.send_request([client.build_user_message([part])]))
    assert len(scenario.requests) == 1
    assert client.response_body == scenario.requests[0].response_body


@parametrize_apis("chat")
@buffered_only
async def test_old_attachment_that_cannot_be_shrunk_is_replaced_with_marker(harness, start_proxy):
    error = HttpError(400, f"The file exceeds the maximum of {MAX_IMAGE_BYTES} bytes.")
    scenario = harness.set_scenario(faults=[error])
    client = await start_proxy()
    file_part = {"type": "file", "file": {"file_data": "A" * 2 * MAX_IMAGE_BYTES}}
    history = [client.build_user_message([file_part])]
    history += [client.build_assistant_message("Read."), client.build_user_message("And?")]
    await client.send_request(history)
    assert scenario.requests[1].turns[1].text == "[attachment removed to save space]"


@buffered_only
@pytest.mark.parametrize(
    "error",
    [HttpError(413, "Too big."), HttpError(400, "Image dimensions exceed the max for many-image requests: 100 pixels")],
    ids=["body_size", "dimensions"],
)
async def test_limit_for_many_images_is_not_applied_to_single_image(harness, start_proxy, error):
    scenario = harness.set_scenario(faults=[error])
    client = await start_proxy()
    parts = [build_noise_part(client, seed=seed) for seed in range(3)]
    await client.send_request([client.build_user_message(parts)])
    await client.send_request([client.build_user_message(parts[:1])])
    assert scenario.requests[1].raw_body != client.request_bodies[0]
    assert scenario.requests[2].raw_body == client.request_bodies[1]
