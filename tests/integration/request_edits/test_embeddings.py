"""These tests cover embeddings requests that exceed a provider's batch limit."""

import base64
import gzip
import json
import struct

import pytest

from proxy.mock_provider import HttpError, RawResponse
from tests.support.harness import build_rate_limit_error, expect_sdk_error

BATCH_LIMIT_ERROR = HttpError(400, "A batch may hold at most 4 inputs.")
# Each input starts with an id. The mock provider copies the id into the input's vector, so tests can check the order.
TEXTS = [f"{input_id} is a number" for input_id in range(10)]


def get_input_id(value):
    """Return the id of an input, which is a string or a list of token ids."""
    if isinstance(value, list):
        return value[0]
    return int(value.split()[0])


def count_tokens(inputs):
    return sum(len(value) if isinstance(value, list) else len(value) // 2 for value in inputs)


def build_json_response(body):
    return RawResponse([json.dumps(body).encode()], headers={"content-type": "application/json"})


def build_embeddings_body(inputs, encoding_format=None):
    """Return a response body with the vectors in reverse order, because the API guarantees only their `index`."""
    data = []
    for index, value in enumerate(inputs):
        embedding = [get_input_id(value), 0.5]
        if encoding_format == "base64":
            embedding = base64.b64encode(struct.pack("<2f", *embedding)).decode()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    data.reverse()
    tokens = count_tokens(inputs)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "details": {"text_tokens": tokens, "other": None}}
    return {"object": "list", "model": "primary", "data": data, "usage": usage}


def reject_over_4_inputs(inputs):
    return BATCH_LIMIT_ERROR if len(inputs) > 4 else None


def set_embeddings_scenario(harness, validate_inputs=reject_over_4_inputs, faults=()):
    """Make the provider serve embeddings, and return its scenario.

    Each request consumes one of `faults`. If that is None, the response is the error that `validate_inputs` returns
    for the inputs, or else their vectors.
    """
    remaining_faults = iter(faults)

    def build_response(request):
        body = json.loads(request.raw_body)
        fault = next(remaining_faults, None) or validate_inputs(body["input"])
        return fault or build_json_response(build_embeddings_body(body["input"], body.get("encoding_format")))

    # The mock provider selects a scenario by model only for generation requests.
    scenario = harness.provider.default_scenario
    scenario.persistent_fault = build_response
    return scenario


def get_sent_inputs(scenario):
    return [json.loads(request.raw_body)["input"] for request in scenario.requests]


async def post_embeddings(harness, inputs=TEXTS, headers=None, **fields):
    return await harness.post({"model": "primary", "input": inputs} | fields, "/v1/embeddings", headers=headers)


def get_embedded_ids(response):
    return [entry["embedding"][0] for entry in json.loads(response.data)["data"]]


@pytest.mark.parametrize("encoding_format", ["float", "base64"])
@pytest.mark.parametrize("inputs", [TEXTS, [[input_id, 7, 7] for input_id in range(10)]], ids=["texts", "tokens"])
async def test_batch_is_split_and_joined_and_its_limit_is_cached(harness, inputs, encoding_format):
    scenario = set_embeddings_scenario(harness)
    await harness.start_proxy(model={"fallback": ["backup"]})
    client = harness.create_client()
    expected_body = build_embeddings_body(inputs, encoding_format)
    expected_body["data"].reverse()
    for expected_attempts in ("4", "3"):
        response = await client.sdk.embeddings.create(
            model="primary", input=inputs, encoding_format=encoding_format, dimensions=2
        )
        assert json.loads(client.response_body) == expected_body
        assert response.usage.prompt_tokens == count_tokens(inputs)
        assert client.get_recovery_header("outcome") == "recovered"
        assert client.get_recovery_header("actions") == "repair"
        assert client.get_recovery_header("attempts") == expected_attempts
    parts = [inputs[:4], inputs[4:8], inputs[8:]]
    assert get_sent_inputs(scenario) == [inputs, *parts, *parts]
    original_body = json.loads(client.request_bodies[0])
    for request in scenario.requests:
        assert json.loads(request.raw_body) | {"input": inputs} == original_body


async def test_batch_within_cached_limit_is_unchanged(harness):
    scenario = set_embeddings_scenario(harness)
    await harness.start_proxy()
    await post_embeddings(harness)
    body = b'{"model": "primary",   "input": ["1 a", "2 b"]}'
    response = await harness.post(body, "/v1/embeddings")
    assert scenario.requests[-1].raw_body == body
    assert response.data == scenario.requests[-1].response_body
    assert response.headers["x-recovery-outcome"] == "clean"


@pytest.mark.parametrize(
    ("status", "message", "max_rejection_count"),
    [
        (400, "Requested {} tokens, max 1000 tokens per request", 1),
        (400, "The limit is 1,000 tokens per batch.", 2),
        (400, "Too many tokens overall; use more batches.", 3),
        (413, "Request Entity Too Large", 3),
    ],
)
async def test_token_limit_is_found_whether_or_not_it_is_reported(harness, status, message, max_rejection_count):
    def reject_over_1000_tokens(inputs):
        token_count = count_tokens(inputs)
        return HttpError(status, message.format(token_count)) if token_count > 1000 else None

    def count_rejections():
        return sum(count_tokens(inputs) > 1000 for inputs in get_sent_inputs(scenario))

    scenario = set_embeddings_scenario(harness, reject_over_1000_tokens)
    await harness.start_proxy()
    input_ids = list(range(80))
    texts = [f"{input_id} " + "word " * input_id for input_id in input_ids]
    response = await post_embeddings(harness, texts)
    assert get_embedded_ids(response) == input_ids
    assert 1 <= count_rejections() <= max_rejection_count

    scenario.requests.clear()
    response = await post_embeddings(harness, texts[::-1])
    assert get_embedded_ids(response) == input_ids[::-1]
    assert count_rejections() == 0


