"""Test the requests that follow a compaction by the provider, whose summary only that provider can read."""

import gzip
import json

from proxy.mock_provider import RawResponse
from proxy.protocol.sse import encode_named_frame
from tests.integration.continuity.helpers import OUTAGE, list_texts
from tests.support.harness import buffered_only, parametrize_apis
from tests.support.sdk_clients import CLIENT_API_KEY

pytestmark = [parametrize_apis("responses"), buffered_only]

CLIENT_HEADERS = {"authorization": f"Bearer {CLIENT_API_KEY}"}


def build_message(role, text):
    return {"role": role, "content": text}


async def compact_with_trigger(harness, primary, history, encrypted_content):
    """Compact `history` as Codex does, and return the compaction item in the form that Codex sends it back."""
    item = {"type": "compaction", "encrypted_content": encrypted_content}
    response = {"id": f"resp_{encrypted_content}", "status": "completed", "output": []}
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"id": "cmp_1"}},
        {"type": "response.output_item.done", "output_index": 0, "item": item | {"id": "cmp_1"}},
        {"type": "response.completed", "response": response},
    ]
    primary.faults = [RawResponse([encode_named_frame(event) for event in events])]
    body = {"model": "primary", "stream": True, "store": False, "input": [*history, {"type": "compaction_trigger"}]}
    await harness.post(body, "/v1/responses", headers=CLIENT_HEADERS)
    return item


async def test_fallback_gets_items_behind_nested_compactions_once(harness, start_with_fallback, primary, fallback):
    client = await start_with_fallback("chat")
    first, second, third = [build_message("user", f"question {number}") for number in (1, 2, 3)]
    older_item = await compact_with_trigger(harness, primary, [first, build_message("assistant", "answer 1")], "a")
    history = [first, older_item, second, build_message("assistant", "answer 2")]
    newer_item = await compact_with_trigger(harness, primary, history, "b")

    primary.faults = list(OUTAGE)
    await client.send_request([first, second, newer_item, third], store=False)
    assert list_texts(fallback.requests[-1]) == ["question 1", "answer 1", "question 2", "answer 2", "question 3"]

    await client.send_request([first, second, newer_item, third], store=False)
    assert primary.requests[-1].raw_body == client.request_bodies[-1]


async def test_fallback_gets_items_behind_output_of_compact_endpoint(harness, start_with_fallback, primary, fallback):
    client = await start_with_fallback("messages")
    question = build_message("user", "question 1")
    output = [question, {"type": "compaction", "id": "cmp_1", "encrypted_content": "a"}]
    content = gzip.compress(json.dumps({"id": "resp_compact", "output": output}).encode())
    primary.faults = [RawResponse([content], headers={"content-type": "application/json", "content-encoding": "gzip"})]
    body = {"model": "primary", "input": [question, build_message("assistant", "answer 1")]}
    await harness.post(body, "/v1/responses/compact", headers=CLIENT_HEADERS)

    primary.faults = list(OUTAGE)
    await client.send_request([*output, build_message("user", "question 2")])
    assert list_texts(fallback.requests[-1]) == ["question 1", "answer 1", "question 2"]


async def test_unknown_compaction_item_is_not_translated(start_with_fallback, primary, fallback):
    client = await start_with_fallback("chat")
    primary.faults = list(OUTAGE)
    await client.send_request([{"type": "compaction", "encrypted_content": "a"}, build_message("user", "question 2")])
    assert fallback.requests == []
