"""These tests check that replay safety follows the body that is sent, and not the body that the client sent."""

import pytest

from proxy.mock_provider import HttpError

MCP_TOOLS = [{"type": "mcp", "server_label": "shop"}]


@pytest.mark.parametrize(
    ("client_fields", "profile", "expected_attempt_count"),
    [({}, {"set": {"tools": MCP_TOOLS}}, 1), ({"tools": MCP_TOOLS}, {"drop": ["tools"]}, 2)],
    ids=["set adds hosted tool", "drop removes hosted tool"],
)
async def test_server_error_is_retried_only_if_final_body_has_no_side_effects(
    harness, client_fields, profile, expected_attempt_count
):
    scenario = harness.set_scenario(faults=[HttpError(500, "The server had an error.")])
    await harness.start_proxy(models={"primary": profile})
    await harness.post({"model": "primary", "input": "Order it."} | client_fields, "/v1/responses")
    assert len(scenario.requests) == expected_attempt_count
