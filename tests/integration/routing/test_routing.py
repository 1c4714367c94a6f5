"""These tests check which provider receives a request, and with which key."""

import asyncio
import json

import aiohttp
import pytest

from proxy.mock_provider import HttpError, Scenario
from proxy.state.history_store import HISTORY_TTL_S
from tests.support.harness import (
    CHAT_REQUEST,
    OVERLOADED_ERROR,
    RESPONSE_TEXT,
    each_api_once,
    expect_sdk_error,
    parametrize_apis,
)
from tests.support.provider_errors import QUOTA_ERROR
from tests.support.sdk_clients import CLIENT_API_KEY

CLIENT_KEY_HEADER = {"authorization": f"Bearer {CLIENT_API_KEY}"}


@pytest.fixture
async def lab_provider(harness):
    """Return a second mock provider, which the tests configure under the name "lab"."""
    return await harness.add_provider()


@pytest.fixture
def lab_settings(lab_provider, monkeypatch):
    """Return the `[providers.lab]` table, which has its own key and serves the models that match "qwen*"."""
    monkeypatch.setenv("LAB_KEY", "sk-lab")
    return {"base_url": lab_provider.url, "api_key_env": "LAB_KEY", "models": ["qwen*"]}


@each_api_once
@pytest.mark.parametrize(
    ("requested_model", "upstream_model"), [("qwen3", "qwen3"), ("lab:gemma", "gemma"), ("lab:phi:4b", "phi:4b")]
)
async def test_matched_or_prefixed_model_is_sent_to_its_provider_with_provider_key(
    harness, start_proxy, lab_provider, lab_settings, requested_model, upstream_model
):
    client = await start_proxy(providers={"lab": lab_settings})
    assert (await client.send_request(model=requested_model)).text == RESPONSE_TEXT
    [request] = lab_provider.requests
    assert request.body == json.loads(client.request_bodies[0]) | {"model": upstream_model}
    assert "sk-lab" in str(request.headers)
    assert CLIENT_API_KEY not in str(request.headers)
    assert client.get_recovery_header("provider") == "lab"
    assert harness.provider.requests == []


@each_api_once
async def test_unknown_prefix_is_part_of_model_name(harness, start_proxy, lab_provider, lab_settings):
    client = await start_proxy(providers={"lab": lab_settings})
    await client.send_request(model="mistral:7b")
    [request] = harness.provider.requests
    assert request.raw_body == client.request_bodies[0]
    assert CLIENT_API_KEY in str(request.headers)
    assert lab_provider.requests == []


@each_api_once
async def test_prefixed_fallback_is_sent_to_its_provider(harness, start_proxy, lab_provider, lab_settings):
    harness.set_scenario(persistent_fault=OVERLOADED_ERROR)
    client = await start_proxy(providers={"lab": lab_settings}, model={"fallback": "lab:gemma"})
    assert (await client.send_request()).text == RESPONSE_TEXT
    [request] = lab_provider.requests
    assert request.model == "gemma"
    assert CLIENT_API_KEY not in str(request.headers)


@each_api_once
async def test_provider_model_falls_back_to_default_upstream_with_client_key(
    harness, start_proxy, lab_provider, lab_settings
):
    lab_provider.default_scenario.persistent_fault = OVERLOADED_ERROR
    client = await start_proxy(providers={"lab": lab_settings}, models={"qwen*": {"fallback": "backup"}})
    assert (await client.send_request(model="qwen3")).model == "backup"
    fallback_headers = str(harness.fallback_scenario.requests[0].headers)
    assert CLIENT_API_KEY in fallback_headers
    assert "sk-lab" not in fallback_headers


@each_api_once
async def test_fallback_key_of_default_upstream_is_not_sent_to_other_provider(
    start_proxy, lab_provider, lab_settings, monkeypatch
):
    monkeypatch.setenv("SECOND_KEY", "sk-second")
    lab_provider.default_scenario.persistent_fault = OVERLOADED_ERROR
    fallbacks = [{"api_key_env": "SECOND_KEY"}, "backup"]
    client = await start_proxy(providers={"lab": lab_settings}, model={"fallback": fallbacks})
    assert (await client.send_request(model="qwen3")).model == "backup"
    assert "sk-second" not in str([request.headers for request in lab_provider.requests])


@parametrize_apis("responses")
async def test_response_and_model_lookups_are_sent_to_owning_provider(harness, start_proxy, lab_provider, lab_settings):
    client = await start_proxy(providers={"lab": lab_settings})
    result = await client.send_request(model="qwen3")
    for path in (f"/v1/responses/{result.id}", "/v1/models/lab:gemma"):
        await harness.request("GET", path, headers=CLIENT_KEY_HEADER)
    lookup_paths = [request.target for request in lab_provider.requests[1:]]
    assert lookup_paths == [f"/v1/responses/{result.id}", "/v1/models/gemma"]


async def test_request_with_malformed_field_is_sent_only_to_its_provider(harness, lab_provider, lab_settings):
    await harness.start_proxy(providers={"lab": lab_settings})
    await harness.post(CHAT_REQUEST | {"model": "lab:gemma", "n": "two"})
    [request] = lab_provider.requests
    assert request.body == CHAT_REQUEST | {"model": "gemma", "n": "two"}
    assert harness.provider.requests == []


