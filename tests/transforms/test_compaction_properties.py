"""These tests check invariants of compaction and of tool result pairing on random histories."""

import copy
import random
from itertools import pairwise

from hypothesis import example, given
from hypothesis import strategies as st

from proxy.core import jsonio
from proxy.mock_provider.requests import check_tool_call_pairing, parse_turns
from proxy.protocol.history_editor import Role
from proxy.protocol.tokens import TokenEstimator, estimate_text_tokens
from proxy.transforms.compaction import (
    build_plan,
    build_record_chunks,
    compute_byte_budget,
    compute_client_summary_budget,
    compute_plan_key,
    compute_window_budget,
    find_plan_by_content,
)
from proxy.transforms.repairs.history import pair_tool_results
from tests.support.histories import build_request_body, create_message_builder
from tests.support.sdk_clients import SDK_CLIENTS

APIS = st.sampled_from(list(SDK_CLIENTS))
SEEDS = st.integers(0, 10**9)
# This is the size limit as a fraction of the request's size.
SIZE_FRACTIONS = st.floats(0.05, 1)
FILLER_TEXTS = ("lorem ipsum ", "x = f(y);\n", "你好世界。", "\u2028\ud83d ", "0")

# Compaction must keep these items, which are system items or have an unknown type.
UNKNOWN_ITEMS = {
    "chat": [{"role": "developer", "content": None}, {"role": "critic", "content": [{"type": "verdict"}]}],
    "responses": [{"type": "configuration_update"}, {"type": "novelty", "payload": [7]}, {"role": "critic"}],
    "messages": [{"role": "system", "output_config": {"effort": "low"}}, {"role": "critic", "content": None}],
}
# These message groups are valid but contain no text.
EMPTY_MESSAGE_PAIRS = [
    [{"role": "assistant"}, {"role": "user"}],
    [{"role": "assistant", "content": None}, {"role": "user", "content": None}],
    [{"role": "assistant", "content": [{"type": "novelty"}]}, {"role": "user", "content": [{}]}],
]
EMPTY_GROUPS = {
    "chat": [
        *EMPTY_MESSAGE_PAIRS,
        [{"role": "assistant", "tool_calls": [{"id": "a"}]}, {"role": "tool", "tool_call_id": "a"}],
    ],
    "responses": [
        *EMPTY_MESSAGE_PAIRS,
        [{"type": "novel_call", "call_id": "a"}, {"type": "novel_call_output", "call_id": "a", "output": {"a": 1}}],
        [{"type": "function_call", "call_id": "a"}, {"type": "function_call_output", "call_id": "a"}],
    ],
    "messages": [
        *EMPTY_MESSAGE_PAIRS,
        [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": None}]},
        ],
    ],
}


def generate_text(rng, label):
    filler = rng.choice(FILLER_TEXTS)
    repeat_count = int(rng.lognormvariate(2.5, 1.6))
    return f"{label} {filler * repeat_count}"


def generate_history(api, rng):
    """Return a valid random history with text messages, images, reasoning items and parallel tool calls."""
    client = create_message_builder(api)
    history = []
    for index in range(rng.randint(1, 2)):
        history.append(client.build_user_message(generate_text(rng, f"opening {index}")))
    for turn in range(rng.randint(1, 30)):
        if api == "responses" and rng.random() < 0.3:
            history.append({"type": "reasoning", "id": f"rs_{turn}", "encrypted_content": "QUJD" * 50})
        if rng.random() < 0.35:
            history += generate_message_pair(client, rng, turn)
        else:
            history += generate_tool_exchange(client, rng, turn)
    return history


def generate_message_pair(client, rng, turn):
    if rng.random() < 0.2:
        user_content = [client.build_image_part("image/png", "QUJD" * 500)]
    else:
        user_content = generate_text(rng, f"user {turn}")
    assistant_text = generate_text(rng, f"reply {turn}")
    return [client.build_assistant_message(assistant_text), client.build_user_message(user_content)]


def generate_tool_exchange(client, rng, turn):
    outputs = {f"call_{turn}_{index}": generate_text(rng, "result") for index in range(rng.randint(1, 3))}
    assistant_text = rng.choice([None, generate_text(rng, f"reply {turn}")])
    items = client.build_tool_exchange(outputs, text=assistant_text)
    if client.api == "messages" and rng.random() < 0.2:
        items[-1]["content"].append({"type": "text", "text": generate_text(rng, f"user {turn}")})
    return items


