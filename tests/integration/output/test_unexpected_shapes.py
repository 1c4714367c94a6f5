"""An upstream response in which one value is missing or has an unexpected type never causes an internal error."""

import json
from contextlib import suppress

import pytest

from proxy.mock_provider import ModelOutput, RawResponse, StreamFault, ToolCall
from tests.support.frames import parse_events
from tests.support.json_mutations import MISSING, generate_mutations


def build_raw_response(documents, stream):
    """Return `documents` as stream events if `stream` is true, else the first document as a JSON body."""
    if stream:
        frames = [b"data: %s\n\n" % json.dumps(document).encode() for document in documents]
        return RawResponse([b"".join(frames)])
    body = documents[0] if documents else None
    return RawResponse([json.dumps(body).encode()], headers={})


@pytest.mark.parametrize(
    "earlier_faults", [[], [StreamFault("length", after_tokens=2)]], ids=["first_attempt", "continuation"]
)
async def test_mutated_response_causes_no_internal_error(harness, start_proxy, stream, earlier_faults, log_events):
    scenario = harness.set_scenario(ModelOutput("One two", (ToolCall("write", '{"a":1}'),), reasoning="Hm"))
    client = await start_proxy(
        retry={"max_retries": 0}, output={"escalation_factor": 1}, models={"*": {"disable": "probe"}}
    )
    await client.send_request()
    valid_body = scenario.requests[0].response_body
    documents = parse_events(valid_body) if stream else [json.loads(valid_body)]

    for mutation in generate_mutations(documents, (MISSING, None, [7])):
        scenario.faults = [*earlier_faults, build_raw_response(mutation, stream)]
        with suppress(ConnectionError):
            await harness.post(client.request_bodies[0], client.path)

    error_locations = {tuple(event["where"][-2:]) for event in log_events if event["event"] == "proxy_error"}
    assert error_locations == set()
