"""A response with status 200 can be unusable: empty, or with a tool call that is malformed or leaked as text."""

import asyncio
import json

import pytest

from proxy.mock_provider import HttpError, ModelOutput, RawResponse, StreamFault, ToolCall
from tests.integration.output.outputs import generate_in_sequence
from tests.support.frames import DONE_FRAME, build_chat_chunk
from tests.support.harness import (
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    buffered_chat_only,
    each_api_once,
    expect_sdk_error,
    get_loop_time,
    parametrize_apis,
    streaming_only,
)
from tests.support.rejections import build_tool
from tests.support.sdk_clients import SDK_CLIENTS
from tests.support.timing import MARGIN_S

LEAKED_CALL_OUTPUT = ModelOutput('I will write it.\n\n<tool_call>\n{"name": "write", "arguments": {}}\n</tool_call>')
MALFORMED_CALL = ToolCall("write", '{"text": "a" "line": 3}')
EMPTY_OUTPUTS = [
    pytest.param(ModelOutput(), id="empty"),
    pytest.param(ModelOutput(reasoning="Let me think."), id="reasoning_only"),
]
INVALID_CALL_OUTPUTS = {
    "leaked": LEAKED_CALL_OUTPUT,
    "malformed": ModelOutput(tool_calls=(MALFORMED_CALL,)),
    "malformed_after_text": ModelOutput("I will write it.", (MALFORMED_CALL,)),
}
FALLBACK_SETTINGS = {"fallback": "backup"}

parametrize_retry_fault = pytest.mark.parametrize(
    "retry_fault", [None, HttpError(400, "No.")], ids=["same_output", "rejected"]
)


def generate_invalid_call_cases():
    for api in SDK_CLIENTS:
        for stream in (False, True):
            for name in INVALID_CALL_OUTPUTS:
                # A buffered Messages response contains arguments as an object, so they cannot be malformed.
                if stream or api != "messages" or name == "leaked":
                    yield api, stream, name


def build_call_delta(arguments, call_id=None, index=0):
    """Return one entry of a Chat `tool_calls` delta. An entry with a `call_id` opens a call."""
    if call_id is None:
        return {"index": index, "function": {"arguments": arguments}}
    return {"index": index, "id": call_id, "type": "function", "function": {"arguments": arguments, "name": "write"}}


def build_tool_call_stream(*call_deltas, **delta_fields):
    """Return a Chat stream with one chunk for each of `call_deltas`. Those chunks also contain `delta_fields`."""
    call_chunks = [build_chat_chunk(**delta_fields, tool_calls=[delta]) for delta in call_deltas]
    return RawResponse([build_chat_chunk(role="assistant"), *call_chunks, build_chat_chunk("tool_calls"), DONE_FRAME])


@pytest.mark.parametrize("empty_output", [*EMPTY_OUTPUTS, pytest.param(ModelOutput("\n\n"), id="whitespace")])
async def test_empty_response_is_retried(harness, start_proxy, empty_output):
    scenario = harness.set_scenario(generate_in_sequence(empty_output, ModelOutput(RESPONSE_TEXT)))
    client = await start_proxy()
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text.lstrip() == RESPONSE_TEXT
    assert client.get_recovery_header("causes") == "bad_reply"
    assert client.get_recovery_header("actions") == "retry"
    assert scenario.requests[1].raw_body == client.request_bodies[0]


@pytest.mark.parametrize("empty_output", EMPTY_OUTPUTS)
@parametrize_retry_fault
async def test_empty_response_is_delivered_after_one_failed_retry(harness, start_proxy, empty_output, retry_fault):
    harness.set_scenario(empty_output, faults=[None, retry_fault])
    client = await start_proxy(model=FALLBACK_SETTINGS)
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text == ""
    assert result.is_complete
    assert harness.requested_models == ["primary"] * 2


@each_api_once
async def test_empty_response_without_tools_is_delivered_unchanged(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput())
    client = await start_proxy()
    await client.send_request()
    assert client.response_body == scenario.requests[0].response_body
    assert len(scenario.requests) == 1


