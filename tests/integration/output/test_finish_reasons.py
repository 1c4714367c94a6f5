"""The proxy distinguishes complete responses, interrupted streams and permanent errors by how they end."""

import json

import pytest

from proxy.mock_provider import HttpError, RawResponse, StreamFault
from tests.integration.output.frames import (
    CHAT_PATH,
    FIRST_CHAT_CHUNKS,
    MESSAGES_PATH,
    RESPONSE_CREATED,
    RESPONSES_PATH,
    STREAM_REQUEST,
    build_block,
    build_message_end,
    build_message_start,
    join_chat_text,
    relay_streams,
)
from tests.support.frames import DONE_FRAME, build_chat_chunk, build_event_frame, parse_events
from tests.support.harness import (
    RESPONSE_TEXT,
    buffered_only,
    expect_sdk_error,
    get_request_intervals,
    parametrize_apis,
    streaming_only,
)
from tests.support.timing import MAX_RETRY_INTERVAL_S

FALLBACK_SETTINGS = {"fallback": "backup"}
USAGE_CHUNK = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}\n\n'
MALFORMED_CHUNK = b'data: {"choices": [{"delta": {"content": \n\n'
ROLE_CHUNK = build_chat_chunk(role="assistant")
MESSAGE_STOP = build_event_frame("message_stop")
TOOL_USE_BLOCK = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {}}
RESUMPTION_DETAILS = {"resumption": {"type": "available", "token": "token-1"}}
PERMANENT_ERROR_CODES = """
    bio_policy cyber_policy misalignment_policy_violation data_residency_mismatch invalid_prompt image_too_small
    image_parse_error unsupported_image_media_type empty_image_file failed_to_download_image
""".split()


def build_tool_call_chunk(arguments):
    return build_chat_chunk(tool_calls=[{"index": 0, "id": "x", "function": {"name": "write", "arguments": arguments}}])


def build_arguments_delta(partial_json):
    return {"type": "input_json_delta", "partial_json": partial_json}


def build_json_chunks(body):
    return [json.dumps(body).encode()]


