"""Each released failure is reported with its released category, action and stop reason."""

import asyncio
import base64
import io
import random
from collections.abc import Mapping
from typing import NamedTuple

import pytest
from PIL import Image

from proxy.mock_provider import HttpError, ModelOutput, RawResponse, StreamFault
from tests.compatibility.inputs import AUTH_ERROR, LONG_HISTORY, LOW_OUTPUT_LIMIT, QUOTA_ERROR, STREAM, start_with_toml
from tests.support.harness import CHAT_REQUEST, OVERLOADED_ERROR, TOOL_CALL, build_rate_limit_error
from tests.support.proxy_output import parse_error, parse_recovery_headers


class Case(NamedTuple):
    """One request, with the provider behavior and the proxy settings under which it runs."""

    scenario_options: Mapping
    request_fields: Mapping = frozendict()
    settings_toml: str = ""
    headers: Mapping = frozendict()

    async def run(self, harness):
        """Start the proxy, send the request, and return the recovery headers of the response."""
        options = dict(self.scenario_options)
        options["faults"] = list(options.get("faults", []))  # The provider consumes this list, and cases share it.
        harness.set_scenario(options.pop("output", None), **options)
        await start_with_toml(harness, self.settings_toml)
        response = await harness.post(CHAT_REQUEST | dict(self.request_fields), headers=dict(self.headers))
        return parse_recovery_headers(response)


def fail_once(fault):
    return {"faults": [fault]}


def fail_always(fault):
    return {"persistent_fault": fault}


def build_history(user_content):
    return {"messages": [{"role": "user", "content": user_content}]}


def build_image_history():
    """Return a history with an incompressible PNG of about 60 KB."""
    png_file = io.BytesIO()
    Image.frombytes("RGB", (200, 100), random.Random(0).randbytes(60_000)).save(png_file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png_file.getvalue()).decode()}"
    return build_history([{"type": "image_url", "image_url": {"url": url}}])


FALLBACK = 'model.fallback = "backup"'
ALL_RELEASED_ACTIONS = "retry,fallback,compact,shrink_media,clamp,repair,escalate,continue,resume"

IMAGE_HISTORY = build_image_history()
ORPHANED_TOOL_RESULT = {
    "messages": [*CHAT_REQUEST["messages"], {"role": "tool", "tool_call_id": "unknown", "content": "A result."}]
}
TUNING_PARAMETERS = {
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.1,
    "frequency_penalty": 1,
    "presence_penalty": 1,
    "repetition_penalty": 1,
    "seed": 1,
    "stream_options": {"include_usage": True},
    "reasoning_effort": "low",
    "verbosity": "low",
    "prompt_cache_key": "a",
    "prompt_cache_retention": "24h",
}

MODEL_NOT_FOUND_ERROR = HttpError(404, "The model does not exist.", "model_not_found")
TWO_CHOICE_STREAM = RawResponse(
    [b'data: {"choices": [{"index": %d, "delta": {"content": "Hi"}}]}\n\n' % index for index in (0, 1)]
)

SMALL_WINDOW = {"context_window": 8000}
TOOL_CALL_OUTPUT = {"output": ModelOutput(tool_calls=(TOOL_CALL,))}
SMALL_IMAGE_LIMIT = {"max_image_bytes": 20_000}
OVERLOADED_ONCE = fail_once(OVERLOADED_ERROR)
ALWAYS_OVERLOADED = fail_always(OVERLOADED_ERROR)
ALWAYS_TRUNCATED = fail_always(StreamFault("length", after_tokens=50))
STALLED_SECOND_ATTEMPT = {"faults": [None], "persistent_fault": StreamFault("stall")}

