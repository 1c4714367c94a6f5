"""These tests cover the detection of clients that compact their own history, and their summary requests."""

import pytest

from proxy.mock_provider.requests import check_tool_call_pairing, parse_turns
from proxy.protocol.tokens import TokenEstimator
from proxy.transforms.compaction import (
    OverflowBehavior,
    build_plan,
    compute_client_summary_budget,
    compute_conversation_key,
    compute_window_budget,
    get_overflow_behavior,
    is_client_summary_request,
)
from tests.support.histories import (
    FILLER_TEXT,
    build_chat_history,
    build_file_read,
    build_file_reads,
    build_request_body,
    create_message_builder,
)
from tests.support.sdk_clients import TASK_PROMPT

CLAUDE_CODE = {b"user-agent": b"claude-cli/2.1.358 (external, sdk-cli)", b"x-claude-code-session-id": b"one"}
CODEX = {b"user-agent": b"codex_exec/0.177.4", b"x-codex-turn-metadata": b'{"request_kind":"turn"}'}
OPENCODE = {b"user-agent": b"opencode/1.19.6 ai-sdk/provider-utils/4.0.23"}
SUMMARY_PROMPT = "CRITICAL: Respond with TEXT ONLY. Sum up the work."
CONTEXT_WINDOW = 20_000


def build_user_message(content):
    return {"role": "user", "content": content}


TASK_MESSAGE = build_user_message(TASK_PROMPT)


@pytest.mark.parametrize(
    ("headers", "expected_behavior"),
    [
        (CLAUDE_CODE, OverflowBehavior.COMPACTS_ON_ERROR),
        (CODEX, OverflowBehavior.COMPACTS_ON_USAGE),
        ({b"originator": b"codex_cli_rs"}, OverflowBehavior.COMPACTS_ON_USAGE),
        (OPENCODE, OverflowBehavior.COMPACTS_ON_USAGE),
        (OPENCODE | {b"originator": b"opencode"}, OverflowBehavior.COMPACTS_ON_USAGE),
        ({b"user-agent": b"pi/1.11"}, OverflowBehavior.COMPACTS_ON_USAGE),
        ({b"user-agent": b"AsyncAnthropic/Python 2.25.0"}, OverflowBehavior.UNKNOWN),
        ({}, OverflowBehavior.UNKNOWN),
    ],
)
def test_client_is_identified_by_headers(headers, expected_behavior):
    assert get_overflow_behavior(headers) is expected_behavior


@pytest.mark.parametrize(
    ("headers", "api", "history", "is_summary"),
    [
        (CLAUDE_CODE, "messages", [build_user_message(SUMMARY_PROMPT)], True),
        (
            CLAUDE_CODE,
            "messages",
            [build_user_message([{"type": "tool_result"}, {"type": "text", "text": SUMMARY_PROMPT}])],
            True,
        ),
        (CLAUDE_CODE | {b"x-claude-code-request-class": b"compaction"}, "messages", [TASK_MESSAGE], True),
        (CLAUDE_CODE, "messages", [build_user_message(f"What does this mean? {SUMMARY_PROMPT}")], False),
        (
            CLAUDE_CODE,
            "messages",
            [TASK_MESSAGE, *create_message_builder("messages").build_tool_exchange({"call": SUMMARY_PROMPT})],
            False,
        ),
        ({}, "messages", [build_user_message(SUMMARY_PROMPT)], False),
        (CODEX | {b"x-codex-turn-metadata": b'{"request_kind": "compaction"}'}, "responses", [TASK_MESSAGE], True),
        (CODEX, "responses", [build_user_message("You are performing a CONTEXT CHECKPOINT COMPACTION.")], True),
        (CODEX, "responses", [TASK_MESSAGE, {"type": "compaction_trigger"}], True),
        (CODEX, "responses", [TASK_MESSAGE], False),
        (OPENCODE, "chat", [build_user_message("You are a context summarization agent.")], False),
    ],
)
def test_summary_request_is_distinguished_from_ordinary_turn(headers, api, history, is_summary):
    assert is_client_summary_request(headers, build_request_body(api, history)) is is_summary


