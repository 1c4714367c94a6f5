"""Test how the rate limiter of a running proxy queues and paces requests after a 429."""

import asyncio
import json

from proxy.mock_provider import HttpError, StreamFault
from tests.support.harness import (
    CHAT_REQUEST,
    RESPONSE_TEXT,
    buffered_only,
    build_rate_limit_error,
    expect_sdk_error,
    get_loop_time,
    get_request_intervals,
    parametrize_apis,
)
from tests.support.timing import COOLDOWN_TEST_INTERVAL_S, MARGIN_S


def build_job_request(label, **fields):
    return CHAT_REQUEST | {"messages": [{"role": "user", "content": f"Job {label}."}]} | fields


async def post_concurrently(harness, request_count):
    """Send `request_count` distinct requests at once, and return their responses."""
    return await asyncio.gather(*(harness.post(build_job_request(index)) for index in range(request_count)))


@parametrize_apis("chat")
@buffered_only
async def test_concurrent_requests_under_one_limit_are_served_in_order_with_few_429s(harness, start_proxy):
    request_count = 200
    requests_per_second = 20
    # A request counts as reordered if it is served more than this many requests earlier or later than it arrived.
    max_displacement = 15
    scenario = harness.set_scenario(requests_per_second=requests_per_second, latency_s=0.02)
    client = await start_proxy()

    async def send_staggered_request(index):
        await asyncio.sleep(index / 100)
        return await client.send_request([client.build_user_message(str(index))])

    results = await asyncio.gather(*map(send_staggered_request, range(request_count)))
    assert [result.text for result in results] == [RESPONSE_TEXT] * request_count
    rejection_count = len(scenario.requests) - request_count
    assert rejection_count <= 0.1 * request_count
    ideal_duration_s = request_count / requests_per_second
    assert scenario.requests[-1].timestamp - scenario.requests[0].timestamp <= ideal_duration_s + MARGIN_S
    accepted_indexes = [int(request.turns[-1].text) for request in scenario.requests if request.was_accepted]
    displacements = [abs(served_index - sent_index) for served_index, sent_index in enumerate(accepted_indexes)]
    reordered_count = sum(displacement > max_displacement for displacement in displacements)
    assert reordered_count <= 0.05 * request_count


async def test_cooldown_beyond_wait_budget_causes_fallback_or_429(harness, start_proxy):
    last_retry_after_s = 190
    pause_s = 10
    faults = [build_rate_limit_error(retry_after="200"), build_rate_limit_error(retry_after=str(last_retry_after_s))]
    scenario = harness.set_scenario(faults=faults)
    client = await start_proxy()
    await expect_sdk_error(client.send_request())

    result = await client.send_request(headers={"x-recovery-fallback": "backup"})
    assert result.model == "backup"

    await expect_sdk_error(client.send_request([client.build_user_message("Cooldown test")]))
    await asyncio.sleep(pause_s)
    error = await expect_sdk_error(client.send_request([client.build_user_message("Another")]))
    assert error.status_code == 429
    assert client.headers["retry-after"] == str(last_retry_after_s - pause_s)
    assert "x-should-retry" not in client.headers
    assert len(scenario.requests) == 2


async def test_sequential_client_is_not_paced_after_cooldown(harness, start_proxy):
    harness.set_scenario(faults=[build_rate_limit_error(retry_after="5")])
    client = await start_proxy()
    results = [await client.send_request() for _ in range(3)]
    assert [result.headers["x-recovery-outcome"] for result in results] == ["recovered", "clean", "clean"]


async def test_single_429_on_idle_key_does_not_slow_later_burst(harness):
    retry_after_s = 5
    harness.set_scenario(faults=[None, build_rate_limit_error(retry_after=str(retry_after_s))])
    await harness.start_proxy()
    await harness.post()
    started_at = get_loop_time()
    rejected_task = asyncio.create_task(harness.post())
    await asyncio.sleep(1)
    responses = await post_concurrently(harness, 50)
    assert {response.status for response in responses} == {200}
    assert retry_after_s < get_loop_time() - started_at < retry_after_s + 1.5 * MARGIN_S
    await rejected_task


