"""These tests check that a history is parsed only if an edit needs it, and never entirely on the event loop."""

import threading

import msgspec
import pytest

from proxy.core import jsonio
from proxy.mock_provider import StreamFault
from tests.support.harness import buffered_chat_only

MIN_HISTORY_BYTES = 150_000


def is_event_loop_thread():
    return threading.current_thread() is threading.main_thread()


@buffered_chat_only
async def test_field_edit_preserves_history_bytes(harness, start_proxy):
    scenario = harness.set_scenario(unsupported_parameters=("seed",))
    await start_proxy(models={"*": {"set": {"top_p": 0.5}}})
    history = b'[ {"role": "user",  "content": "caf\\u00e9", "weight": 1.50} ]'

    response = await harness.post(b'{"model": "primary", "messages": %b, "seed": 1}' % history)

    assert response.status == 200
    assert scenario.requests[-1].raw_body == b'{"model":"primary","messages":%b,"top_p":0.5}' % history


@pytest.fixture
def histories_encoded_on_loop(monkeypatch):
    """Return a list that receives the length of each parsed history that the event loop's thread encodes."""
    history_lengths = []
    original_dumps = jsonio.dumps

    def record_dumps(value, **options):
        history = value.get("messages") if isinstance(value, dict) else None
        if isinstance(history, list) and is_event_loop_thread():
            history_lengths.append(len(history))
        return original_dumps(value, **options)

    monkeypatch.setattr(jsonio, "dumps", record_dumps)
    return history_lengths


@pytest.mark.parametrize(
    ("text", "settings", "faults"),
    [
        ("half \ud83d", {"output": {"default_max_tokens": 1000}}, []),
        ("half \ud83d", {"models": {"*": {"set": {"top_p": 0.5}}}}, []),
        ("valid", {}, [StreamFault("length", after_tokens=20)]),
    ],
    ids=["lone surrogate with default limit", "lone surrogate with set", "continuation"],
)
async def test_edit_that_encodes_every_item_runs_in_thread(harness, histories_encoded_on_loop, text, settings, faults):
    scenario = harness.set_scenario(faults=faults.copy())
    await harness.start_proxy(**settings)
    history = [{"role": "user", "content": f"{text} " + "x" * 1000}] * 300

    response = await harness.post({"model": "primary", "messages": history, "stream": True})

    assert response.status == 200
    assert len(scenario.requests) == 1 + len(faults)
    assert scenario.requests[-1].body["messages"][:300] == history
    assert histories_encoded_on_loop == []


@buffered_chat_only
async def test_cached_plan_avoids_full_parse_and_full_parses_run_in_thread(harness, start_proxy, monkeypatch):
    scenario = harness.set_scenario(context_window=40_000)
    client = await start_proxy()
    is_on_loop_by_parse = []
    original_loads = jsonio.loads

    def record_loads(data):
        # The type excludes the mock provider's own parse of the body.
        if isinstance(data, msgspec.Raw) and len(data) > MIN_HISTORY_BYTES:
            is_on_loop_by_parse.append(is_event_loop_thread())
        return original_loads(data)

    monkeypatch.setattr(jsonio, "loads", record_loads)
    has_full_parse_by_turn = []
    # The first turn is rejected, the second finds the plan, two reuse it by prefix, and the last exceeds its budget.
    for step_count in (80, 81, 82, 83, 130):
        previous_parse_count = len(is_on_loop_by_parse)
        await client.send_request(client.build_tool_history(step_count, size=4000))
        assert scenario.requests[-1].was_accepted
        has_full_parse_by_turn.append(len(is_on_loop_by_parse) > previous_parse_count)

    assert has_full_parse_by_turn == [True, True, False, False, True]
    assert len(scenario.requests) == 6
    assert not any(is_on_loop_by_parse)