RECOVERY_CASES = [
    ("rate_limit", "retry", Case(fail_once(build_rate_limit_error(retry_after="2")))),
    ("overloaded", "retry", Case(OVERLOADED_ONCE)),
    ("overloaded", "fallback", Case(OVERLOADED_ONCE, {}, f"{FALLBACK}\nmodel.switch_after_consecutive_529 = 1")),
    ("server_error", "retry", Case(fail_once(HttpError(500)))),
    ("server_error", "resume", Case(fail_once(StreamFault("error", after_tokens=50)), STREAM)),
    ("network", "retry", Case(fail_once(StreamFault("reset")))),
    ("network", "resume", Case(fail_once(StreamFault("eof", after_tokens=50)), STREAM)),
    ("timeout", "fallback", Case(fail_once(StreamFault("stall")), {}, f"{FALLBACK}\ntimeout.first_output_s = 5")),
    ("timeout", "resume", Case(fail_once(StreamFault("stall", after_tokens=50)), STREAM, "timeout.idle_s = 5")),
    ("quota", "fallback", Case(fail_once(QUOTA_ERROR), {}, FALLBACK)),
    ("quota", "fallback", Case(fail_once(QUOTA_ERROR), headers={"x-recovery-fallback": "backup"})),
    (
        "model_unavailable",
        "fallback",
        Case(fail_once(MODEL_NOT_FOUND_ERROR), {}, 'models.primary.fallback = ["backup"]'),
    ),
    ("output_limit", "clamp", Case({"max_output_tokens": 500}, {"max_tokens": 9000})),
    ("context_overflow", "compact", Case(SMALL_WINDOW, LONG_HISTORY)),
    ("context_overflow", "compact", Case({}, LONG_HISTORY, "models.primary.context_window = 8000")),
    (
        "context_overflow",
        "fallback",
        Case(SMALL_WINDOW, LONG_HISTORY, f'{FALLBACK}\nmodels."pri*".disable = ["compact"]'),
    ),
    ("media_too_large", "shrink_media", Case(SMALL_IMAGE_LIMIT, IMAGE_HISTORY)),
    ("payload_too_large", "compact", Case(fail_once(HttpError(413, "Request too large.")), LONG_HISTORY)),
    ("unsupported_parameter", "repair", Case({"unsupported_parameters": ("max_tokens",)}, {"max_tokens": 500})),
    ("invalid_history", "repair", Case({}, ORPHANED_TOOL_RESULT)),
    ("truncated", "escalate", Case({}, LOW_OUTPUT_LIMIT)),
    ("truncated", "continue", Case({}, LOW_OUTPUT_LIMIT | STREAM)),
]

STOP_CASES = [
    ("disabled", Case(OVERLOADED_ONCE, headers={"x-recovery-disable": "all"})),
    ("disabled", Case(OVERLOADED_ONCE, headers={"x-recovery-disable": ALL_RELEASED_ACTIONS})),
    ("disabled", Case(OVERLOADED_ONCE, {}, 'models.primary.disable = "all"')),
    ("disabled", Case(SMALL_WINDOW, LONG_HISTORY, headers={"x-recovery-disable": "compact"})),
    ("no_remedy", Case(fail_once(QUOTA_ERROR), {}, f'{FALLBACK}\nmodel.fallback_on = ["overloaded"]')),
    ("deliberate_limit", Case({}, LOW_OUTPUT_LIMIT, "output.deliberate_below = 101")),
    ("not_replayable", Case(fail_once(HttpError(500)), {"tools": [{"type": "mcp"}]})),
    ("not_spliceable", Case(fail_once(TWO_CHOICE_STREAM), STREAM | {"n": 2})),
    ("max_retries", Case(ALWAYS_OVERLOADED, {}, "retry.max_retries = 1")),
    ("max_attempts", Case(ALWAYS_OVERLOADED, {}, "retry.max_attempts = 2")),
    ("max_continuations", Case(ALWAYS_TRUNCATED, STREAM, "output.max_continuations = 1")),
    ("max_reactive_compact", Case(SMALL_WINDOW, LONG_HISTORY, "compact.max_reactive_compact = 0")),
    (
        "max_recovery",
        Case({"unsupported_parameters": tuple(TUNING_PARAMETERS)}, TUNING_PARAMETERS, "repair.max_recovery = 1"),
    ),
    ("wait_budget", Case(fail_once(build_rate_limit_error(retry_after="9")), {}, "retry.total_wait_budget_s = 5")),
    ("wait_budget", Case(fail_once(build_rate_limit_error(retry_after="9")), headers={"x-recovery-max-wait-s": "5"})),
    ("token_budget", Case({}, LOW_OUTPUT_LIMIT, "retry.max_extra_tokens = 10")),
    ("caller_timeout", Case(STALLED_SECOND_ATTEMPT, LOW_OUTPUT_LIMIT, headers={"x-stainless-read-timeout": "10"})),
    ("does_not_fit", Case({"context_window": 5}, build_history("Some words. " * 200))),
    (
        "output_cap",
        Case(TOOL_CALL_OUTPUT, LOW_OUTPUT_LIMIT, "output.escalated_max_tokens = 100"),
    ),
    ("no_progress", Case(ALWAYS_TRUNCATED | {"repeated_tokens": 50}, STREAM)),
    ("no_remedy", Case(SMALL_IMAGE_LIMIT, IMAGE_HISTORY, "server.limits.max_megapixels = 0.01")),
    ("proxy_refused", Case({}, headers={"x-recovery-max-wait-s": "soon"})),
]


