"""The work for a stream is linear in its length, and the memory that it retains counts toward the limits."""

import json

import pytest

from proxy.mock_provider import HttpError, ModelOutput, RawResponse, ToolCall
from tests.support.frames import DONE_FRAME, build_chat_chunk, build_event_frame, parse_events
from tests.support.harness import CHAT_REQUEST
from tests.support.work import count_work

PATHS_BY_API = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
SMALL_BODY_LIMIT = {"limits": {"max_body_mb": 0.2}}
FRAGMENT = "word " * 200
MESSAGES_START = build_event_frame("message_start", message={"id": "m", "role": "assistant", "content": []})
RESPONSES_START = build_event_frame("response.created", response={"id": "r", "output": []})


async def post_stream_request(harness, api="chat", **fields):
    history_field = "input" if api == "responses" else "messages"
    body = {"model": "primary", history_field: CHAT_REQUEST["messages"], "stream": True} | fields
    if api == "messages":
        body["max_tokens"] = 1000
    return await harness.post(body, PATHS_BY_API[api])


def build_call_chunk(finish=None, *, index, call_id, arguments="{}"):
    call = {"index": index, "id": call_id, "type": "function", "function": {"name": "read", "arguments": arguments}}
    return build_chat_chunk(finish, tool_calls=[call])


def build_block_start(index, block_type):
    return build_event_frame("content_block_start", index=index, content_block={"type": block_type, block_type: ""})


def build_item_added(index, item_type):
    item = {"type": item_type, "id": f"item_{index}", "content": [], "summary": []}
    return build_event_frame("response.output_item.added", output_index=index, item=item)


def build_item_delta(subject):
    return build_event_frame(f"response.{subject}.delta", output_index=0, item_id="item_0", delta=FRAGMENT)


@pytest.mark.parametrize(
    "build_frame",
    [
        lambda index: build_call_chunk(index=index, call_id=f"call_{index}"),
        lambda index: build_call_chunk(index=0, call_id=f"call_{index}"),
        lambda index: build_call_chunk("tool_calls", index=index, call_id=f"call_{index}"),
    ],
    ids=["distinct_indexes", "repeated_index", "finish_reason_after_each_call"],
)
async def test_work_is_linear_in_tool_call_count(harness, build_frame):
    await harness.start_proxy()
    line_counts = []
    for call_count in (100, 1000):
        frames = b"".join(map(build_frame, range(call_count))) + build_chat_chunk("tool_calls") + DONE_FRAME
        harness.set_scenario(faults=[RawResponse([frames])])
        with count_work() as work:
            response = await post_stream_request(harness)
        line_counts.append(work.line_count)
        assert response.data.count(b'"call_') == call_count
    assert line_counts[1] < 11 * line_counts[0]


async def test_work_does_not_depend_on_tool_alias_count(harness):
    error = HttpError(400, "Invalid 'tools[0].function.name': string does not match pattern '^[a-zA-Z0-9_-]+$'.")

    def call_first_tool(request):
        alias = request.body["tools"][0]["function"]["name"]
        return ModelOutput(tool_calls=(ToolCall(alias, json.dumps({"text": "word " * 500})),))

    scenario = harness.set_scenario(call_first_tool, faults=[error])
    await harness.start_proxy()
    line_counts = []
    for tool_count in (1, 1, 100):
        tools = [{"type": "function", "function": {"name": f"server.tool_{index}"}} for index in range(tool_count)]
        with count_work() as work:
            response = await post_stream_request(harness, tools=tools)
        line_counts.append(work.line_count)
        assert b'"server.tool_0"' in response.data
    assert len(scenario.requests) == 4
    assert line_counts[2] < 1.5 * line_counts[1]


async def test_repeated_finish_reason_does_not_recheck_whole_text(harness, monkeypatch):
    checked_responses = []
    monkeypatch.setattr("proxy.splice.assembler.find_defect", lambda response, *_: checked_responses.append(response))
    harness.set_scenario(faults=[RawResponse([build_chat_chunk("stop", content="a") * 500 + DONE_FRAME])])
    await harness.start_proxy()
    response = await post_stream_request(harness)
    assert len(parse_events(response.data)) == 500
    assert len(checked_responses) < 20


@pytest.mark.parametrize(
    ("api", "upstream_api", "frames"),
    [
        ("chat", "chat", [build_chat_chunk(content=FRAGMENT)] * 500),
        ("chat", "chat", [build_chat_chunk(reasoning_content=FRAGMENT)] * 500),
        ("chat", "chat", [build_call_chunk(index=0, call_id="call_0", arguments=FRAGMENT)] * 500),
        ("chat", "chat", [build_chat_chunk(reasoning_details=[{"index": index}]) for index in range(2000)]),
        ("messages", "chat", [build_chat_chunk(content=FRAGMENT)] * 500),
        ("responses", "chat", [build_chat_chunk(content=FRAGMENT)] * 500),
        ("responses", "chat", [build_chat_chunk(content="Hi"), *[build_chat_chunk(reasoning=FRAGMENT)] * 500]),
        (
            "responses",
            "responses",
            [
                RESPONSES_START,
                build_item_added(0, "reasoning"),
                build_event_frame("response.content_part.added", output_index=0, part={"type": "reasoning_text"}),
                *[build_item_delta("reasoning_text")] * 500,
            ],
        ),
        (
            "messages",
            "messages",
            [
                MESSAGES_START,
                *(
                    build_block_start(index, "thinking")
                    + build_event_frame("content_block_delta", index=index, delta={"thinking": "a"})
                    for index in range(2000)
                ),
            ],
        ),
    ],
    ids=[
        "text",
        "reasoning",
        "unbuffered_arguments",
        "list_entries",
        "text_translated_to_messages",
        "text_translated_to_responses",
        "translated_reasoning",
        "responses_reasoning",
        "messages_blocks",
    ],
)
async def test_stream_that_retains_more_than_limit_ends_in_error(harness, api, upstream_api, frames):
    harness.set_scenario(faults=[RawResponse(frames)])
    await harness.start_proxy(
        server=SMALL_BODY_LIMIT, upstream={"apis": [upstream_api]}, stream={"hold_tool_calls": False}
    )
    response = await post_stream_request(harness, api)
    assert b"server.limits.max_body_mb" in response.data
    assert len(harness.provider.requests) == 1
    assert harness.proxy.in_flight.available_bytes == harness.proxy.in_flight.limits.max_buffered_bytes
