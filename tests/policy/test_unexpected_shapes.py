"""These tests check that the policy raises nothing when any one value of a request is missing or mistyped."""

import json

from proxy.adapters import APIS_BY_NAME
from proxy.classify import ErrorDetails, Failure
from proxy.core.enums import FailureCategory
from proxy.policy import NextAttempt, decide_next_action
from proxy.policy.evaluate import select_continuation_style
from proxy.protocol.request import RequestBody
from proxy.splice import OutputProgress
from tests.support.json_mutations import generate_mutations
from tests.support.policy import (
    FALLBACK_SETTINGS,
    INTERRUPTED_OUTPUT,
    build_request_context,
    build_settings,
    prepare_body,
)
from tests.support.sdk_clients import SDK_CLIENTS

SETTINGS = build_settings(**FALLBACK_SETTINGS)
FAILURES = (
    Failure(FailureCategory.CONTEXT_OVERFLOW, ErrorDetails(context_limit=600, input_tokens=1000)),
    Failure(FailureCategory.PAYLOAD_TOO_LARGE),
    Failure(FailureCategory.MEDIA_TOO_LARGE),
    Failure(FailureCategory.INVALID_HISTORY),
    Failure(FailureCategory.OUTPUT_LIMIT),
    Failure(FailureCategory.TRUNCATED),
    Failure(FailureCategory.NETWORK),
    Failure(FailureCategory.QUOTA),
)


def build_valid_body(client):
    text = {"type": "input_text" if client.api == "responses" else "text", "text": "Look."}
    history = [
        client.build_user_message([text, client.build_image_part("image/png", "AAAA")]),
        *client.build_tool_exchange({"call_1": "an old line\n" * 200}, text="Reading."),
        client.build_assistant_message("Done."),
        client.build_user_message("Go on."),
    ]
    tools = [{"type": "function", "name": "read"}]
    return {
        "model": "primary",
        client.history_key: history,
        client.limit_field: 100,
        "tools": tools,
    } | client.structured_output_fields


def test_no_strategy_raises_on_malformed_request(api):
    progress_by_category = {
        FailureCategory.NETWORK: INTERRUPTED_OUTPUT,
        FailureCategory.TRUNCATED: INTERRUPTED_OUTPUT._replace(is_truncated=True),
    }
    actions = set()
    for body in generate_mutations(build_valid_body(SDK_CLIENTS[api]("http://127.0.0.1", stream=False))):
        request = RequestBody.from_bytes(APIS_BY_NAME[api], json.dumps(body).encode(), is_generation=True)
        for failure in FAILURES:
            progress = progress_by_category.get(failure.category, OutputProgress())
            context = build_request_context(request, SETTINGS, failure, progress=progress)
            decision = decide_next_action(context)
            if isinstance(decision, NextAttempt):
                state = select_continuation_style(decision.state, context.target)
                assert json.loads(prepare_body(context, state).raw)
                actions.add(decision.action)
    assert {"compact", "continue", "resume", "fallback"} <= actions
