"""The proxy handles responses in which real providers deviate from the typical event sequence."""

import json

import pytest

from proxy.mock_provider import ModelOutput, RawResponse, StreamFault
from tests.integration.output.frames import (
    CHAT_PATH,
    MESSAGES_PATH,
    RESPONSE_CREATED,
    RESPONSES_PATH,
    build_block,
    build_block_stop,
    build_message_end,
    build_message_start,
    build_open_block,
    build_tool_call_delta,
    relay_streams,
)
from tests.integration.output.outputs import generate_in_sequence
from tests.support.frames import DONE_FRAME, build_chat_chunk, build_event_frame, parse_events
from tests.support.harness import RESPONSE_TEXT, expect_sdk_error, parametrize_apis, streaming_only

MESSAGE_ITEM = {"type": "message", "id": "msg_0", "role": "assistant", "content": []}
THINKING_BLOCK = {"type": "thinking", "thinking": ""}
THINKING_DELTA = {"type": "thinking_delta", "thinking": "Hm."}
TEXT_BLOCK = {"type": "text", "text": ""}
PARTIAL_TOOL_CALL = build_tool_call_delta('{"text": "ha')

UNSIGNED_REASONING = [
    build_chat_chunk(role="assistant"),
    build_chat_chunk(reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "Hm."}]),
]
SIGNED_REASONING = [
    *UNSIGNED_REASONING,
    build_chat_chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, "signature": "signed"}]),
]


def build_text_delta(text):
    return {"type": "text_delta", "text": text}


async def test_unindexed_items_that_close_together_keep_their_order(harness):
    opened_calls = [{"type": "function_call", "call_id": name, "name": "write", "arguments": ""} for name in "ab"]
    finished_calls = [call | {"arguments": json.dumps({"for": call["call_id"]})} for call in opened_calls]
    frames = [RESPONSE_CREATED]
    for call in opened_calls:
        frames += [build_event_frame("response.output_item.added", item=call), 12.0]
    frames += [build_event_frame("response.output_item.done", item=call) for call in finished_calls]
    frames.append(build_event_frame("response.completed", response={"output": finished_calls}))

    events = parse_events(await relay_streams(harness, RESPONSES_PATH, frames))
    assert "response.in_progress" in [event["type"] for event in events]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == finished_calls
    assert events[-1]["response"]["output"] == finished_calls


@pytest.mark.parametrize("has_part_added_event", [True, False])
async def test_final_output_contains_text_and_citations_of_first_attempt(harness, has_part_added_event):
    part = {"type": "output_text", "text": "", "annotations": []}
    citation = {"type": "url_citation"}
    frames = [RESPONSE_CREATED, build_event_frame("response.output_item.added", item=MESSAGE_ITEM)]
    if has_part_added_event:
        frames.append(build_event_frame("response.content_part.added", item_id="msg_0", part=part))
    frames += [
        build_event_frame("response.output_text.delta", item_id="msg_0", delta="wörd0 "),
        build_event_frame("response.output_text.annotation.added", item_id="msg_0", annotation=citation),
        build_event_frame("response.output_text.delta", item_id="msg_0", delta="wörd1 "),
    ]
    events = parse_events(await relay_streams(harness, RESPONSES_PATH, frames))
    [item] = events[-1]["response"]["output"]
    assert item["content"] == [part | {"text": RESPONSE_TEXT, "annotations": [citation]}]


async def test_overlapping_blocks_are_each_closed_once(harness):
    frames = [
        build_message_start(),
        *build_open_block(0, THINKING_BLOCK, THINKING_DELTA),
        *build_open_block(1, TEXT_BLOCK, build_text_delta("wörd0 ")),
    ]
    events = parse_events(await relay_streams(harness, MESSAGES_PATH, frames))
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1]
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == RESPONSE_TEXT


