"""Each recovery action works for a provider that does not support the API of the client."""

import base64
import io
import random

import pytest
from PIL import Image

from proxy.mock_provider import ModelOutput, StreamFault
from tests.support.harness import (
    RESPONSE_TEXT,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    buffered_only,
    expect_sdk_error,
    streaming_only,
)
from tests.support.sdk_clients import TASK_PROMPT
from tests.support.translation import TOOLS_BY_API, all_translation_directions, parametrize_target_api

LOW_EFFORT_FIELDS_BY_API = {
    "chat": {"reasoning_effort": "low"},
    "responses": {"reasoning": {"effort": "low"}},
    "messages": {"output_config": {"effort": "low"}},
}
EFFORT_PARAMETER_BY_TARGET = {"chat": "reasoning_effort", "responses": "reasoning", "messages": "thinking"}

# Each API appears once as the client's API and once as the target.
cyclic_translation_directions = pytest.mark.parametrize(
    ("api", "target"), [("chat", "messages"), ("messages", "responses"), ("responses", "chat")]
)


@streaming_only
@all_translation_directions
@pytest.mark.parametrize(("fault_kind", "after_tokens"), [("reset", 50), ("eof", 250), ("error", 50), ("stall", 50)])
async def test_interrupted_stream_is_resumed(harness, start_translating_proxy, api, fault_kind, after_tokens):
    output = ModelOutput(RESPONSE_TEXT, (TOOL_CALL,))
    scenario = harness.set_scenario(output, faults=[StreamFault(fault_kind, after_tokens=after_tokens)])
    client = await start_translating_proxy()
    result = await client.send_request(tools=TOOLS_BY_API[api])
    assert result.text == RESPONSE_TEXT
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert len(scenario.requests) == 2


@streaming_only
@all_translation_directions
async def test_stream_that_cannot_be_resumed_ends_in_provider_error(harness, start_translating_proxy):
    fault = StreamFault("error", after_tokens=20)
    harness.set_scenario(persistent_fault=fault)
    client = await start_translating_proxy(models={"primary": {"disable": ["all"]}})
    error = await expect_sdk_error(client.send_request())
    assert fault.error.message in str(error)


@all_translation_directions
async def test_truncated_text_is_continued(harness, start_translating_proxy):
    harness.set_scenario(max_output_tokens=120)
    client = await start_translating_proxy()
    result = await client.send_request(limit=100)
    assert result.text == RESPONSE_TEXT
    assert result.is_complete


@parametrize_target_api("chat", "responses", "messages")
async def test_continuation_uses_prefill_if_configured(harness, start_translating_proxy):
    scenario = harness.set_scenario(faults=[StreamFault("length", after_tokens=50)], prefill="continued")
    client = await start_translating_proxy(models={"primary": {"continue_with": "prefill", "disable": ["escalate"]}})
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert scenario.requests[1].turns[-1].role == "assistant"


@all_translation_directions
async def test_truncated_tool_call_is_regenerated_with_higher_limit(harness, start_translating_proxy, api):
    scenario = harness.set_scenario(ModelOutput("", (TOOL_CALL,)))
    client = await start_translating_proxy()
    result = await client.send_request(limit=100, tools=TOOLS_BY_API[api])
    assert result.tool_calls == [TOOL_ARGUMENTS]
    assert [request.output_limit for request in scenario.requests] == [100, 32 * 100]


@buffered_only
@all_translation_directions
async def test_overflowing_history_is_compacted(harness, start_translating_proxy):
    scenario = harness.set_scenario(context_window=8000)
    client = await start_translating_proxy()
    result = await client.send_request(client.build_tool_history(12), limit=500)
    assert result.text == RESPONSE_TEXT
    assert TASK_PROMPT in scenario.requests[-1].text
    assert "end of step 11" in scenario.requests[-1].text


@buffered_only
@cyclic_translation_directions
async def test_oversized_image_is_shrunk(harness, start_translating_proxy):
    png_file = io.BytesIO()
    Image.frombytes("RGB", (300, 300), random.Random(0).randbytes(270_000)).save(png_file, "PNG")
    png_base64 = base64.b64encode(png_file.getvalue()).decode()
    scenario = harness.set_scenario(max_image_bytes=100_000)
    client = await start_translating_proxy()
    message = client.build_user_message([client.build_image_part("image/png", png_base64)])
    result = await client.send_request([message])
    assert result.text == RESPONSE_TEXT
    first_image, second_image = [request.turns[-1].images[0] for request in scenario.requests]
    assert first_image == png_base64
    assert len(second_image) < len(png_base64) / 2


@buffered_only
@cyclic_translation_directions
async def test_tool_call_without_result_is_repaired(start_translating_proxy):
    client = await start_translating_proxy()
    *call_items, _result = client.build_tool_exchange({"call_unanswered": "omitted"})
    history = [client.build_user_message(TASK_PROMPT), *call_items, client.build_user_message("Go on.")]
    result = await client.send_request(history)
    assert result.text == RESPONSE_TEXT
    assert client.get_recovery_header("actions") == "repair"


@buffered_only
@all_translation_directions
async def test_limit_temperature_and_effort_are_each_rejected_only_once(harness, start_translating_proxy, api, target):
    unsupported_parameters = (EFFORT_PARAMETER_BY_TARGET[target], "temperature")
    scenario = harness.set_scenario(max_output_tokens=4000, unsupported_parameters=unsupported_parameters)
    client = await start_translating_proxy()
    for _ in range(2):
        result = await client.send_request(limit=9000, temperature=0.5, **LOW_EFFORT_FIELDS_BY_API[api])
        assert result.text == RESPONSE_TEXT
    assert [request.was_accepted for request in scenario.requests] == [False, False, False, True, True]
    assert scenario.requests[-1].output_limit == 4000


@streaming_only
@parametrize_target_api("chat", "responses", "messages")
async def test_rejected_fields_added_by_translation_are_not_sent_again(harness, start_translating_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("max_tokens", "stream_options"))
    client = await start_translating_proxy()
    for _ in range(2):
        result = await client.send_request(limit=900)
        assert result.text == RESPONSE_TEXT
    assert [request.was_accepted for request in scenario.requests] == [False, False, True, True]
    assert scenario.requests[-1].body["max_completion_tokens"] == 900


@buffered_only
@parametrize_target_api("messages", "chat", "responses")
async def test_required_messages_limit_starts_high_and_is_cached_after_rejection(harness, start_translating_proxy):
    scenario = harness.set_scenario(max_output_tokens=8192)
    client = await start_translating_proxy()
    await client.send_request()
    await client.send_request()
    assert [request.output_limit for request in scenario.requests] == [32_000, 8192, 8192]
