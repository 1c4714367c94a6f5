"""Test conversations of the Messages API that use `thread`."""

import asyncio
import json

import anthropic
import pytest

from proxy.mock_provider import HttpError, ModelOutput, RawResponse, ToolCall
from proxy.state.history_store import HISTORY_TTL_S
from tests.integration.continuity.helpers import OUTAGE, list_texts, send_question
from tests.support.harness import buffered_only, expect_sdk_error, parametrize_apis
from tests.support.sdk_clients import TOOL_SCHEMA

pytestmark = parametrize_apis("messages")

NEW_THREAD = {"type": "create"}


def continue_thread(result):
    return {"type": "continue", "previous_message_id": result.id}


@pytest.mark.parametrize("fallback_api", ["responses", "messages"])
async def test_thread_fails_over_and_returns_as_new_thread(start_with_fallback, primary, fallback, fallback_api):
    client = await start_with_fallback(fallback_api)
    first = await send_question(client, 1, thread=NEW_THREAD)
    primary.faults = list(OUTAGE)
    second = await send_question(client, 2, thread=continue_thread(first))
    history = ["question 1", "primary 1.", "question 2"]
    assert list_texts(fallback.requests[-1]) == history
    assert "thread" not in fallback.requests[-1].body

    third = await send_question(client, 3, thread=continue_thread(second))
    assert list_texts(primary.requests[-1]) == [*history, "fallback answer.", "question 3"]
    assert primary.requests[-1].body["thread"] == NEW_THREAD

    await send_question(client, 4, thread=continue_thread(third))
    assert primary.requests[-1].raw_body == client.request_bodies[-1]


async def test_expansion_has_generated_blocks_and_inherited_fields(harness, start_with_fallback, fallback):
    scenario = harness.set_scenario(ModelOutput("Writing.", (ToolCall("write", '{"text": "a b c"}'),), "Thinking."))
    client = await start_with_fallback("messages")
    block = {"type": "text", "text": "question 1"}
    cached_message = client.build_user_message([block | {"cache_control": {"type": "ephemeral"}}])
    tools = [{"name": "write", "input_schema": TOOL_SCHEMA}]
    first = await client.send_request([cached_message], thread=NEW_THREAD, tools=tools)
    scenario.faults = list(OUTAGE)
    result = {"type": "tool_result", "tool_use_id": "toolu_1_2", "content": "done"}
    body = {"model": "primary", "max_tokens": 100, "messages": [client.build_user_message([result])]}
    await client.sdk.messages.create(**body, extra_body={"thread": continue_thread(first)})

    expanded = fallback.requests[-1].body
    thinking, text, tool_use = expanded["messages"][1]["content"]
    assert expanded["messages"][0]["content"] == [block]
    assert thinking["thinking"] == "Thinking."
    assert thinking["signature"]
    assert text["text"] == "Writing."
    assert tool_use["input"] == {"text": "a b c"}
    assert expanded["system"] == scenario.requests[0].body["system"]
    assert expanded["tools"] == tools


@buffered_only
async def test_retry_that_is_rejected_as_second_continuation_starts_new_thread(start_with_fallback, primary):
    client = await start_with_fallback("chat")
    first = await send_question(client, 1, thread=NEW_THREAD)
    error = {"type": "invalid_request_error", "message": "No.", "details": {"error_code": "thread_already_continued"}}
    body = json.dumps({"type": "error", "error": error}).encode()
    primary.faults = [OUTAGE[0], RawResponse([body], 400, {"content-type": "application/json"})]
    await send_question(client, 2, thread=continue_thread(first))
    assert list_texts(primary.requests[-1]) == ["question 1", "primary 1.", "question 2"]
    assert primary.requests[-1].body["thread"] == NEW_THREAD


@buffered_only
@pytest.mark.parametrize("fallback_api", ["chat", "messages"])
async def test_expired_thread_of_fallback_is_not_found(start_with_fallback, primary, fallback_api):
    client = await start_with_fallback(fallback_api)
    primary.faults = list(OUTAGE)
    first = await send_question(client, 1, thread=NEW_THREAD)
    await asyncio.sleep(HISTORY_TTL_S + 1)
    error = await expect_sdk_error(send_question(client, 2, thread=continue_thread(first)))
    assert error.status_code == 404
    assert error.body["error"]["details"] == {"error_code": "thread_not_found"}


@buffered_only
async def test_turn_that_inherits_tool_with_side_effects_is_not_repeated(start_with_fallback, primary):
    client = await start_with_fallback("messages")
    tools = [{"type": "code_execution_20250825", "name": "code_execution"}]
    first = await send_question(client, 1, thread=NEW_THREAD, tools=tools)
    primary.faults = [HttpError(500)]
    await expect_sdk_error(send_question(client, 2, thread=continue_thread(first)))
    assert client.get_recovery_header("stop") == "not_replayable"


@buffered_only
async def test_tool_runner_finishes_on_fallback(harness, start_with_fallback, fallback):
    @anthropic.beta_async_tool
    async def write() -> str:
        """Write the file."""
        scenario.faults = list(OUTAGE)
        return "written"

    scenario = harness.set_scenario(ModelOutput("Writing.", (ToolCall("write", "{}"),)))
    client = await start_with_fallback("chat")
    messages = [client.build_user_message("question 1")]
    runner = client.sdk.beta.messages.tool_runner(model="primary", max_tokens=100, messages=messages, tools=[write])
    message = await runner.until_done()
    assert message.content[0].text == "fallback answer."
    assert scenario.requests[-1].body["thread"]["type"] == "continue"
    assert list_texts(fallback.requests[-1]) == ["question 1", "Writing.", "written"]
    assert fallback.requests[-1].body["tools"][0]["function"]["name"] == "write"
