"""Define the cases of the demo. Each case has its own model name, which selects a fault at the mock provider."""

import base64
import io
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.mock_provider.scenario import Fault, HttpError, ModelOutput, RecordedRequest, Scenario, StreamFault, ToolCall

FALLBACK_MODEL = "backup"
# The fallback of this model is at another provider, which supports only the Messages API.
UNAVAILABLE_MODEL = "provider-down"
RESPONSE_TEXT = " ".join(f"Step {number} of the migration has completed." for number in range(1, 31))
_LOG_TOOL = {"type": "function", "function": {"name": "read_log", "parameters": {"type": "object"}}}
_USER_MESSAGE: Json = {"role": "user", "content": "What was the result of the migration?"}
_TOOL_ARGUMENTS = jsonio.dumps({"path": "report.txt", "text": RESPONSE_TEXT}).decode()


class DemoCase(NamedTuple):
    """One row of the demo's table: a Chat Completions request, and the mock provider's behavior for `model`."""

    title: str
    model: str
    scenario: Scenario
    request: Json

    @property
    def expected_output(self) -> str:
        """The text and the tool call arguments of a complete response."""
        output = self.scenario.output
        assert isinstance(output, ModelOutput)
        return output.text + "".join(tool_call.arguments for tool_call in output.tool_calls)


def build_demo_cases() -> list[DemoCase]:
    text = ModelOutput(RESPONSE_TEXT)
    tool_call = ModelOutput(tool_calls=(ToolCall("write_file", _TOOL_ARGUMENTS),))
    rate_limit_error = HttpError(429, "Rate limit reached. Please try again in 400ms.", "rate_limit_exceeded")

    rate_limited = Scenario(text, persistent_fault=_create_intermittent_fault(rate_limit_error, failure_count=2))
    overloaded = Scenario(text, persistent_fault=HttpError(529, "Overloaded", "overloaded_error"))
    unavailable = Scenario(text, persistent_fault=HttpError(503, "Service unavailable."))
    small_window = Scenario(text, context_window=8000)
    small_images = Scenario(text, max_image_bytes=200_000)
    no_temperature = Scenario(text, unsupported_parameters=("temperature",))
    # The stream ends just after a step number, so the text that the continuation repeats is unique and verifiable.
    early_eof = _create_intermittent_fault(StreamFault("eof", after_tokens=60), failure_count=1)
    unstable_stream = Scenario(text, persistent_fault=early_eof, token_interval_s=0.002)
    return [
        _build_case("rate limit", "rate-limited", rate_limited),
        _build_case("persistent overload", "overloaded", overloaded),
        _build_case("provider outage", UNAVAILABLE_MODEL, unavailable, stream=True),
        _build_case(
            "history too long", "small-window", small_window, messages=_build_long_history(), tools=[_LOG_TOOL]
        ),
        _build_case("image too large", "small-images", small_images, messages=[_build_image_message()]),
        _build_case("unsupported parameter", "no-temperature", no_temperature, temperature=0),
        _build_case("truncated response", "long-output", Scenario(text), max_tokens=100),
        _build_case("truncated tool call", "tool-user", Scenario(tool_call), stream=True, max_tokens=100),
        _build_case("interrupted stream", "unstable-stream", unstable_stream, stream=True),
    ]


def _build_case(title: str, model: str, scenario: Scenario, **request_fields: object) -> DemoCase:
    request = {"model": model, "messages": [_USER_MESSAGE], **request_fields}
    return DemoCase(title, model, scenario, request)


def _create_intermittent_fault(fault: Fault, failure_count: int) -> Callable[[RecordedRequest], Fault]:
    """Return a function that selects the fault for each request.

    A direct request always gets `fault`. Requests from the proxy get it `failure_count` times, then one succeeds.
    """
    proxied_faults = itertools.cycle([fault] * failure_count + [None])

    def select_fault(request: RecordedRequest) -> Fault:
        is_proxied = "via" in request.headers
        return next(proxied_faults) if is_proxied else fault

    return select_fault


def _build_long_history() -> list[Json]:
    messages = [_USER_MESSAGE]
    for step in range(40):
        call_id = f"c{step}"
        function = {"name": "read_log", "arguments": f'{{"step": {step}}}'}
        tool_call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "tool_calls": [tool_call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": f"step {step}: row copied\n" * 100})
    return messages


def _build_image_message() -> Json:
    """Return a user message with a PNG of about 600 KB. Its pixels are random, so that it does not compress."""
    width, height = 500, 400
    rgb_pixels = random.Random(1).randbytes(width * height * 3)
    png_file = io.BytesIO()
    Image.frombytes("RGB", (width, height), rgb_pixels).save(png_file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png_file.getvalue()).decode()}"
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
