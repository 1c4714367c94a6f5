"""A stream that is interrupted after the client has received output is resumed, or ends in an error event."""

import asyncio

import pytest

from proxy.mock_provider import HttpError, ModelOutput, RawResponse, StreamFault
from proxy.state.history_store import HISTORY_TTL_S
from tests.integration.output.frames import FIRST_CHAT_CHUNKS, STREAM_REQUEST, build_tool_call_delta
from tests.integration.output.outputs import generate_in_sequence
from tests.support.frames import DONE_FRAME, build_chat_chunk
from tests.support.harness import (
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    RESPONSE_WORDS,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    expect_sdk_error,
    parametrize_apis,
    streaming_only,
)

pytestmark = streaming_only

AUTH_ERROR = HttpError(401, "Incorrect API key.")

parametrize_fault_kinds = pytest.mark.parametrize("fault_kind", ["reset", "eof", "error", "stall"])


@parametrize_fault_kinds
async def test_stream_interrupted_in_text_is_resumed(harness, start_proxy, fault_kind):
    scenario = harness.set_scenario(faults=[StreamFault(fault_kind, after_tokens=50)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert result.is_complete
    assert result.output_tokens == pytest.approx(200, abs=8)
    assert [turn.role for turn in scenario.requests[1].turns] == ["system", "user", "assistant", "user"]
    # The HTTP headers precede the interruption, so only the closing comment reports the recovery.
    assert client.headers["x-recovery-outcome"] == "clean"
    assert client.get_recovery_header("outcome") == "recovered"
    frames = client.response_body.rstrip().split(b"\n\n")
    assert frames[-2].startswith(b": x-recovery-id: ")


@parametrize_fault_kinds
@pytest.mark.parametrize(
    "output",
    [
        pytest.param(ModelOutput(tool_calls=(TOOL_CALL, TOOL_CALL)), id="only_calls"),
        pytest.param(ModelOutput("On it.", (TOOL_CALL, TOOL_CALL)), id="after_text"),
        pytest.param(ModelOutput("", (TOOL_CALL, TOOL_CALL), "Hm."), id="after_reasoning"),
    ],
)
async def test_interrupted_tool_call_never_reaches_client(harness, start_proxy, fault_kind, output):
    harness.set_scenario(output, faults=[StreamFault(fault_kind, after_tokens=300)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == output.text
    assert result.tool_calls == [TOOL_ARGUMENTS] * 2
    # Ids from the first attempt contain `_1_`. Only its message and reasoning items may reach the client.
    assert b"_1_" not in client.response_body.replace(b"msg_1_", b"").replace(b"rs_1_", b"")


async def test_continuation_that_reasons_again_does_not_repeat_text(harness, start_proxy):
    harness.set_scenario(
        ModelOutput(RESPONSE_TEXT, (TOOL_CALL,), "Let me think."), faults=[StreamFault("eof", after_tokens=50)]
    )
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert result.reasoning.startswith("Let me think.")


async def test_stream_interrupted_in_reasoning_is_restarted(harness, start_proxy, api):
    harness.set_scenario(ModelOutput("Done.", reasoning=RESPONSE_TEXT), faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == "Done."
    assert result.reasoning.endswith(RESPONSE_TEXT)
    if api == "chat":
        assert result.reasoning == RESPONSE_TEXT


@pytest.mark.parametrize("interruption_count", [1, 2])
async def test_whitespace_before_interruption_is_not_repeated(harness, start_proxy, interruption_count):
    harness.set_scenario(
        ModelOutput(f" {RESPONSE_TEXT}"), faults=[StreamFault("reset", after_tokens=1)] * interruption_count
    )
    client = await start_proxy()
    result = await client.send_request()
    assert result.texts == [f" {RESPONSE_TEXT}"]


@parametrize_fault_kinds
@pytest.mark.parametrize(
    "output", [ModelOutput(RESPONSE_TEXT), ModelOutput("On it.", (TOOL_CALL,))], ids=["text", "tool_call"]
)
async def test_stream_that_cannot_be_resumed_ends_in_error(harness, start_proxy, fault_kind, output):
    harness.set_scenario(output, faults=[StreamFault(fault_kind, after_tokens=50)], persistent_fault=AUTH_ERROR)
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert AUTH_ERROR.message in error.message
    assert client.get_recovery_header("outcome") == "exhausted"
    assert b"write" not in client.response_body


async def test_max_continuations_limits_resumptions(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=StreamFault("eof", after_tokens=20))
    client = await start_proxy()
    await expect_sdk_error(client.send_request())
    assert len(scenario.requests) == 4
    assert client.get_recovery_header("stop") == "max_continuations"


async def test_interruption_after_truncation_ends_in_error(harness, start_proxy):
    harness.set_scenario(
        faults=[StreamFault("length", after_tokens=50), StreamFault("eof", after_tokens=50)],
        persistent_fault=HttpError(401),
    )
    client = await start_proxy()
    await expect_sdk_error(client.send_request())


async def test_paraphrased_restart_is_not_spliced(harness, start_proxy):
    original = "The quick brown fox jumps over the lazy dog and runs far away into the woods. " + RESPONSE_TEXT
    paraphrase = "A quick brown fox is jumping over the lazy dog and runs off. " + RESPONSE_TEXT.upper()
    outputs = generate_in_sequence(ModelOutput(original), ModelOutput(paraphrase))
    harness.set_scenario(outputs, faults=[StreamFault("eof", after_tokens=60)])
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert "restarted its response" in error.message
    assert b"jumping" not in client.response_body


async def test_continuation_without_interrupted_tool_call_ends_in_error(harness, start_proxy):
    outputs = generate_in_sequence(ModelOutput("On it.", (TOOL_CALL,)), ModelOutput("On it. Done."))
    harness.set_scenario(outputs, faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert "tool call" in error.message


async def test_permanent_error_event_is_passed_through(harness, start_proxy):
    filter_error = HttpError(400, "The output was flagged.", "content_filter")
    scenario = harness.set_scenario(persistent_fault=StreamFault("error", after_tokens=50, error=filter_error))
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request())
    assert filter_error.message in error.message
    assert len(scenario.requests) == 1


async def test_disable_header_prevents_resumption(harness, start_proxy):
    harness.set_scenario(faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy(model={"fallback": "backup"})
    await expect_sdk_error(client.send_request(headers={"x-recovery-disable": "resume"}))
    assert harness.requested_models == ["primary"]


async def test_tool_call_is_streamed_and_not_resumed_without_hold_tool_calls(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput(tool_calls=(TOOL_CALL,)), faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy(stream={"hold_tool_calls": False})
    await expect_sdk_error(client.send_request())
    assert RESPONSE_WORDS[40].encode() in client.response_body
    assert len(scenario.requests) == 1


@parametrize_apis("responses")
async def test_expired_previous_response_id_maps_to_last_attempt_for_same_key(harness, start_proxy):
    scenario = harness.set_scenario(faults=[StreamFault("eof", after_tokens=50)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.id == "resp_1"
    await asyncio.sleep(HISTORY_TTL_S + 1)
    await client.send_request(previous_response_id="resp_1")
    await harness.create_client("responses", key="sk-other").send_request(previous_response_id="resp_1")
    assert [request.body["previous_response_id"] for request in scenario.requests[2:]] == ["resp_2", "resp_1"]


NONSTANDARD_INTERRUPTIONS = {
    "error_finish_reason": [build_chat_chunk("error"), DONE_FRAME],
    "malformed_frame": [
        b'data: {"choices": [{"delta": {"content": "lo\n\n',
        build_chat_chunk(content="wörd3 "),
        build_chat_chunk("stop"),
        DONE_FRAME,
    ],
    "partial_frame": [build_chat_chunk(content="wörd2 ")[:-20]],
    "plain_text_error": [b"event: error\ndata: upstream fell over\n\n"],
    "length_with_content": [build_chat_chunk("length", content="wörd2 "), DONE_FRAME],
}


@parametrize_apis("chat")
@pytest.mark.parametrize("name", NONSTANDARD_INTERRUPTIONS)
async def test_nonstandard_interruption_is_resumed(harness, start_proxy, name):
    harness.set_scenario(faults=[RawResponse([FIRST_CHAT_CHUNKS, *NONSTANDARD_INTERRUPTIONS[name]])])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT


@parametrize_apis("chat")
async def test_partial_tool_call_with_finish_reason_is_regenerated(harness, start_proxy):
    partial_call_chunk = build_chat_chunk(role="assistant", tool_calls=build_tool_call_delta('{"text": "wö'))
    frames = [partial_call_chunk, build_chat_chunk("tool_calls"), DONE_FRAME]
    harness.set_scenario(ModelOutput(tool_calls=(TOOL_CALL,)), faults=[RawResponse(frames)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.tool_calls == [TOOL_ARGUMENTS]


@parametrize_apis("chat")
async def test_stream_with_several_choices_is_not_spliced(harness, start_proxy):
    partial_frames = [
        FIRST_CHAT_CHUNKS,
        build_chat_chunk(index=1, role="assistant", content="Hi"),
        build_chat_chunk("stop"),
    ]
    complete_frames = [*partial_frames, build_chat_chunk("stop", index=1), DONE_FRAME]
    faults = [RawResponse(partial_frames), RawResponse(complete_frames)]
    scenario = harness.set_scenario(faults=faults, persistent_fault=OVERLOADED_ERROR)
    client = await start_proxy()
    await expect_sdk_error(client.send_request(n=2))
    assert client.get_recovery_header("stop") == "not_spliceable"
    response = await harness.post(STREAM_REQUEST | {"n": 2})
    assert response.data == scenario.requests[1].response_body