@buffered_chat_only
async def test_empty_responses_are_retried_only_as_a_test_once_retries_stay_empty(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput())
    client = await start_proxy()

    async def count_attempts():
        await client.send_request(tools=[build_tool(client, "write")])
        return int(client.get_recovery_header("attempts"))

    assert [await count_attempts() for _ in range(5)] == [2, 2, 2, 1, 1]
    await asyncio.sleep(601)
    assert [await count_attempts() for _ in range(2)] == [2, 1]

    # One retry that produces text shows that the empty responses were not intended.
    await asyncio.sleep(601)
    scenario.output = generate_in_sequence(ModelOutput(), ModelOutput("Done."), ModelOutput(), ModelOutput("Done."))
    assert [await count_attempts() for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(("api", "stream", "output_name"), list(generate_invalid_call_cases()))
async def test_invalid_tool_call_is_retried_and_only_valid_call_is_delivered(harness, start_proxy, stream, output_name):
    invalid_output = INVALID_CALL_OUTPUTS[output_name]
    valid_output = ModelOutput("Here it is.", (TOOL_CALL,))
    scenario = harness.set_scenario(generate_in_sequence(invalid_output, invalid_output, valid_output))
    client = await start_proxy()
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert result.is_complete
    has_streamed_text = stream and invalid_output.text
    assert result.text == (invalid_output.text if has_streamed_text else valid_output.text)
    assert [request.raw_body for request in scenario.requests] == client.request_bodies * 3


@parametrize_retry_fault
async def test_leaked_tool_call_is_delivered_once_as_text_if_retries_fail(harness, start_proxy, retry_fault):
    harness.set_scenario(LEAKED_CALL_OUTPUT, faults=[None], persistent_fault=retry_fault)
    client = await start_proxy(model=FALLBACK_SETTINGS)
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text == LEAKED_CALL_OUTPUT.text
    assert result.tool_calls == []
    assert result.is_complete
    assert harness.requested_models == ["primary"] * (2 if retry_fault else 3)


@parametrize_apis("chat", "responses")
@parametrize_retry_fault
@pytest.mark.parametrize("text", ["", "I will write it."])
async def test_malformed_arguments_are_delivered_unchanged_if_retries_fail(harness, start_proxy, retry_fault, text):
    harness.set_scenario(ModelOutput(text, (MALFORMED_CALL,)), faults=[None], persistent_fault=retry_fault)
    client = await start_proxy()
    with pytest.raises(json.JSONDecodeError) as raised:
        await client.send_request()
    assert raised.value.doc == MALFORMED_CALL.arguments


@pytest.mark.parametrize("invalid_output", [LEAKED_CALL_OUTPUT, ModelOutput()], ids=["leaked", "empty"])
async def test_invalid_response_is_delivered_without_waiting_for_outage(harness, start_proxy, invalid_output):
    harness.set_scenario(invalid_output, faults=[None], persistent_fault=OVERLOADED_ERROR)
    client = await start_proxy()
    start_time = get_loop_time()
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text == invalid_output.text
    max_replacement_wait_s = 5  # The proxy waits at most this long for a better response.
    assert get_loop_time() - start_time < max_replacement_wait_s + MARGIN_S


async def test_complete_response_is_not_replaced_by_truncated_retry(harness, start_proxy):
    outputs = generate_in_sequence(LEAKED_CALL_OUTPUT, ModelOutput(RESPONSE_TEXT, (TOOL_CALL,)))
    harness.set_scenario(outputs, faults=[None], persistent_fault=StreamFault("length", after_tokens=250))
    client = await start_proxy(models={"*": {"disable": "continue"}})
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text == LEAKED_CALL_OUTPUT.text
    assert result.tool_calls == []
    assert result.is_complete


@streaming_only
async def test_empty_response_is_delivered_if_retries_are_interrupted_in_reasoning(harness, start_proxy):
    outputs = generate_in_sequence(ModelOutput(), ModelOutput(RESPONSE_TEXT, reasoning=RESPONSE_TEXT))
    harness.set_scenario(outputs, faults=[None], persistent_fault=StreamFault("reset", after_tokens=5))
    client = await start_proxy()
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text == ""
    assert result.is_complete


@streaming_only
@parametrize_apis("chat")
async def test_text_in_same_chunk_as_retried_tool_call_is_omitted(harness, start_proxy):
    retry_response = build_tool_call_stream(build_call_delta('{"n": 1}', "a"), content="Again.")
    harness.set_scenario(ModelOutput("I will write it.", (MALFORMED_CALL,)), faults=[None, retry_response])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == "I will write it."
    assert result.tool_calls == [{"n": 1}]


async def test_structured_output_that_names_tool_is_not_retried(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput('{"tool": "write", "input": "the plan"}'))
    client = await start_proxy()
    await client.send_request(tools=[build_tool(client, "write")], **client.structured_output_fields)
    assert len(scenario.requests) == 1


async def test_invalid_response_passes_through_when_retry_is_disabled(harness, start_proxy):
    scenario = harness.set_scenario(LEAKED_CALL_OUTPUT)
    client = await start_proxy(models={"*": {"disable": "retry"}})
    result = await client.send_request(tools=[build_tool(client, "write")])
    assert result.text == LEAKED_CALL_OUTPUT.text
    assert len(scenario.requests) == 1


@each_api_once
async def test_provider_error_for_malformed_tool_call_is_retried_twice(harness, start_proxy):
    malformed_call_error = HttpError(400, "The model generated a malformed tool call.")
    harness.set_scenario(ModelOutput(tool_calls=(TOOL_CALL,)), faults=[malformed_call_error] * 5)
    client = await start_proxy(model=FALLBACK_SETTINGS)
    error = await expect_sdk_error(client.send_request())
    assert error.status_code == 400
    result = await client.send_request()
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert harness.requested_models == ["primary"] * 6


@streaming_only
@pytest.mark.parametrize(
    "call_deltas",
    [
        [build_call_delta('{"n": 1}', "a"), build_call_delta('{"n": 2}', "b"), build_call_delta('{"n": 3}', "c")],
        [
            build_call_delta("", "a"),
            build_call_delta('{"n": 1}'),
            build_call_delta("", "b"),
            build_call_delta('{"n":'),
            build_call_delta("2}"),
            build_call_delta('{"n": 3}', "c", 1),
        ],
        [build_call_delta('{"n": 1}', ""), build_call_delta('{"n": 2}', ""), build_call_delta('{"n": 3}', "")],
    ],
    ids=["one_delta_each", "several_deltas_each", "empty_ids"],
)
async def test_tool_calls_with_same_index_are_renumbered(harness, start_proxy, call_deltas):
    scenario = harness.set_scenario(persistent_fault=build_tool_call_stream(*call_deltas))
    client = await start_proxy(upstream={"apis": ["chat"]})
    result = await client.send_request()
    assert result.tool_calls == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert len(scenario.requests) == 1


@streaming_only
@parametrize_apis("chat")
async def test_tool_call_with_new_id_in_each_delta_passes_through_unchanged(harness, start_proxy):
    upstream_response = build_tool_call_stream(build_call_delta('{"n": {}', "a"), build_call_delta("}", "b"))
    scenario = harness.set_scenario(persistent_fault=upstream_response)
    client = await start_proxy()
    result = await client.send_request()
    assert result.tool_calls == [{"n": {}}]
    assert client.response_body == scenario.requests[0].response_body