async def test_each_part_has_its_own_retry_budget(harness):
    faults = [None, HttpError(500), None, HttpError(500), build_rate_limit_error(retry_after="1"), None, HttpError(500)]
    scenario = set_embeddings_scenario(harness, faults=faults)
    await harness.start_proxy(retry={"max_retries": 1})
    response = await post_embeddings(harness)
    assert get_embedded_ids(response) == list(range(10))
    _, *parts = get_sent_inputs(scenario)
    assert [get_input_id(part[0]) for part in parts] == [0, 0, 4, 4, 4, 8, 8]


@pytest.mark.parametrize(
    "error", [HttpError(400, "An input is empty."), HttpError(500, "It broke."), HttpError(401, "No.")]
)
async def test_permanent_failure_of_one_part_is_returned_to_client(harness, error):
    def reject_second_part(inputs):
        if len(inputs) > 4:
            return BATCH_LIMIT_ERROR
        return error if TEXTS[5] in inputs else None

    scenario = set_embeddings_scenario(harness, reject_second_part)
    await harness.start_proxy(retry={"max_retries": 2})
    response = await post_embeddings(harness)
    assert response.status == error.status
    assert response.data == scenario.requests[-1].response_body
    assert response.headers["x-recovery-outcome"] == "exhausted"
    assert get_sent_inputs(scenario)[-1] == TEXTS[4:8]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(build_embeddings_body(TEXTS[:3]), id="too_few_vectors"),
        pytest.param({"data": 4 * build_embeddings_body(TEXTS[:1])["data"]}, id="duplicate_index"),
        pytest.param({"data": 4 * [{}]}, id="empty_entries"),
        pytest.param({"data": None}, id="null_data"),
        pytest.param([], id="not_an_object"),
    ],
)
async def test_part_is_retried_when_response_lacks_vector_for_each_input(harness, body):
    scenario = set_embeddings_scenario(harness, faults=[None, build_json_response(body)])
    await harness.start_proxy()
    response = await post_embeddings(harness)
    assert get_embedded_ids(response) == list(range(10))
    assert get_sent_inputs(scenario)[1:3] == [TEXTS[:4], TEXTS[:4]]


async def test_compressed_part_response_is_decoded(harness):
    compressed_body = gzip.compress(json.dumps(build_embeddings_body(TEXTS[8:])).encode())
    last_part_response = RawResponse([compressed_body], headers={"content-encoding": "gzip"})
    set_embeddings_scenario(harness, faults=[None, None, None, last_part_response])
    await harness.start_proxy()
    response = await post_embeddings(harness)
    assert get_embedded_ids(response) == list(range(10))


@pytest.mark.parametrize(
    ("inputs", "fields", "error"),
    [
        (
            TEXTS,
            {},
            HttpError(400, "This model's maximum context length is 8192 tokens, but you asked for 9000 tokens."),
        ),
        (TEXTS[0], {}, HttpError(400, "Requested 2000 tokens, max 1000 tokens per request")),
        (TEXTS[:1], {}, HttpError(413)),
        (list(range(10)), {}, BATCH_LIMIT_ERROR),
        (TEXTS, {"late_chunking": True}, BATCH_LIMIT_ERROR),
    ],
    ids=["input_too_long", "single_string", "single_element_list", "single_token_list", "late_chunking"],
)
async def test_error_that_splitting_cannot_fix_is_returned_unchanged(harness, inputs, fields, error):
    scenario = set_embeddings_scenario(harness, lambda _: error)
    await harness.start_proxy()
    response = await post_embeddings(harness, inputs, **fields)
    assert len(scenario.requests) == 1
    assert response.status == error.status
    assert response.data == scenario.requests[0].response_body


async def test_limit_is_not_cached_when_single_input_is_too_large(harness):
    scenario = set_embeddings_scenario(harness, lambda inputs: HttpError(413) if count_tokens(inputs) > 1000 else None)
    await harness.start_proxy()
    response = await post_embeddings(harness, [*TEXTS, "10 " + "word " * 1000])
    assert response.status == 413
    scenario.requests.clear()
    await post_embeddings(harness, 10 * TEXTS)
    assert get_sent_inputs(scenario) == [10 * TEXTS]


async def test_batch_is_not_split_into_more_than_256_parts(harness):
    scenario = set_embeddings_scenario(harness)
    await harness.start_proxy()
    response = await post_embeddings(harness, 102 * TEXTS)
    assert len(get_embedded_ids(response)) == 1020
    scenario.requests.clear()
    response = await post_embeddings(harness, 103 * TEXTS)
    assert response.status == 400
    assert response.headers["x-recovery-stop"] == "too_many_parts"
    assert len(scenario.requests) == 1


async def test_batch_is_not_split_when_repair_is_disabled_or_endpoint_is_not_embeddings(harness):
    scenario = set_embeddings_scenario(harness)
    await harness.start_proxy()
    response = await post_embeddings(harness, headers={"x-recovery-disable": "repair"})
    assert response.status == 400
    await expect_sdk_error(harness.create_client().sdk.moderations.create(model="primary", input=TEXTS))
    assert get_sent_inputs(scenario) == [TEXTS, TEXTS]