def insert_unusual_items(api, history, rng):
    """Return `history` with unknown items and empty groups between its groups, and the list of the unknown items."""
    editor = build_request_body(api, []).api.history_editor
    items = []
    unknown_items = []
    for previous_item, item in pairwise([history[0], *history]):
        starts_group = editor.get_role(item) is Role.ASSISTANT and editor.get_role(previous_item) is not Role.ASSISTANT
        if starts_group and rng.random() < 0.3:
            unknown_item = rng.choice(UNKNOWN_ITEMS[api]) | {"number": len(unknown_items)}
            unknown_items.append(unknown_item)
            items.append(unknown_item)
        elif starts_group and rng.random() < 0.3:
            items += rng.choice(EMPTY_GROUPS[api])
        items.append(item)
    return items, unknown_items


def generate_request(api, seed):
    return build_request_body(api, generate_history(api, random.Random(seed)))


def estimate_tokens(request):
    return TokenEstimator(request.api).estimate_request(request)


def compute_window(request, size_fraction):
    return max(int(estimate_tokens(request) * size_fraction), 8)


def build_plan_for_window(request, window, keep_tail_messages=0):
    return build_plan(request, compute_window_budget(window, output_limit=None, scale=1), keep_tail_messages)


def count_repeated_roles(items):
    """Return the number of user and assistant messages that directly follow a message with the same role."""
    roles = [item.get("role") for item in items]
    return sum(first == second and first in ("user", "assistant") for first, second in pairwise(roles))


def get_texts(request, role):
    return [turn.text for turn in parse_turns(request.parsed) if turn.role == role]


def create_lookup(cache):
    return lambda keys: next((cache[key] for key in keys if key in cache), None)


@given(APIS, SEEDS, SIZE_FRACTIONS, st.integers(0, 8))
def test_compacted_request_is_smaller_valid_and_deterministic(api, seed, size_fraction, keep_tail_messages):
    request = generate_request(api, seed)
    original_body = copy.deepcopy(request.parsed)
    window = compute_window(request, size_fraction)
    plan = build_plan_for_window(request, window, keep_tail_messages)
    assert request.parsed == original_body
    if plan is None:
        return
    compacted = plan.compact_request(request)
    assert estimate_tokens(compacted) < estimate_tokens(request)
    assert estimate_tokens(compacted) <= window
    second_plan = build_plan_for_window(request, window, keep_tail_messages)
    assert second_plan.compact_request(request).raw == compacted.raw

    history_key = request.api.history_key
    assert jsonio.omit_keys(compacted.parsed, history_key) == jsonio.omit_keys(original_body, history_key)
    check_tool_call_pairing(parse_turns(compacted.parsed))
    assert count_repeated_roles(compacted.items) <= count_repeated_roles(request.items)
    for index, item in enumerate(request.items):
        if item.get("type") == "reasoning":
            # A reasoning item is kept or dropped together with the item that follows it.
            assert (index in plan.kept_indexes) == (index + 1 in plan.kept_indexes)


@given(APIS, SEEDS, SIZE_FRACTIONS)
def test_compaction_keeps_pinned_messages_and_never_moves_text_to_another_role(api, seed, size_fraction):
    request = generate_request(api, seed)
    plan = build_plan_for_window(request, compute_window(request, size_fraction))
    if plan is None:
        return
    compacted = plan.compact_request(request)
    original_turns = parse_turns(request.parsed)
    compacted_turns = parse_turns(compacted.parsed)
    preamble_length = [turn.role for turn in original_turns].index("assistant")
    for index in range(preamble_length):
        assert compacted_turns[index].text.startswith(original_turns[index].text)
    assert get_texts(compacted, "user")[-1].startswith(get_texts(request, "user")[-1])
    assert compacted_turns[-1].role == original_turns[-1].role
    assert compacted_turns[-1].result_call_id == original_turns[-1].result_call_id

    original_assistant_texts = get_texts(request, "assistant")
    for text in get_texts(compacted, "assistant"):
        assert any(original_text.startswith(text) for original_text in original_assistant_texts)
    user_text = "".join(get_texts(compacted, "user"))
    assert "result " not in user_text
    expected_note_count = 1 if len(compacted.items) < len(request.items) else 0
    assert user_text.count("<removed_history>") == expected_note_count


@given(APIS, SEEDS)
def test_all_user_text_is_kept_when_window_has_space_for_it(api, seed):
    request = generate_request(api, seed)
    user_turns = [turn for turn in parse_turns(request.parsed) if turn.role == "user"]
    user_tokens = sum(estimate_text_tokens(turn.text) + 1100 * len(turn.images) + 30 for turn in user_turns)
    plan = build_plan_for_window(request, window=int(2 * user_tokens) + 6000)
    if plan is None:
        return
    kept_text = "".join(get_texts(plan.compact_request(request), "user"))
    for turn in user_turns:
        assert turn.text in kept_text