@pytest.mark.parametrize(
    ("path", "frames"),
    [
        (
            CHAT_PATH,
            [*[b": PROCESSING\n\n", 4.0] * 4, build_chat_chunk("stop", role="assistant", content="Hi"), DONE_FRAME],
        ),
        (CHAT_PATH, [b"\n", 1.0, b'{"choices": [{"message": {"content": "Hi"}}]}']),
        (
            RESPONSES_PATH,
            [
                RESPONSE_CREATED,
                build_event_frame("response.output_item.added", item=MESSAGE_ITEM),
                build_event_frame("response.output_text.delta", item_id="msg_0", delta="Hi"),
                build_event_frame("response.content_part.done", item_id="msg_0"),
                build_event_frame("response.completed", response={"output": []}),
            ],
        ),
    ],
    ids=["comments_before_output", "json_after_blank_line", "missing_field"],
)
async def test_unusual_healthy_response_passes_through_unchanged(harness, path, frames):
    body = await relay_streams(harness, path, frames)
    [request] = harness.provider.requests
    assert body == request.response_body


async def test_hidden_reasoning_may_exceed_first_output_timeout(harness):
    frames = [
        build_message_start(),
        *build_open_block(0, THINKING_BLOCK),
        *[build_event_frame("ping"), 50.0] * 14,
        build_block_stop(0),
        *build_block(1, TEXT_BLOCK, build_text_delta("Hi")),
        *build_message_end("end_turn"),
    ]
    events = parse_events(await relay_streams(harness, MESSAGES_PATH, frames))
    assert events[-1]["type"] == "message_stop"
    assert len(harness.provider.requests) == 1


async def test_pings_after_truncation_do_not_delay_continuation(harness):
    frames = [build_chat_chunk(role="assistant", content="wörd0 "), build_chat_chunk("length")]
    frames += [b": ping\n\n", 5.0] * 100
    await relay_streams(harness, CHAT_PATH, frames)
    first, continuation = harness.provider.requests
    assert continuation.timestamp - first.timestamp == pytest.approx(10, abs=0.1)


async def test_content_filter_inside_tool_call_omits_call_and_is_not_retried(harness):
    frames = [
        build_chat_chunk(role="assistant"),
        build_chat_chunk(content="Well.", tool_calls=PARTIAL_TOOL_CALL),
        build_chat_chunk("content_filter"),
        DONE_FRAME,
    ]
    body = await relay_streams(harness, CHAT_PATH, frames)
    assert b"write" not in body
    assert b"Well." in body
    assert parse_events(body)[-1]["choices"][0]["finish_reason"] == "content_filter"
    assert len(harness.provider.requests) == 1


async def test_filtered_custom_tool_call_is_omitted(harness):
    call = {"type": "custom_tool_call", "input": "rm -rf build/t", "status": "incomplete"}
    upstream_body = {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}, "output": [call]}
    body = await relay_streams(harness, RESPONSES_PATH, [json.dumps(upstream_body).encode()])
    assert json.loads(body) == upstream_body | {"output": []}
    assert len(harness.provider.requests) == 1


async def test_partial_tool_call_after_finish_reason_is_not_delivered(harness):
    frames = [
        build_chat_chunk("tool_calls", role="assistant", content="Hi"),
        build_chat_chunk(tool_calls=PARTIAL_TOOL_CALL),
    ]
    body = await relay_streams(harness, CHAT_PATH, *[frames] * 4)
    assert b"write" not in body
    assert "error" in parse_events(body)[-1]


async def test_empty_continuation_leaves_response_truncated(harness, start_proxy):
    outputs = generate_in_sequence(ModelOutput(RESPONSE_TEXT), ModelOutput())
    harness.set_scenario(outputs, faults=[StreamFault("length", after_tokens=50)])
    client = await start_proxy(output={"escalated_max_tokens": 500})
    result = await client.send_request(limit=500)
    assert result.output_tokens == 50
    assert not result.is_complete


@parametrize_apis("chat")
@streaming_only
async def test_continuation_with_model_refusal_ends_in_error(harness, start_proxy):
    refusal = RawResponse([build_chat_chunk(refusal="I cannot."), build_chat_chunk("stop"), DONE_FRAME])
    scenario = harness.set_scenario(faults=[StreamFault("eof", after_tokens=50), refusal])
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert "refused to continue" in error.message
    assert len(scenario.requests) == 2


