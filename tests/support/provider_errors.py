"""This module defines common provider errors, and a fault that lasts for a fixed time."""

from proxy.mock_provider import HttpError
from tests.support.harness import get_loop_time

AUTH_ERROR = HttpError(401, "Incorrect API key.")
MODEL_NOT_FOUND_ERROR = HttpError(404, "The model does not exist.", "model_not_found")
QUOTA_ERROR = HttpError(429, "You exceeded your current quota.", "insufficient_quota")
SERVER_ERROR = HttpError(500, "The server had an error while processing your request.")
MODEL_LOADING_ERROR = HttpError(503, "Loading model")


def make_outage(duration_s, fault):
    """Return a `persistent_fault` function that fails every request with `fault` for the next `duration_s` seconds."""
    ends_at = get_loop_time() + duration_s
    return lambda request: fault if request.timestamp < ends_at else None