@given(APIS, SEEDS, SIZE_FRACTIONS)
def test_later_turn_finds_plan_and_extends_same_prefix(api, seed, size_fraction):
    history = generate_history(api, random.Random(seed))
    request = build_request_body(api, history)
    plan = build_plan_for_window(request, compute_window(request, size_fraction))
    if plan is None:
        return
    new_items = create_message_builder(api).build_tool_exchange({"call_next": "more"}, "On we go.")
    later_request = build_request_body(api, history + new_items)
    lookup = create_lookup({compute_plan_key(plan, request): plan})
    assert find_plan_by_content(later_request, lookup).plan is plan
    assert plan.compact_request(later_request).items == plan.compact_request(request).items + new_items


@given(APIS, SEEDS, SIZE_FRACTIONS)
def test_checkpoint_avoids_full_parse_and_gives_same_result(api, seed, size_fraction):
    # A body with a lone surrogate is always parsed in full.
    history = jsonio.replace_lone_surrogates({"items": generate_history(api, random.Random(seed))})["items"]
    request = build_request_body(api, history)
    plan = build_plan_for_window(request, compute_window(request, size_fraction))
    if plan is None:
        return
    cache = {compute_plan_key(plan, request): plan}
    history += create_message_builder(api).build_tool_exchange({"call_next": "more"}, "On we go.")
    without_checkpoint = build_request_body(api, history)
    with_checkpoint = build_request_body(api, history)
    for later_request in (without_checkpoint, with_checkpoint):
        match = find_plan_by_content(later_request, create_lookup(cache))
        assert match.plan is plan
        cache.update(match.checkpoints)
    assert plan.compact_request(with_checkpoint).raw == plan.compact_request(without_checkpoint).raw
    assert plan.estimate_growth(with_checkpoint) == plan.estimate_growth(without_checkpoint)
    # `value` is the cached property that parses the entire history.
    assert "value" in vars(without_checkpoint.history)
    assert "value" not in vars(with_checkpoint.history)


@given(APIS, SEEDS, SIZE_FRACTIONS)
@example("chat", 4242, 0.6875)  # Only the JSON syntax around the items puts this request over the limit.
def test_compacted_request_is_within_byte_limit(api, seed, size_fraction):
    request = generate_request(api, seed)
    max_bytes = int(request.size_bytes * size_fraction) + 1
    plan = build_plan(request, compute_byte_budget(max_bytes), keep_tail_messages=5)
    # With a lone surrogate, all non-ASCII text of the body is encoded with escapes, which the estimate omits.
    if plan and b"ud83d" not in request.raw:
        assert len(plan.compact_request(request).raw) <= max_bytes


@given(APIS, SEEDS, SIZE_FRACTIONS, st.booleans())
def test_unknown_items_are_kept_unchanged(api, seed, size_fraction, is_client_summary):
    rng = random.Random(seed)
    history, unknown_items = insert_unusual_items(api, generate_history(api, rng), rng)
    request = build_request_body(api, history)
    window = int(estimate_tokens(request) * size_fraction) + 8
    budget = compute_window_budget(window, output_limit=None, scale=1)
    if is_client_summary:
        budget = compute_client_summary_budget(budget)
    plan = build_plan(request, budget, keep_tail_messages=5, reserve_summary=True)
    if plan is None:
        return
    # Building the summary input must not raise for the nonstandard items.
    build_record_chunks(request, plan.unsummarized_indexes, chunk_tokens=1000, max_chunks=4)
    compacted = plan.replace_summary("The gist.").compact_request(request)
    assert [item for item in compacted.items if "number" in item] == unknown_items


@given(APIS, SEEDS)
def test_pairing_repairs_incomplete_history_and_leaves_valid_history_unchanged(api, seed):
    rng = random.Random(seed)
    history = generate_history(api, rng)
    valid_request = build_request_body(api, history)
    assert pair_tool_results(valid_request, "") is valid_request

    incomplete_request = build_request_body(api, [item for item in history if rng.random() < 0.8])
    repaired_turns = parse_turns(pair_tool_results(incomplete_request, "").parsed)
    check_tool_call_pairing(repaired_turns)
    repaired_text = "".join(turn.text for turn in repaired_turns)
    for text in get_texts(incomplete_request, "user"):
        assert text in repaired_text
