"""Provider errors and request helpers for the tests of the admin endpoints."""

from proxy.mock_provider import HttpError
from tests.support.harness import CHAT_REQUEST

AUTH_ERROR = HttpError(401, "Bad key.", "invalid_api_key")
MODEL_NOT_FOUND_ERROR = HttpError(404, "The model does not exist.", "model_not_found")
QUOTA_ERROR = HttpError(
    429, "You exceeded your current quota, please check your plan and billing.", "insufficient_quota"
)


async def send_chat_request(harness, model="primary", *, repeat_count=1, key="sk-client", **fields):
    """Send the same request `repeat_count` times, and return the `x-recovery-id` of the last response."""
    body = CHAT_REQUEST | {"model": model} | fields
    for _ in range(repeat_count):
        response = await harness.post(body, headers={"authorization": f"Bearer {key}"})
    return response.headers["x-recovery-id"]


async def list_traces(harness, query=""):
    """Return the traces that `/recovery/requests?{query}` lists, newest first."""
    page = await harness.get_json(f"/recovery/requests?{query}")
    return page["requests"]
