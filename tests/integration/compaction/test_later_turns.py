"""A checkpoint lets the proxy parse only part of a later turn. It must find the same plan as a full parse would."""

import json

import pytest

from proxy.mock_provider import HttpError, ModelOutput
from tests.support.harness import buffered_only, parametrize_apis

CONTEXT_WINDOW = 20_000
# These are options for `json.dumps` that encode the same body as different bytes.
JSON_FORMATS = (
    {"separators": (",", ":"), "ensure_ascii": False},
    {"ensure_ascii": True},
    {"indent": 2, "ensure_ascii": False},
)

pytestmark = buffered_only


class Conversation:
    """This helper sends turns with exact control over their JSON encoding, which an SDK does not allow."""

    def __init__(self, harness, client):
        self.scenario = harness.set_scenario(ModelOutput("Ok."), context_window=CONTEXT_WINDOW)
        self.client = client
        self._harness = harness

    def build_body(self, step_count, **fields):
        history = self.client.build_tool_history(step_count, size=1000)
        history[0] = self.client.build_user_message("Répare 模块.")
        body = {"model": "primary", "tools": [self.client.build_tool("read")], self.client.limit_field: 100}
        return body | {self.client.history_key: history} | fields

    async def send_turn(self, body, **json_format):
        """Send `body`, which is bytes or a JSON object, and return the first request that the provider received."""
        raw_body = body if isinstance(body, bytes) else json.dumps(body, **json_format).encode()
        first_index = len(self.scenario.requests)
        await self._harness.post(raw_body, self.client.path)
        return self.scenario.requests[first_index]

    async def create_checkpoint(self, body):
        """Send `body` three times: to build a plan, to create a checkpoint, and to use it. Return the last request."""
        requests = [await self.send_turn(body) for _ in range(3)]
        assert [request.was_accepted for request in requests] == [False, True, True]
        return requests[-1]


@pytest.fixture
async def conversation(harness, start_proxy):
    return Conversation(harness, await start_proxy())


async def test_later_turn_appends_to_compacted_history_in_any_json_format(conversation):
    history_key = conversation.client.history_key
    first_body = conversation.build_body(50)
    await conversation.send_turn(first_body)
    compacted_body = conversation.scenario.requests[-1].body
    for turn in range(7):
        # The history and the format change on every second turn. The last two turns also reverse the field order.
        body = conversation.build_body(51 + turn // 2)
        json_format = JSON_FORMATS[turn // 2 % len(JSON_FORMATS)]
        reordered_body = dict(sorted(body.items(), reverse=turn > 4))
        request = await conversation.send_turn(reordered_body, **json_format)
        new_items = body[history_key][len(first_body[history_key]) :]
        assert request.body == compacted_body | {history_key: compacted_body[history_key] + new_items}


@pytest.mark.parametrize("step", [0, 25, 48])
async def test_plan_is_not_reused_after_one_character_changes(conversation, step):
    await conversation.create_checkpoint(conversation.build_body(50))
    raw_body = json.dumps(conversation.build_body(51)).encode()
    edited_body = raw_body.replace(b"end of step %d" % step, b"End of step %d" % step, 1)
    assert edited_body != raw_body
    request = await conversation.send_turn(edited_body)
    assert request.raw_body == edited_body


@parametrize_apis("responses", "messages")
async def test_plan_is_not_reused_after_instructions_change(conversation, api):
    field = {"responses": "instructions", "messages": "system"}[api]
    await conversation.create_checkpoint(conversation.build_body(50, **{field: "Be brief."}))
    body = conversation.build_body(51, **{field: "Be BRIEF."})
    request = await conversation.send_turn(body)
    assert request.body == body


@parametrize_apis("responses")
async def test_turn_with_server_side_reference_is_sent_uncompacted(conversation):
    await conversation.create_checkpoint(conversation.build_body(50))
    body = conversation.build_body(51)
    body["input"].append({"type": "item_reference", "id": "msg_1"})
    request = await conversation.send_turn(body)
    assert request.body == body


async def test_turn_with_new_item_of_unexpected_shape_is_sent_uncompacted(conversation):
    await conversation.create_checkpoint(conversation.build_body(50))
    body = conversation.build_body(51)
    body[conversation.client.history_key].append({"role": "user", "content": "Hi", "name": 7})
    request = await conversation.send_turn(body)
    assert request.body == body


async def test_alternating_branches_each_use_their_own_latest_plan(conversation):
    short_body = conversation.build_body(50)
    long_body = conversation.build_body(80)
    expected_short_request = await conversation.create_checkpoint(short_body)
    await conversation.send_turn(long_body)
    expected_long_request = conversation.scenario.requests[-1]
    for _ in range(2):
        long_request = await conversation.send_turn(long_body)
        assert long_request.raw_body == expected_long_request.raw_body
        short_request = await conversation.send_turn(short_body)
        assert short_request.raw_body == expected_short_request.raw_body


async def test_byte_limit_is_met_when_client_json_is_indented(conversation):
    error = HttpError(413, "The body exceeds the maximum of 40000 bytes.")
    conversation.scenario.persistent_fault = lambda request: error if len(request.raw_body) > 40_000 else None
    first_requests = []
    for step_count in (50, 51, 52):
        first_requests.append(await conversation.send_turn(conversation.build_body(step_count), indent=100))
    assert [request.was_accepted for request in first_requests] == [False, True, True]
    assert len(conversation.scenario.requests) == 4