@pytest.mark.parametrize(("category", "action", "case"), RECOVERY_CASES)
async def test_category_is_recovered_by_released_action(harness, category, action, case):
    headers = await case.run(harness)
    assert headers["outcome"] == "recovered"
    assert headers["causes"] == category
    assert headers["actions"] == action


@pytest.mark.parametrize(
    ("category", "fault"),
    [
        ("auth", AUTH_ERROR),
        ("content_filter", HttpError(400, "The prompt was filtered.", "content_filter")),
        ("invalid_request", HttpError(400, "No.")),
    ],
)
async def test_unrecoverable_category_is_passed_through(harness, category, fault):
    headers = await Case(fail_always(fault), {}, FALLBACK).run(harness)
    assert headers["outcome"] == "passed"
    assert headers["causes"] == category
    assert headers["stop"] == "no_remedy"
    assert headers["attempts"] == "1"


async def test_rejected_tuning_parameters_are_dropped(harness):
    scenario = harness.set_scenario(unsupported_parameters=tuple(TUNING_PARAMETERS))
    await start_with_toml(harness, "repair.max_recovery = 13")
    await harness.post(CHAT_REQUEST | TUNING_PARAMETERS)
    assert scenario.requests[-1].body == CHAT_REQUEST


@pytest.mark.parametrize(("reason", "case"), STOP_CASES)
async def test_recovery_stops_with_released_reason(harness, reason, case):
    headers = await case.run(harness)
    assert headers["stop"] == reason


async def test_server_side_history_is_not_compacted(harness):
    harness.set_scenario(**SMALL_WINDOW)
    await harness.start_proxy()
    body = {"model": "primary", "input": LONG_HISTORY["messages"], "previous_response_id": "resp_1"}
    response = await harness.post(body, "/v1/responses")
    assert response.headers["x-recovery-stop"] == "server_held_history"


async def test_repeat_of_exhausted_request_gets_one_attempt(harness):
    first_headers = await Case(ALWAYS_OVERLOADED, {}, "retry.max_retries = 1").run(harness)
    assert first_headers["outcome"] == "exhausted"
    repeat_headers = parse_recovery_headers(await harness.post())
    assert repeat_headers["stop"] == "repeat"
    assert repeat_headers["attempts"] == "1"


async def test_disconnect_and_shutdown_stop_waiting_requests(harness, log_events):
    harness.set_scenario(persistent_fault=build_rate_limit_error(retry_after="60"))
    await harness.start_proxy()
    canceled_request = asyncio.create_task(harness.post())
    waiting_request = asyncio.create_task(harness.post())
    await asyncio.sleep(1)
    canceled_request.cancel()
    await asyncio.sleep(1)
    await harness.proxy.in_flight.drain(25)
    assert [event["stop"] for event in log_events if "stop" in event] == ["caller_gone", "shutdown"]
    assert parse_error(await waiting_request) == (503, "proxy_shutting_down")
    assert (await harness.request("GET", "/readyz")).status == 503
