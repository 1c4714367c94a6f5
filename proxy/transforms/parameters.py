"""Rename or drop a top-level parameter that a provider rejects."""

import re
import zlib

from proxy.core import jsonio
from proxy.core.jsonio import omit_keys
from proxy.protocol.request import RequestBody

# These parameters only tune a response, so they can be dropped. The client depends on all others, such as `tools`,
# `response_format`, `n` and `stop`.
TUNING_PARAMETERS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "stream_options",
    "reasoning_effort",
    "verbosity",
    "prompt_cache_key",
    "prompt_cache_retention",
)
# The value of these parameters, not only their presence, determines which other parameters a model accepts.
_MODE_PARAMETERS = ("stream", "thinking", "reasoning", "reasoning_effort", "enable_thinking")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


def normalize_parameter_name(parameter: str | None) -> str:
    """Return the top-level request field that an error message refers to as `parameter`.

    For example, `presencePenalty` becomes `presence_penalty`, and `body.stream_options.x` becomes `stream_options`.
    """
    snake_case_path = _CAMEL_CASE_BOUNDARY.sub("_", parameter or "").lower()
    top_level_name, _, _ = snake_case_path.removeprefix("body.").partition(".")
    return top_level_name


def drop_tuning_parameter(request: RequestBody, name: str) -> RequestBody | None:
    """Return `request` without the parameter `name`, or None if it is absent or is not a tuning parameter."""
    if name in TUNING_PARAMETERS and name in request.fields:
        return request.remove_fields([name])
    return None


def hash_co_parameters(request: RequestBody, name: str) -> int:
    """Return a checksum of the value of the parameter `name` and of the parameters that accompany it.

    The checksum does not cover the history, so it is the same on every turn of a conversation.
    """
    fields = request.fields
    present_names = sorted(field for field, value in fields.items() if value not in (None, []))
    values_by_name = {field: fields.get(field) for field in (name, *_MODE_PARAMETERS)}
    return zlib.crc32(jsonio.dumps([present_names, values_by_name], sort_keys=True))


def get_alternate_limit_field(request: RequestBody, name: str) -> str | None:
    """Return the API's other name for the output limit, or None if it has none or `name` is not an output limit."""
    limit_fields = request.api.limit_fields
    if name not in limit_fields:
        return None
    return next((field for field in limit_fields if field != name), None)


def rename_limit_field(request: RequestBody, field: str) -> RequestBody:
    """Return `request` with its output limit, if it has one, in the parameter named `field`."""
    other_fields = [name for name in request.api.limit_fields if name != field]
    if not any(name in request.fields for name in other_fields):
        return request
    body = omit_keys(request.fields, *other_fields)
    if request.output_limit is not None:
        body[field] = request.output_limit
    return request.replace_body(body)