async def test_embeddings_request_is_routed_by_model(harness, lab_provider, lab_settings):
    await harness.start_proxy(providers={"lab": lab_settings})
    await harness.post({"model": "lab:embedder", "input": "Hello"}, "/v1/embeddings")
    [request] = lab_provider.requests
    assert request.target == "/v1/embeddings"
    assert request.body == {"model": "embedder", "input": "Hello"}


@pytest.mark.parametrize(
    ("requested_model", "upstream_model"), [("qwen-audio", b"qwen-audio"), ("lab:whisper", b"whisper")]
)
async def test_multipart_upload_is_routed_by_model_field(
    harness, lab_provider, lab_settings, requested_model, upstream_model
):
    await harness.start_proxy(providers={"lab": lab_settings})
    form = aiohttp.FormData({"model": requested_model})
    form.add_field("file", b"RIFF lab:whisper", filename="speech.wav")
    await harness.request("POST", "/v1/audio/transcriptions", data=form)
    [request] = lab_provider.requests
    assert b'name="model"\r\n\r\n' + upstream_model + b"\r\n" in request.raw_body
    assert b"RIFF lab:whisper" in request.raw_body


async def test_unmatched_model_without_default_upstream_returns_404(harness, lab_settings):
    await harness.start_proxy(upstream=None, providers={"lab": lab_settings})
    response = await harness.post(CHAT_REQUEST)
    assert response.status == 404
    assert json.loads(response.data)["error"]["code"] == "model_not_found"
    response = await harness.post(CHAT_REQUEST | {"model": "qwen3"})
    assert response.status == 200


async def test_model_list_has_routable_names_for_every_provider(harness, lab_provider, lab_settings):
    lab_provider.scenarios = {"qwen3": Scenario(), "gemma": Scenario()}
    unreachable_settings = {"base_url": "http://127.0.0.1:1/v1", "models": ["named", "glob*"]}
    await harness.start_proxy(providers={"lab": lab_settings, "down": unreachable_settings})
    model_list = await harness.get_json("/v1/models")
    assert [model["id"] for model in model_list["data"]] == ["backup", "qwen3", "lab:gemma", "named"]


@each_api_once
async def test_set_and_drop_apply_only_to_their_model(harness, start_proxy):
    harness.set_scenario(persistent_fault=QUOTA_ERROR)
    edits = {"set": {"top_p": 0.5}, "drop": ["top_k"]}
    client = await start_proxy(model={"fallback": "backup"}, models={"backup": edits})
    await client.send_request(top_k=3, top_p=1)
    primary_request, fallback_request = harness.provider.requests
    assert primary_request.body["top_k"] == 3
    assert primary_request.body["top_p"] == 1
    assert "top_k" not in fallback_request.body
    assert fallback_request.body["top_p"] == 0.5


@parametrize_apis("responses")
async def test_expired_previous_response_id_selects_provider_that_created_response(
    harness, start_proxy, lab_provider, lab_settings
):
    harness.set_scenario(faults=[OVERLOADED_ERROR] * 3)
    client = await start_proxy(providers={"lab": lab_settings}, model={"fallback": "qwen3"})
    response_id = (await client.send_request()).id
    await asyncio.sleep(HISTORY_TTL_S + 1)
    await client.send_request(previous_response_id=response_id)
    await harness.request("GET", f"/v1/responses/{response_id}", headers=CLIENT_KEY_HEADER)
    previous_ids = [request.body.get("previous_response_id") for request in lab_provider.requests]
    assert previous_ids == [None, response_id, None]
    assert lab_provider.requests[1].model == "qwen3"
    assert len(harness.provider.requests) == 3


@parametrize_apis("messages")
async def test_set_applies_after_translation_and_drop_applies_before_and_after(start_proxy, lab_provider, lab_settings):
    edits = {"set": {"seed": 7}, "drop": ["thinking", "temperature"]}
    client = await start_proxy(providers={"lab": lab_settings | {"apis": ["chat"]}}, models={"qwen*": edits})
    await client.send_request(model="qwen3", thinking={"type": "enabled", "budget_tokens": 2000}, temperature=1)
    body = lab_provider.requests[0].body
    assert body["seed"] == 7
    assert body.keys().isdisjoint({"reasoning_effort", "thinking", "temperature"})


@parametrize_apis("chat")
async def test_transient_fallback_error_is_returned_when_request_is_untranslatable_for_primary(
    harness, start_proxy, lab_provider, lab_settings
):
    harness.fallback_scenario.persistent_fault = OVERLOADED_ERROR
    client = await start_proxy(providers={"lab": lab_settings | {"apis": ["messages"]}}, model={"fallback": "backup"})
    error = await expect_sdk_error(client.send_request(model="qwen3", n=2))
    assert error.status_code == 529
    assert lab_provider.requests == []


@each_api_once
async def test_provider_rejection_is_forwarded_to_client(start_proxy, lab_provider, lab_settings):
    lab_provider.default_scenario.persistent_fault = HttpError(400, "Bad tools.")
    client = await start_proxy(providers={"lab": lab_settings})
    error = await expect_sdk_error(client.send_request(model="qwen3"))
    assert error.status_code == 400
    assert "Bad tools." in error.message