def test_opencode_summary_request_is_identified_by_system_prompt(api):
    request = build_request_body(api, [TASK_MESSAGE], system="You are a context summarization agent.")
    assert is_client_summary_request(OPENCODE, request)


def test_conversation_key_changes_only_with_initial_messages_or_session(api):
    def compute_key(history, headers=CLAUDE_CODE):
        return compute_conversation_key(headers, build_request_body(api, history))

    history = build_chat_history(create_message_builder(api), 3)
    part_with_breakpoint = {"type": "text", "text": TASK_PROMPT, "cache_control": {"type": "ephemeral"}}
    key = compute_key(history)
    assert compute_key(history[:3]) == key
    assert compute_key([build_user_message([part_with_breakpoint])]) == key
    assert compute_key([build_user_message("Summary: the invoices are ported."), *history[1:]]) != key
    assert compute_key(history, CLAUDE_CODE | {b"x-claude-code-session-id": b"two"}) != key


def build_120_steps(client):
    return [TASK_MESSAGE, *build_file_reads(client, range(120))]


def build_1000_steps(client):
    return [TASK_MESSAGE, *build_file_reads(client, range(1000))]


def build_large_tool_results(client):
    history = [TASK_MESSAGE]
    for step in range(3):
        history += build_file_read(client, step, f"log_{step}.txt", f"{step} {FILLER_TEXT * 1500}")
    return history


def build_long_assistant_messages(client):
    return build_chat_history(client, 6, size=30_000)


def build_long_user_messages(client):
    history = [TASK_MESSAGE]
    for turn in range(8):
        history.append(client.build_assistant_message("Go on."))
        history.append(build_user_message(f"Paste {turn}: {FILLER_TEXT * 1000}"))
    return history


def compact_summary_request(api, history):
    """Compact `history` as a client's summary request, assert that it nearly fills the window, and return its turns."""
    request = build_request_body(api, history)
    turn_budget = compute_window_budget(CONTEXT_WINDOW, output_limit=32_000, scale=1)
    plan = build_plan(request, compute_client_summary_budget(turn_budget), keep_tail_messages=5)
    compacted = plan.compact_request(request)
    token_count = TokenEstimator(request.api).estimate_request(compacted)
    assert 0.85 * CONTEXT_WINDOW < token_count < 0.95 * CONTEXT_WINDOW
    turns = parse_turns(compacted.parsed)
    check_tool_call_pairing(turns)
    return turns


@pytest.mark.parametrize(
    "build_history",
    [
        build_120_steps,
        build_1000_steps,
        build_large_tool_results,
        build_long_assistant_messages,
        build_long_user_messages,
    ],
)
def test_summary_request_fills_context_window(api, build_history):
    client = create_message_builder(api)
    history = [*build_history(client), client.build_assistant_message("Done."), build_user_message(SUMMARY_PROMPT)]
    turns = compact_summary_request(api, history)
    assert turns[1].text.startswith(TASK_PROMPT)
    assert turns[-1].text == SUMMARY_PROMPT


def test_summary_request_keeps_part_of_every_step(api):
    turns = compact_summary_request(api, build_120_steps(create_message_builder(api)))
    text = "".join(turn.text for turn in turns)
    for step in range(120):
        assert f"Output {step}:" in text


def test_single_message_summary_request_is_truncated_in_the_middle(api):
    message = build_user_message(f"{TASK_PROMPT} {FILLER_TEXT * 5000}{SUMMARY_PROMPT}")
    text = compact_summary_request(api, [message])[-1].text
    assert text.startswith(TASK_PROMPT)
    assert text.endswith(SUMMARY_PROMPT)