@pytest.mark.parametrize(
    ("first_frames", "expected_details"),
    [
        ([*SIGNED_REASONING, build_chat_chunk(content="One two ")], [(0, "Hm."), (0, "signed")]),
        (UNSIGNED_REASONING, [(0, "Hm."), (1, "Hm."), (1, "signed")]),
    ],
    ids=["interrupted_in_text", "interrupted_in_reasoning"],
)
async def test_signed_reasoning_comes_unchanged_from_one_attempt(harness, first_frames, expected_details):
    second_frames = [
        *SIGNED_REASONING,
        build_chat_chunk(content="One two three."),
        build_chat_chunk("stop"),
        DONE_FRAME,
    ]
    chunks = parse_events(await relay_streams(harness, CHAT_PATH, first_frames, second_frames))
    details = [*chunk["choices"][0]["delta"].get("reasoning_details", ()) for chunk in chunks]
    assert [(detail["index"], detail.get("text") or detail["signature"]) for detail in details] == expected_details


@parametrize_apis("chat")
@pytest.mark.parametrize(("stream", "fault_kind"), [(True, "eof"), (True, "length"), (False, "length")])
async def test_continuation_request_includes_earlier_reasoning(harness, start_proxy, fault_kind):
    output = ModelOutput(RESPONSE_TEXT, reasoning="Let me think.")
    scenario = harness.set_scenario(output, faults=[StreamFault(fault_kind, after_tokens=50)] * 2)
    client = await start_proxy(output={"escalated_max_tokens": 500})
    result = await client.send_request(limit=500)
    assert result.text == RESPONSE_TEXT
    assert scenario.requests[-1].body["messages"][-2]["reasoning_content"] == "Let me think."


@pytest.mark.parametrize("first_words", [[], ["wörd0 "]], ids=["interrupted_before_text", "interrupted_in_text"])
async def test_resumed_response_contains_one_compaction_block(harness, first_words):
    def build_frames(words):
        return [
            build_message_start(),
            *build_block(0, {"type": "compaction"}),
            *build_block(1, THINKING_BLOCK, THINKING_DELTA),
            *build_open_block(2, TEXT_BLOCK, *map(build_text_delta, words)),
        ]

    second_frames = [*build_frames(["wörd0 ", "wörd1."]), build_block_stop(2), *build_message_end("end_turn")]
    events = parse_events(await relay_streams(harness, MESSAGES_PATH, build_frames(first_words), second_frames))
    block_types = [event["content_block"]["type"] for event in events if "content_block" in event]
    assert block_types.count("compaction") == 1
    assert block_types.count("text") == 1


async def test_interrupted_reasoning_item_gets_no_new_fields(harness):
    item = {"type": "reasoning", "id": "rs_0", "summary": []}
    frames = [
        RESPONSE_CREATED,
        build_event_frame("response.output_item.added", output_index=0, item=item),
        build_event_frame("response.reasoning_summary_text.delta", item_id="rs_0", output_index=0, delta="Hm"),
    ]
    events = parse_events(await relay_streams(harness, RESPONSES_PATH, frames))
    assert events[-1]["response"]["output"][0] == item


@parametrize_apis("responses", "messages")
@streaming_only
@pytest.mark.parametrize("repeated_tokens", ["as asked", 1000])
@pytest.mark.parametrize("after_tokens", [3, 6, 7, 8, 10, 14])
async def test_spliced_response_keeps_original_block_structure(harness, start_proxy, after_tokens, repeated_tokens):
    texts = ["I will look that up now.", "The first source says so, and the others all agree with it."]
    output = ModelOutput("".join(texts), interleaved_blocks={len(texts[0]): "search"})
    harness.set_scenario(
        output, faults=[StreamFault("eof", after_tokens=after_tokens)], repeated_tokens=repeated_tokens
    )
    client = await start_proxy()
    result = await client.send_request()
    assert result.texts == texts
    assert result.search_completeness == [True]