COMPLETE_RESPONSES = {
    "no_finish_reason_with_usage_and_done": (CHAT_PATH, [FIRST_CHAT_CHUNKS, USAGE_CHUNK, DONE_FRAME]),
    "no_finish_reason_with_done": (CHAT_PATH, [FIRST_CHAT_CHUNKS, DONE_FRAME]),
    "no_finish_reason_with_tool_call_and_usage": (
        CHAT_PATH,
        [ROLE_CHUNK, build_tool_call_chunk('{"a": 1}'), USAGE_CHUNK],
    ),
    "no_stop_reason_with_message_stop": (
        MESSAGES_PATH,
        [build_message_start(), *build_block(0, TOOL_USE_BLOCK, build_arguments_delta("{}")), MESSAGE_STOP],
    ),
    "all_content_in_message_start": (
        MESSAGES_PATH,
        [build_message_start(content=[TOOL_USE_BLOCK], stop_reason="tool_use"), MESSAGE_STOP],
    ),
    "provider_side_fallback": (
        MESSAGES_PATH,
        [
            build_message_start(),
            *build_block(0, TOOL_USE_BLOCK, build_arguments_delta('{"path": "/et'), incomplete=True),
            *build_block(0, {"type": "fallback"}),
            *build_block(1, TOOL_USE_BLOCK, build_arguments_delta('{"path": "main.c"}')),
            *build_message_end("tool_use"),
        ],
    ),
    "streamed_resumption_token": (
        MESSAGES_PATH,
        [
            build_message_start(),
            *build_block(0, TOOL_USE_BLOCK, build_arguments_delta('{"pa')),
            *build_message_end("max_tokens", stop_details=RESUMPTION_DETAILS),
        ],
    ),
    "buffered_resumption_token": (
        MESSAGES_PATH,
        build_json_chunks(
            {
                "content": [{"type": "text", "text": "So"}],
                "stop_reason": "max_tokens",
                "stop_details": RESUMPTION_DETAILS,
            }
        ),
    ),
    "content_filter_without_message": (
        CHAT_PATH,
        build_json_chunks({"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    ),
    "unknown_fields_and_events": (
        RESPONSES_PATH,
        [
            RESPONSE_CREATED,
            build_event_frame("response.output_item.added", output_index=0, item={"type": "hologram_call", "id": "h"}),
            build_event_frame("response.hologram_call.delta", output_index=0, delta={"voxels": 3}),
            build_event_frame("response.weather", sunny=True),
            build_event_frame("response.completed", response={"output": [{"type": "hologram_call", "content": 7}]}),
        ],
    ),
}


@pytest.mark.parametrize("name", COMPLETE_RESPONSES)
async def test_complete_response_passes_through_unchanged(harness, name):
    path, frames = COMPLETE_RESPONSES[name]
    harness.set_scenario(persistent_fault=RawResponse(frames))
    await harness.start_proxy(model=FALLBACK_SETTINGS)
    response = await harness.post(STREAM_REQUEST, path)
    assert response.data == b"".join(frames)
    assert harness.requested_models == ["primary"]
    assert response.headers["x-recovery-outcome"] == "clean"


@parametrize_apis("chat")
@streaming_only
@pytest.mark.parametrize(
    "frames",
    [
        pytest.param([FIRST_CHAT_CHUNKS], id="no_terminal_frame"),
        pytest.param([USAGE_CHUNK, FIRST_CHAT_CHUNKS], id="usage_before_text"),
        pytest.param([ROLE_CHUNK, build_tool_call_chunk('{"a": '), USAGE_CHUNK, DONE_FRAME], id="partial_tool_call"),
    ],
)
async def test_stream_without_finish_reason_or_valid_end_is_recovered(harness, start_proxy, frames):
    harness.set_scenario(faults=[RawResponse(frames)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT


@parametrize_apis("chat")
@streaming_only
async def test_missing_finish_reason_is_interruption_if_model_sent_one_before(harness, start_proxy):
    harness.set_scenario(faults=[None, RawResponse([FIRST_CHAT_CHUNKS, DONE_FRAME])])
    client = await start_proxy()
    for _ in range(2):
        result = await client.send_request()
        assert result.text == RESPONSE_TEXT


async def test_model_that_stops_sending_finish_reasons_costs_one_extra_attempt(harness):
    scenario = harness.set_scenario(faults=[None], persistent_fault=RawResponse([FIRST_CHAT_CHUNKS, DONE_FRAME]))
    await harness.start_proxy()
    _, second, third = [await harness.post(STREAM_REQUEST) for _ in range(3)]
    assert b'"error"' not in second.data
    assert third.data == FIRST_CHAT_CHUNKS + DONE_FRAME
    assert len(scenario.requests) == 4


async def test_frame_malformed_in_every_response_interrupts_only_first_stream(harness):
    frames = [
        FIRST_CHAT_CHUNKS,
        MALFORMED_CHUNK,
        build_chat_chunk(content="wörd2."),
        build_chat_chunk("stop"),
        DONE_FRAME,
    ]
    scenario = harness.set_scenario(persistent_fault=RawResponse(frames))
    await harness.start_proxy()
    first, second = [await harness.post(STREAM_REQUEST) for _ in range(2)]
    first_chunks = parse_events(first.data.replace(MALFORMED_CHUNK, b""))
    assert join_chat_text(first_chunks) == "wörd0 wörd1 wörd2."
    assert first_chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert second.data == b"".join(frames)
    assert len(scenario.requests) == 3


@parametrize_apis("chat")
@streaming_only
@pytest.mark.parametrize(
    "empty_frame",
    [b'data: {"choices": []}\n\n', build_chat_chunk(content=""), b": ping\n\n"],
    ids=["no_choices", "empty_content", "comment"],
)
async def test_empty_frames_do_not_reset_idle_timeout(harness, start_proxy, empty_frame):
    idle_timeout_s = 60
    scenario = harness.set_scenario(faults=[RawResponse([FIRST_CHAT_CHUNKS, *[empty_frame, 5.0] * 200])])
    client = await start_proxy(timeout={"idle_s": idle_timeout_s})
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert sum(get_request_intervals(scenario)) < idle_timeout_s + MAX_RETRY_INTERVAL_S


async def test_pings_during_hosted_tool_call_reset_idle_timeout(harness):
    hosted_tool_block = {"type": "server_tool_use", "id": "s", "name": "code_execution"}
    frames = [
        build_message_start(),
        *build_block(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": "Running it."}),
        *build_block(1, hosted_tool_block, build_arguments_delta("{}")),
        *[build_event_frame("ping"), 20.0] * 40,
        *build_message_end("end_turn"),
    ]
    body = await relay_streams(harness, MESSAGES_PATH, frames)
    assert parse_events(body)[-1]["type"] == "message_stop"
    assert len(harness.provider.requests) == 1


async def test_error_event_after_response_failed_reaches_client(harness):
    failed_frame = build_event_frame("response.failed", response={"status": "failed", "error": None})
    error = {"type": "invalid_request_error", "code": "content_policy_violation", "message": "Blocked."}
    frames = [RESPONSE_CREATED, failed_frame, 0.2, build_event_frame("error", error=error)]
    harness.set_scenario(persistent_fault=RawResponse(frames))
    await harness.start_proxy(model=FALLBACK_SETTINGS)
    response = await harness.post(STREAM_REQUEST, RESPONSES_PATH)
    last_event = parse_events(response.data)[-1]
    assert last_event["response"]["error"]["code"] == "content_policy_violation"
    assert harness.requested_models == ["primary"]


@parametrize_apis("responses")
@streaming_only
async def test_response_failed_without_error_is_retried(harness, start_proxy):
    failed_frame = build_event_frame("response.failed", response={"status": "failed"})
    harness.set_scenario(faults=[RawResponse([RESPONSE_CREATED, failed_frame, 999.0])])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT


@parametrize_apis("responses")
@streaming_only
@pytest.mark.parametrize("code", PERMANENT_ERROR_CODES)
async def test_error_code_caused_by_request_is_not_retried(harness, start_proxy, code):
    harness.set_scenario(
        persistent_fault=StreamFault(
            "error", after_tokens=0, error=HttpError(400, "The response could not be made.", code)
        )
    )
    client = await start_proxy(model=FALLBACK_SETTINGS)
    error = await expect_sdk_error(client.send_request())
    assert error.code == code
    assert harness.requested_models == ["primary"]


@buffered_only
@pytest.mark.parametrize(
    ("api", "tool_type"),
    [
        ("messages", "wait_20261101"),
        ("messages", "advisor_20260301"),
        ("responses", "clock"),
        ("responses", "video_read"),
    ],
)
async def test_hosted_tool_without_side_effects_allows_retry(harness, start_proxy, tool_type):
    harness.set_scenario(faults=[HttpError(500)])
    client = await start_proxy()
    result = await client.send_request(tools=[{"type": tool_type}])
    assert result.text == RESPONSE_TEXT
