"""These tests cover compaction after a context overflow, and the reuse of a plan on later turns."""

import json
import re
from itertools import pairwise

import pytest

from proxy.mock_provider import HttpError, ModelOutput, StreamFault
from tests.support.harness import (
    RESPONSE_TEXT,
    buffered_only,
    each_api_once,
    expect_sdk_error,
    parametrize_apis,
    streaming_only,
)
from tests.support.histories import build_chat_history, get_accepted_requests
from tests.support.sdk_clients import CLIENT_API_KEY, SYSTEM_PROMPT, TASK_PROMPT

CONTEXT_WINDOW = 20_000


@pytest.mark.parametrize(("reports_token_counts", "expected_request_count"), [(True, 2), (False, 3)])
async def test_history_of_three_times_the_window_is_compacted(
    harness, start_proxy, reports_token_counts, expected_request_count
):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW, reports_token_counts=reports_token_counts)
    client = await start_proxy()
    history = client.build_tool_history(50)
    result = await client.send_request(history)
    assert result.text == RESPONSE_TEXT
    compacted = scenario.requests[-1]
    compacted_items = compacted.body[client.history_key]
    assert compacted.turns[0].text == SYSTEM_PROMPT
    assert compacted.turns[1].text.startswith(TASK_PROMPT)
    assert compacted_items[-5:] == history[-5:]
    assert 0.4 * CONTEXT_WINDOW < compacted.input_tokens < CONTEXT_WINDOW
    assert len(scenario.requests) == expected_request_count
    assert f"->{len(compacted_items)},tokens=" in client.get_recovery_header("compacted")