async def test_overstated_cooldown_ends_after_test_and_leaves_summary(harness):
    harness.set_scenario(faults=[build_rate_limit_error(retry_after="3000")])
    await harness.start_proxy()
    await harness.post()
    started_at = get_loop_time()
    responses = await post_concurrently(harness, 20)
    assert {response.status for response in responses} == {200}
    assert get_loop_time() - started_at < COOLDOWN_TEST_INTERVAL_S + 3 * MARGIN_S

    await asyncio.sleep(4)
    summary = await harness.get_json("/recovery/summary")
    [model_status] = summary["models"]
    assert model_status["paced"] is False
    assert model_status["held"] == 0


async def test_accurate_long_cooldown_is_tested_at_increasing_intervals(harness):
    scenario = harness.set_scenario(persistent_fault=build_rate_limit_error(retry_after="3000"))
    await harness.start_proxy()
    for index in range(100):
        response = await harness.post(build_job_request(index))
        assert response.status == 429
        await asyncio.sleep(1)
    # The interval grows by its initial value after each test, up to three times that value.
    expected_intervals_s = [factor * COOLDOWN_TEST_INTERVAL_S for factor in (1, 2, 3, 3)]
    assert [round(interval_s, -1) for interval_s in get_request_intervals(scenario)] == expected_intervals_s


async def test_rejected_large_request_delays_only_other_large_requests(harness):
    harness.set_scenario(faults=[HttpError(429, "Rate limit reached on tokens per min. Try again in 10s.")])
    await harness.start_proxy()
    rejected_task = asyncio.create_task(harness.post(build_job_request(0, max_tokens=20_000)))
    await asyncio.sleep(1)
    # An image has many bytes but few tokens.
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 200_000}}

    small_response = await harness.post(build_job_request(1))
    image_response = await harness.post(CHAT_REQUEST | {"messages": [{"role": "user", "content": [image]}]})
    large_response = await harness.post(build_job_request("word " * 20_000))

    assert small_response.headers["x-recovery-outcome"] == "clean"
    assert image_response.headers["x-recovery-outcome"] == "clean"
    assert large_response.headers["x-recovery-outcome"] == "recovered"
    await rejected_task


async def test_always_rejected_request_is_bounded_and_does_not_block_queue(harness):
    def reject_failing_job(request):
        if b"Job failing" in request.raw_body:
            return build_rate_limit_error(retry_after="1")
        return None

    other_request_count = 20
    max_attempts = 12
    # If the failing request blocked the queue, the others would wait about 1 s for each of its attempts.
    max_queue_wait_s = 10
    scenario = harness.set_scenario(persistent_fault=reject_failing_job)
    await harness.start_proxy(retry={"max_attempts": max_attempts})
    failing_task = asyncio.create_task(harness.post(build_job_request("failing")))
    await asyncio.sleep(0.5)
    started_at = get_loop_time()
    responses = await post_concurrently(harness, other_request_count)
    assert {response.status for response in responses} == {200}
    assert get_loop_time() - started_at < max_queue_wait_s

    failed_response = await failing_task
    trace = await harness.get_json(f"/recovery/requests/{failed_response.headers['x-recovery-id']}")
    attempt_records = [step["call"] for step in trace["steps"] if step["call"]]
    assert len(attempt_records) == len(scenario.requests) - other_request_count
    assert len(attempt_records) <= max_attempts


async def test_429s_caused_by_pacing_do_not_trigger_fallback(harness):
    harness.set_scenario(requests_per_second=2, latency_s=0.02)
    await harness.start_proxy(model={"fallback": "backup", "switch_after_consecutive_529": 2}, retry={"max_retries": 1})
    responses = await post_concurrently(harness, 60)
    assert {json.loads(response.data)["model"] for response in responses} == {"primary"}


async def test_disconnected_clients_release_queue_slots_and_permits(harness):
    harness.set_scenario(faults=[StreamFault("stall")] * 2 + [build_rate_limit_error(retry_after="1")] * 30)
    proxy = await harness.start_proxy()
    requests_task = asyncio.create_task(post_concurrently(harness, 8))
    await asyncio.sleep(5)
    requests_task.cancel()
    await asyncio.sleep(60)
    [target_state] = proxy.services.state_store.list_target_states()
    rate_limiter = target_state.rate_limiter
    assert rate_limiter.queue_depth == 0
    assert not rate_limiter.is_throttling
    assert rate_limiter.acquire_permit(0).concurrent_count == 0
