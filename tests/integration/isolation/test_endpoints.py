"""These tests check that one endpoint's results are not mistaken for another's."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from proxy.mock_provider import HttpError, RawResponse
from tests.support.harness import CHAT_REQUEST, REMOTE_UPSTREAM, get_loop_time
from tests.support.timing import HANG_DETECTION_S, HANG_S, MARGIN_S

MESSAGES_REQUEST = CHAT_REQUEST | {"max_tokens": 1000}
TOKEN_COUNT_RESPONSE = RawResponse([b'{"input_tokens": 9}'], headers={"content-type": "application/json"})
SERVER_ERROR = HttpError(500, "The server had an error.")
AUTH_ERROR = HttpError(401, "Incorrect API key provided.", "invalid_api_key")


def is_token_count(request):
    return request.target.endswith("/count_tokens")


@asynccontextmanager
async def count_tokens_periodically(harness):
    async def count_tokens():
        while True:
            response = await harness.post(MESSAGES_REQUEST, "/v1/messages/count_tokens")
            assert response.status == 200
            await asyncio.sleep(3)

    task = asyncio.create_task(count_tokens())
    yield
    assert not task.done()
    task.cancel()


async def test_token_counts_do_not_hide_hung_model(harness):
    harness.set_scenario(
        latency_s=lambda request: 0 if is_token_count(request) else HANG_S,
        persistent_fault=lambda request: TOKEN_COUNT_RESPONSE if is_token_count(request) else None,
    )
    await harness.start_proxy(upstream=REMOTE_UPSTREAM, model={"fallback": "backup"})
    started_at = get_loop_time()
    async with count_tokens_periodically(harness):
        response = await harness.post(MESSAGES_REQUEST, "/v1/messages")
    assert response.headers["x-recovery-model"] == "backup"
    assert get_loop_time() - started_at < HANG_DETECTION_S + MARGIN_S


async def test_token_counts_do_not_shorten_retries(harness):
    # The outage outlasts the retries of a request that fails while other requests to its model succeed.
    outage_s = 35
    outage_ends_at = get_loop_time() + outage_s

    def select_fault(request):
        if is_token_count(request):
            return TOKEN_COUNT_RESPONSE
        return SERVER_ERROR if request.timestamp < outage_ends_at else None

    harness.set_scenario(persistent_fault=select_fault)
    await harness.start_proxy(upstream=REMOTE_UPSTREAM)
    async with count_tokens_periodically(harness):
        response = await harness.post(MESSAGES_REQUEST, "/v1/messages")
    assert response.status == 200


@pytest.mark.parametrize(
    ("error", "configured_models", "expected_status"),
    [
        (AUTH_ERROR, ["q*"], 401),
        (AUTH_ERROR, ["qwen"], 401),
        (SERVER_ERROR, ["q*"], 500),
        (SERVER_ERROR, ["qwen"], 200),
    ],
)
async def test_model_list_returns_error_or_configured_names_when_every_provider_fails(
    harness, error, configured_models, expected_status
):
    harness.provider.default_scenario.persistent_fault = error
    await harness.start_proxy(providers={"second": {"base_url": harness.provider.url, "models": configured_models}})
    response = await harness.request("GET", "/v1/models")
    assert response.status == expected_status
    if expected_status == 200:
        assert [model["id"] for model in json.loads(response.data)["data"]] == configured_models
    else:
        assert json.loads(response.data)["error"]["message"] == error.message