@each_api_once
async def test_oversized_tool_result_is_truncated_in_the_middle(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    await client.send_request(client.build_tool_history(1, size=200_000))
    result_text = scenario.requests[-1].turns[-1].text
    assert result_text.startswith("step 0: ")
    assert result_text.endswith("end of step 0")
    assert scenario.requests[-1].input_tokens > 0.4 * CONTEXT_WINDOW


@each_api_once
async def test_user_text_is_kept_when_assistant_messages_are_dropped(harness, start_proxy):
    scenario = harness.set_scenario(context_window=4000)
    client = await start_proxy()
    await client.send_request(build_chat_history(client, 40))
    turns = scenario.requests[-1].turns
    user_text = "".join(turn.text for turn in turns if turn.role == "user")
    assert re.findall(r"Rule (\d+)", user_text) == [str(turn) for turn in range(40)]
    assert all(first.role != second.role for first, second in pairwise(turns))


@each_api_once
@pytest.mark.parametrize(("keep_tail_messages", "is_kept"), [(1, False), (12, True)])
async def test_keep_tail_messages_protects_recent_messages(harness, start_proxy, keep_tail_messages, is_kept):
    scenario = harness.set_scenario(context_window=6400)
    client = await start_proxy(compact={"keep_tail_messages": keep_tail_messages})
    history = build_chat_history(client, 12, size=2500)
    await client.send_request(history, limit=1000, tools=[client.build_tool("read")])
    compacted_items = scenario.requests[-1].body[client.history_key]
    assert (history[-12] in compacted_items) is is_kept


async def test_max_reactive_compact_stops_with_first_rejection(harness, start_proxy):
    scenario = harness.set_scenario(context_window=1000, reports_token_counts=False)
    client = await start_proxy(compact={"max_reactive_compact": 2})
    await expect_sdk_error(client.send_request(client.build_tool_history(50)))
    assert len(scenario.requests) == 3
    assert client.get_recovery_header("stop") == "max_reactive_compact"
    assert client.response_body == scenario.requests[0].response_body


@each_api_once
async def test_output_limit_is_clamped_instead_when_history_fits(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    await client.send_request(client.build_tool_history(10), limit=16_000)
    await client.send_request(limit=16_000)
    rejected, clamped, unrelated = scenario.requests
    assert clamped.turns == rejected.turns
    assert clamped.output_limit == CONTEXT_WINDOW - rejected.input_tokens - 1
    assert unrelated.output_limit == 16_000


@each_api_once
@pytest.mark.parametrize("fallbacks", [[], ["backup"]], ids=["no_fallback", "fallback"])
async def test_last_user_message_is_never_truncated(harness, start_proxy, fallbacks):
    harness.set_scenario(context_window=1000)
    client = await start_proxy(model={"fallback": fallbacks})
    history = build_chat_history(client, 3)
    history += [client.build_assistant_message("Yes?"), client.build_user_message("word " * 2000)]
    if fallbacks:
        await client.send_request(history)
    else:
        await expect_sdk_error(client.send_request(history))
    assert harness.requested_models == ["primary", *fallbacks]
    distinct_prompts = {request.text for request in harness.provider.requests}
    assert len(distinct_prompts) == 1


@parametrize_apis("responses")
async def test_server_side_history_is_not_compacted(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    await expect_sdk_error(client.send_request(client.build_tool_history(50), previous_response_id="resp_0"))
    assert len(scenario.requests) == 1
    assert client.get_recovery_header("stop") == "server_held_history"


async def test_error_caused_by_compaction_is_not_returned_to_client(harness, start_proxy):
    marker_error = HttpError(400, "We dislike markers.")
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW, faults=[None], persistent_fault=marker_error)
    client = await start_proxy()
    history = client.build_tool_history(50)
    error = await expect_sdk_error(client.send_request(history))
    assert "context window" in error.message

    # The second request starts with the cached plan, so the compacted attempt comes first.
    scenario.faults = [marker_error, None]
    error = await expect_sdk_error(client.send_request(history))
    assert "context window" in error.message


@streaming_only
async def test_overflow_in_stream_error_event_is_compacted(harness, start_proxy):
    overflow_error = HttpError(400, "Your input exceeds the context window.", "context_length_exceeded")
    harness.set_scenario(faults=[StreamFault("error", after_tokens=0, error=overflow_error)])
    client = await start_proxy()
    result = await client.send_request(client.build_tool_history(20))
    assert result.text == RESPONSE_TEXT
    assert client.get_recovery_header("actions") == "compact"


@each_api_once
async def test_body_over_byte_limit_is_compacted(harness, start_proxy):
    def reject_large_body(request):
        return HttpError(413, "Too big.") if len(request.raw_body) > 100_000 else None

    scenario = harness.set_scenario(persistent_fault=reject_large_body)
    client = await start_proxy()
    await client.send_request(client.build_tool_history(30))
    assert len(scenario.requests) == 2
    assert client.get_recovery_header("causes") == "payload_too_large"


@buffered_only
# If the provider reports no token counts, the estimated limit is retested, which causes more rejections.
@pytest.mark.parametrize(("reports_token_counts", "max_rejection_count"), [(True, 2), (False, 5)])
async def test_long_conversation_has_few_rejections_and_stable_prefix(
    harness, start_proxy, reports_token_counts, max_rejection_count
):
    scenario = harness.set_scenario(
        ModelOutput("Ok."), context_window=CONTEXT_WINDOW, reports_token_counts=reports_token_counts
    )
    client = await start_proxy()
    for step_count in range(25, 85):
        await client.send_request(client.build_tool_history(step_count, size=1000))
    prompts = [request.turns for request in get_accepted_requests(scenario)]
    assert len(scenario.requests) - len(prompts) <= max_rejection_count
    same_prefix_count = sum(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    assert same_prefix_count >= 0.85 * 59
    assert client.get_recovery_header("attempts") == "1"
    assert client.get_recovery_header("actions") == "compact"


@buffered_only
async def test_plan_is_not_applied_to_other_conversations_or_accounts(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    history = client.build_tool_history(30)
    await client.send_request(history)
    edited_history = json.loads(json.dumps(history).replace("end of step 3", "END of step 3"))
    branched_history = [*client.build_tool_history(20), *client.build_tool_exchange({"other": "x " * 30_000})]
    for other_history, api_key in (
        (client.build_tool_history(5), CLIENT_API_KEY),
        (edited_history, CLIENT_API_KEY),
        (branched_history, CLIENT_API_KEY),
        (history, "sk-other"),
    ):
        scenario.requests.clear()
        other_client = harness.create_client(client.api, key=api_key)
        await other_client.send_request(other_history)
        assert scenario.requests[0].raw_body == other_client.request_bodies[0]


@parametrize_apis("messages")
@buffered_only
async def test_plan_is_reused_when_cache_breakpoints_move(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    for step_count in (30, 31, 32):
        history = client.build_tool_history(step_count)
        for item in (history[-3], history[-1]):
            item["content"][-1]["cache_control"] = {"type": "ephemeral"}
        await client.send_request(history)
    assert [request.was_accepted for request in scenario.requests] == [False, True, True, True]
    assert scenario.requests[-1].raw_body.count(b"cache_control") == 2


@each_api_once
async def test_configured_window_triggers_preflight_compaction(harness, start_proxy):
    scenario = harness.set_scenario()
    client = await start_proxy(models={"prim*": {"context_window": CONTEXT_WINDOW}})
    await client.send_request(client.build_tool_history(5))
    await client.send_request(client.build_tool_history(50))
    small_request, large_request = scenario.requests
    assert small_request.raw_body == client.request_bodies[0]
    assert 0.4 * CONTEXT_WINDOW < large_request.input_tokens < CONTEXT_WINDOW


@each_api_once
@pytest.mark.parametrize(
    ("primary_settings", "expected_models"),
    [({}, ["primary", "backup"]), ({"primary": {"context_window": CONTEXT_WINDOW}}, ["backup"])],
    ids=["unknown_window", "configured_window"],
)
async def test_overflow_switches_to_fallback_with_sufficient_window(
    harness, start_proxy, primary_settings, expected_models
):
    harness.set_scenario(context_window=CONTEXT_WINDOW)
    models = primary_settings | {"small": {"context_window": 30_000}, "backup": {"context_window": 200_000}}
    client = await start_proxy(model={"fallback": ["small", "backup"]}, models=models)
    history = client.build_tool_history(50)
    await client.send_request(history)
    assert harness.requested_models == expected_models
    fallback_items = harness.fallback_scenario.requests[0].body[client.history_key]
    assert fallback_items[-len(history) :] == history


@each_api_once
async def test_compaction_can_be_disabled_for_model(harness, start_proxy):
    harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy(models={"*": {"disable": ["compact"]}})
    await expect_sdk_error(client.send_request(client.build_tool_history(50)))
    assert harness.requested_models == ["primary"]
    assert client.get_recovery_header("stop") == "disabled"


@parametrize_apis("chat")
@buffered_only
async def test_compaction_preserves_lone_surrogates_large_integers_and_unknown_fields(harness, start_proxy):
    scenario = harness.set_scenario(context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    first_message = {"role": "user", "content": "half \ud83d", "odd": 10**30}
    history = [first_message, *client.build_tool_history(50)]
    tools = [client.build_tool("read")]
    response = await harness.post({"model": "primary", "messages": history, "tools": tools, "seed": 2**70})
    assert response.status == 200
    compacted_body = scenario.requests[-1].body
    assert compacted_body["messages"][0] == first_message
    assert compacted_body["seed"] == 2**70


@buffered_only
async def test_clamped_output_limit_is_reused_on_later_turns(harness, start_proxy):
    scenario = harness.set_scenario(ModelOutput("Ok."), context_window=CONTEXT_WINDOW)
    client = await start_proxy()
    for step_count in range(40, 60):
        await client.send_request(client.build_tool_history(step_count, size=1000), limit=15_000)
    assert len(scenario.requests) == 22
    assert scenario.requests[-1].output_limit == CONTEXT_WINDOW // 4
    assert client.get_recovery_header("actions") == "compact,clamp"


@each_api_once
@pytest.mark.parametrize(
    "primary_settings",
    [{}, {"primary": {"context_window": CONTEXT_WINDOW}}],
    ids=["unknown_window", "configured_window"],
)
async def test_history_is_compacted_when_larger_fallback_fails(harness, start_proxy, primary_settings):
    harness.set_scenario(context_window=CONTEXT_WINDOW)
    harness.fallback_scenario.persistent_fault = HttpError(401, "Incorrect API key.")
    models = primary_settings | {"backup": {"context_window": 200_000}}
    client = await start_proxy(model={"fallback": "backup"}, models=models)
    result = await client.send_request(client.build_tool_history(50))
    assert result.model == "primary"
    assert harness.requested_models.count("backup") == 1
