"""A response that reaches its output limit is requested again with a higher limit, or is continued."""

import json

import pytest

from proxy.mock_provider import HttpError, ModelOutput, StreamFault
from tests.support.harness import (
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    RESPONSE_WORDS,
    TOOL_ARGUMENTS,
    TOOL_CALL,
    buffered_only,
    each_api_once,
    expect_sdk_error,
    parametrize_apis,
    streaming_only,
)
from tests.support.proxy_output import fetch_trace

# With `limit=500`, these settings prevent escalation, so the proxy continues the response.
NO_ESCALATION = {"escalated_max_tokens": 500}


def list_output_limits(scenario):
    return [request.output_limit for request in scenario.requests]


def get_text_prefix(word_count):
    """Return the first `word_count` words of `RESPONSE_TEXT`, each followed by a space."""
    return "".join(word + " " for word in RESPONSE_TEXT.split()[:word_count])


@buffered_only
async def test_truncated_buffered_text_is_retried_with_higher_limit(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy()
    result = await client.send_request(limit=100)
    first, second = scenario.requests
    assert second.body == first.body | {client.limit_field: 800}
    assert result.text == RESPONSE_TEXT
    assert client.response_body == second.response_body
    assert client.get_recovery_header("actions") == "escalate"
    assert client.get_recovery_header("extra-tokens") == str(first.input_tokens + 100)


@streaming_only
async def test_truncated_streamed_text_is_continued_with_higher_limit(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy()
    result = await client.send_request(limit=100)
    assert result.text == RESPONSE_TEXT
    assert result.is_complete
    assert list_output_limits(scenario) == [100, 800]
    assert client.get_recovery_header("actions") == "continue"


async def test_output_above_model_maximum_is_joined_with_accurate_usage(harness, start_proxy):
    scenario = harness.set_scenario(max_output_tokens=80)
    client = await start_proxy()
    result = await client.send_request(limit=64)
    assert result.text == RESPONSE_TEXT
    assert result.is_complete
    assert result.input_tokens == scenario.requests[0].input_tokens
    assert result.output_tokens == pytest.approx(200, abs=2)
    assert [limit for limit in list_output_limits(scenario) if limit > 80] == [512]

    # The proxy has cached the model's maximum, so it does not exceed that maximum again.
    await client.send_request(limit=64)
    assert [limit for limit in list_output_limits(scenario) if limit > 80] == [512]


@each_api_once
async def test_escalated_max_tokens_caps_raised_limit(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy(output={"escalated_max_tokens": 300})
    await client.send_request(limit=100)
    assert list_output_limits(scenario) == [100, 300]


@pytest.mark.parametrize(
    ("api", "limit_field"), [("chat", "max_completion_tokens"), ("responses", "max_output_tokens")]
)
async def test_request_without_limit_gets_escalated_limit_in_current_field(harness, start_proxy, limit_field):
    scenario = harness.set_scenario(faults=[StreamFault("length", after_tokens=50)])
    client = await start_proxy()
    result = await client.send_request()
    assert result.text == RESPONSE_TEXT
    assert scenario.requests[1].body[limit_field] == 64_000


@parametrize_apis("chat", "responses")
@buffered_only
async def test_default_max_tokens_applies_only_to_request_without_limit(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy(output={"default_max_tokens": 700})
    await client.send_request()
    await client.send_request(limit=300)
    assert list_output_limits(scenario) == [700, 300]


async def test_response_is_marked_truncated_after_max_continuations(harness, start_proxy):
    harness.set_scenario(persistent_fault=StreamFault("length", after_tokens=40))
    client = await start_proxy(output={"max_continuations": 2})
    result = await client.send_request(limit=100)
    assert result.text == get_text_prefix(40 + 2 * 34)  # Each continuation first repeats six words.
    assert not result.is_complete
    assert client.get_recovery_header("outcome") == "exhausted"
    assert client.get_recovery_header("stop") == "max_continuations"


async def test_deliberate_limit_is_not_raised(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy()
    result = await client.send_request(limit=16)
    assert result.text == get_text_prefix(16)
    assert not result.is_complete
    assert list_output_limits(scenario) == [16]
    assert client.get_recovery_header("outcome") == "passed"
    assert client.get_recovery_header("stop") == "deliberate_limit"


@parametrize_apis("messages")
async def test_cache_warming_request_with_zero_limit_is_not_escalated(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy(output={"deliberate_below": 0})
    await client.send_request(max_tokens=0)
    assert list_output_limits(scenario) == [0]


@pytest.mark.parametrize(
    "output",
    [
        pytest.param(ModelOutput(tool_calls=(TOOL_CALL,)), id="only_call"),
        pytest.param(ModelOutput("On it.", (TOOL_CALL, TOOL_CALL)), id="second_call_after_text"),
        pytest.param(ModelOutput("", (TOOL_CALL,), "Hmm, so."), id="call_after_reasoning"),
    ],
)
async def test_truncated_tool_call_is_regenerated(harness, start_proxy, output):
    scenario = harness.set_scenario(output)
    client = await start_proxy()
    # Each call takes about 200 tokens, so this limit truncates the last call.
    result = await client.send_request(limit=200 * len(output.tool_calls) - 50)
    assert result.text == output.text
    assert result.tool_calls == [TOOL_ARGUMENTS] * len(output.tool_calls)
    assert list_output_limits(scenario)[1:] == [32 * scenario.requests[0].output_limit]


async def test_truncated_reasoning_is_escalated(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput("Done.", reasoning=RESPONSE_TEXT))
    client = await start_proxy()
    result = await client.send_request(limit=100)
    assert result.text == "Done."
    assert result.is_complete
    assert result.reasoning.endswith(RESPONSE_TEXT)
    assert list_output_limits(scenario) == [100, 3200]


@pytest.mark.parametrize("text", ["", "On it."])
@pytest.mark.parametrize("limit", [20, 100])
async def test_tool_call_that_cannot_be_completed_is_omitted(harness, start_proxy, text, limit):
    harness.set_scenario(ModelOutput(text, (TOOL_CALL,)), max_output_tokens=100)
    client = await start_proxy()
    result = await client.send_request(limit=limit)
    assert result.text == text
    assert result.tool_calls == []
    assert not result.is_complete
    assert RESPONSE_WORDS[1].encode() not in client.response_body


@pytest.mark.parametrize(
    "fault",
    [HttpError(401, "Incorrect API key."), OVERLOADED_ERROR, HttpError(400, "No."), StreamFault("reset")],
    ids=["auth", "overloaded", "invalid_request", "network"],
)
async def test_truncated_response_is_delivered_if_later_attempts_fail(harness, start_proxy, fault):
    harness.set_scenario(faults=[None], persistent_fault=fault)
    client = await start_proxy()
    result = await client.send_request(limit=100)
    assert result.text == get_text_prefix(100)
    assert not result.is_complete
    assert result.output_tokens == 100
    assert client.get_recovery_header("outcome") == "exhausted"


@each_api_once
@pytest.mark.parametrize(
    ("message", "status", "expected_limit"),
    [
        ("This request needs more credits. You can only afford 300.", 402, 300),
        ("Request too large on tokens per min (TPM): Limit 400, Requested 900.", 429, 299),
        ("Your input exceeds the context window.", 400, 200),
        ("Something about this request is wrong.", 400, 200),
    ],
)
async def test_rejected_raised_limit_is_lowered_without_compaction(
    harness, start_proxy, message, status, expected_limit
):
    scenario = harness.set_scenario(faults=[None, HttpError(status, message)])
    client = await start_proxy(model={"fallback": "backup"})
    result = await client.send_request(client.build_tool_history(5), limit=100)
    assert result.text == RESPONSE_TEXT
    assert list_output_limits(scenario) == [100, 800, expected_limit]
    original_turns = scenario.requests[0].turns
    assert scenario.requests[2].turns[: len(original_turns)] == original_turns

    # The lowered limit is not cached for later requests.
    await client.send_request(limit=500)
    assert list_output_limits(scenario)[3] == 500


async def test_truncated_structured_output_is_completed(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput(TOOL_CALL.arguments))
    client = await start_proxy()
    result = await client.send_request(limit=100, **client.structured_output_fields)
    assert json.loads(result.text) == TOOL_ARGUMENTS
    assert list_output_limits(scenario) == [100, 3200]


@buffered_only
async def test_buffered_structured_output_is_never_continued(harness, start_proxy):
    harness.set_scenario(ModelOutput(TOOL_CALL.arguments), max_output_tokens=100)
    client = await start_proxy()
    result = await client.send_request(limit=100, **client.structured_output_fields)
    assert not result.is_complete
    assert "continue" not in client.get_recovery_header("actions")


@streaming_only
async def test_spliced_structured_output_with_invalid_json_ends_in_error(harness, start_proxy):
    harness.set_scenario(
        ModelOutput(TOOL_CALL.arguments.removesuffix("}")), faults=[StreamFault("eof", after_tokens=50)]
    )
    client = await start_proxy()
    error = await expect_sdk_error(client.send_request(**client.structured_output_fields))
    assert "structured output" in error.message


@buffered_only
async def test_truncated_response_is_delivered_before_client_timeout(harness, start_proxy):
    scenario = harness.set_scenario(faults=[None], persistent_fault=StreamFault("stall"))
    client = await start_proxy()
    client_timeout_s = 60
    delivery_margin_s = 5
    result = await client.send_request(limit=100, headers={"x-stainless-read-timeout": str(client_timeout_s)})
    assert result.text == get_text_prefix(100)
    assert client.get_recovery_header("stop") == "caller_timeout"
    assert len(scenario.requests) == 2
    trace = await fetch_trace(harness, client)
    assert trace["duration_ms"] == pytest.approx(1000 * (client_timeout_s - delivery_margin_s), abs=50)


async def test_max_extra_tokens_stops_recovery(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy(retry={"max_extra_tokens": 1000})
    result = await client.send_request(client.build_tool_history(5), limit=100)
    assert not result.is_complete
    assert len(scenario.requests) == 1
    assert client.get_recovery_header("stop") == "token_budget"


async def test_truncated_request_with_side_effects_is_not_replayed(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy()
    result = await client.send_request(limit=100, **client.hosted_tool_fields)
    assert not result.is_complete
    assert len(scenario.requests) == 1
    assert client.get_recovery_header("stop") == "not_replayable"


async def test_continuation_without_new_text_stops_recovery(harness, start_proxy):
    scenario = harness.set_scenario(persistent_fault=StreamFault("length", after_tokens=50), repeated_tokens=50)
    client = await start_proxy(output={"escalated_max_tokens": 100})
    result = await client.send_request(limit=100)
    assert result.text == get_text_prefix(50)
    assert len(scenario.requests) == 2
    assert client.get_recovery_header("stop") == "no_progress"


@pytest.mark.parametrize("prefill", ["continued", "echoed"])
async def test_prefill_is_used_if_server_header_indicates_support(harness, start_proxy, prefill):
    scenario = harness.set_scenario(
        faults=[StreamFault("length", after_tokens=50)], prefill=prefill, headers={"server": "llama.cpp"}
    )
    client = await start_proxy(output=NO_ESCALATION)
    result = await client.send_request(limit=500)
    assert result.text == RESPONSE_TEXT
    last_turn = scenario.requests[1].turns[-1]
    assert last_turn.role == "assistant"
    assert last_turn.text == get_text_prefix(50).rstrip()


@parametrize_apis("chat")
@pytest.mark.parametrize("style", ["prefix", "partial", "continue_final_message"])
async def test_continue_with_sets_provider_prefill_flag(harness, start_proxy, style):
    scenario = harness.set_scenario(faults=[StreamFault("length", after_tokens=50)], prefill="continued")
    client = await start_proxy(output=NO_ESCALATION, models={"primary": {"continue_with": style}})
    result = await client.send_request(limit=500)
    assert result.text == RESPONSE_TEXT
    body = scenario.requests[1].body
    flag_parent = body if style == "continue_final_message" else body["messages"][-1]
    assert flag_parent[style] is True


async def test_rejected_prefill_is_replaced_by_user_turn_and_not_tried_again(harness, start_proxy):
    scenario = harness.set_scenario(
        faults=[StreamFault("length", after_tokens=50), None, None, StreamFault("length", after_tokens=50)]
    )
    client = await start_proxy(output=NO_ESCALATION, models={"*": {"continue_with": "prefill"}})
    for _ in range(2):
        result = await client.send_request(limit=500)
        assert result.text == RESPONSE_TEXT
    assert [request.turns[-1].role for request in scenario.requests] == ["user", "assistant", "user", "user", "user"]


@parametrize_apis("responses")
async def test_llama_cpp_truncation_with_completed_status_is_detected(harness, start_proxy):
    output = ModelOutput(get_text_prefix(100).rstrip() + ".")
    harness.set_scenario(output, prefill="continued", headers={"server": "llama.cpp"})
    client = await start_proxy()
    await client.send_request(limit=100)
    assert client.get_recovery_header("causes") == "truncated"
