"""These tests check that compaction removes only complete old turns of a chat if the model cannot call tools."""

import json

import pytest

from tests.support.harness import buffered_chat_only, each_api_once, expect_sdk_error, parametrize_apis
from tests.support.histories import FILLER_TEXT, build_file_reads
from tests.support.rejections import build_tool
from tests.support.sdk_clients import TASK_PROMPT

CONTEXT_WINDOW = 4000
LAST_QUESTION = "How many are there in all?"
CHAT_TURNS = [(f"Question {index}?", f"Answer {index}. {FILLER_TEXT * 8}") for index in range(60)]
DOCUMENT_TURNS = [(f"Part {index}: {FILLER_TEXT * 40}", "Received.") for index in range(10)]
# Each of these histories exceeds the context window, and the last question depends on the content that would be lost.
REQUIRED_TURNS_BY_NAME = {
    "document_in_parts": DOCUMENT_TURNS,
    "summarized_document_parts": [(part, f"Noted. {FILLER_TEXT * 4}") for part, _ in DOCUMENT_TURNS],
    "labeled_examples": [(f"Ticket {index}: {FILLER_TEXT}", f"label_{index}") for index in range(300)],
    "json_examples": [(f"Ticket {index}", json.dumps({"reason": FILLER_TEXT * 8})) for index in range(60)],
    "newest_response": [*CHAT_TURNS[:5], ("List the ledger.", FILLER_TEXT * 400)],
    "document_after_chat": CHAT_TURNS + DOCUMENT_TURNS,
}


@pytest.fixture
def scenario(harness):
    return harness.set_scenario(context_window=CONTEXT_WINDOW)


def build_history(client, turns):
    """Return a history of the `(question, answer)` pairs in `turns`, followed by `LAST_QUESTION`."""
    history = []
    for question, answer in turns:
        history += [client.build_user_message(question), client.build_assistant_message(answer)]
    return [*history, client.build_user_message(LAST_QUESTION)]


def get_sent_turns(scenario):
    """Return the `(question, answer)` pairs of the last request, without the removal note."""
    turns = [turn for turn in scenario.requests[-1].turns if turn.role != "system"]
    texts = [turn.text.partition("\n\n<removed_history>")[0] for turn in turns]
    return list(zip(texts[:-1:2], texts[1::2], strict=True))


@buffered_chat_only
@pytest.mark.parametrize("turns", REQUIRED_TURNS_BY_NAME.values(), ids=REQUIRED_TURNS_BY_NAME)
async def test_required_content_that_exceeds_window_returns_provider_error(scenario, start_proxy, turns):
    client = await start_proxy()
    await expect_sdk_error(client.send_request(build_history(client, turns)))
    assert client.get_recovery_header("stop") == "does_not_fit"
    assert len(scenario.requests) == 1


@each_api_once
async def test_document_in_parts_reaches_fallback_unchanged(harness, scenario, start_proxy):
    client = await start_proxy(model={"fallback": "backup"})
    await client.send_request(build_history(client, DOCUMENT_TURNS))
    assert get_sent_turns(harness.fallback_scenario) == DOCUMENT_TURNS


@buffered_chat_only
@pytest.mark.parametrize("tool_choice", ["none", {"type": "function", "function": {"name": "read"}}], ids=str)
async def test_document_is_not_compacted_when_tool_is_only_an_output_format(scenario, start_proxy, tool_choice):
    client = await start_proxy()
    history = build_history(client, DOCUMENT_TURNS)
    await expect_sdk_error(client.send_request(history, tools=[build_tool(client)], tool_choice=tool_choice))
    assert len(scenario.requests) == 1


@each_api_once
async def test_chat_keeps_first_turn_and_newest_turns_unedited(scenario, start_proxy):
    client = await start_proxy()
    await client.send_request(build_history(client, CHAT_TURNS))
    first_turn, *later_turns = get_sent_turns(scenario)
    assert first_turn == CHAT_TURNS[0]
    assert len(later_turns) > 5
    assert later_turns == CHAT_TURNS[-len(later_turns) :]


@buffered_chat_only
async def test_next_turn_of_chat_reuses_plan(scenario, start_proxy):
    client = await start_proxy()
    await client.send_request(build_history(client, CHAT_TURNS[:-1]))
    compacted_turns = get_sent_turns(scenario)
    await client.send_request(build_history(client, CHAT_TURNS))
    assert get_sent_turns(scenario) == [*compacted_turns, CHAT_TURNS[-1]]
    assert len(scenario.requests) == 3


@buffered_chat_only
async def test_opening_examples_and_files_are_kept_while_old_chat_is_dropped(scenario, start_proxy):
    examples = [("Example 1", FILLER_TEXT * 3), ("Example 2", FILLER_TEXT * 4), ("This is a new project.", "Ok.")]
    file_turn = (f"app.py\n{FILLER_TEXT * 20}", "Ok.")
    client = await start_proxy()
    await client.send_request(build_history(client, [*examples, file_turn, *CHAT_TURNS]))
    assert get_sent_turns(scenario)[:4] == [*examples, file_turn]


@buffered_chat_only
async def test_plan_for_request_with_tools_is_not_applied_without_them(scenario, start_proxy):
    client = await start_proxy()
    history = [client.build_user_message(TASK_PROMPT), *build_file_reads(client, range(20))]
    await client.send_request(history, tools=[build_tool(client)])
    await expect_sdk_error(client.send_request([*history, client.build_user_message(LAST_QUESTION)], tools=[]))
    assert scenario.requests[-1].raw_body == client.request_bodies[-1]


@parametrize_apis("responses")
async def test_tools_in_history_item_allow_compaction_of_tool_results(scenario, start_proxy):
    client = await start_proxy()
    tools_item = {"type": "additional_tools", "role": "developer", "tools": [build_tool(client)]}
    history = [tools_item, client.build_user_message(TASK_PROMPT), *build_file_reads(client, range(20))]
    await client.send_request(history, tools=[])
    assert client.get_recovery_header("actions") == "compact"
