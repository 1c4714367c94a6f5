"""These tests pass state updates between replicas directly, on the fake clock. test_redis.py uses a real Redis."""

import asyncio

from tests.support.harness import build_rate_limit_error


async def test_incorrect_cooldown_is_cleared_on_every_replica(harness):
    scenario = harness.set_scenario(faults=[build_rate_limit_error(retry_after="3000")])
    updates = []
    first_store = (await harness.start_proxy()).services.state_store
    first_store.publish = updates.append
    await harness.post()

    second_store = (await harness.start_proxy()).services.state_store
    second_store.publish = updates.append
    second_store.apply_update(updates[-1])
    response = await harness.post(headers={"x-recovery-max-wait-s": "1"})
    assert response.status == 429
    response = await harness.post()
    assert response.status == 200
    assert len(scenario.requests) == 2
    # The successful test replaces the long cooldown with one that expires almost immediately.
    assert updates[-1].ttl_s == 1

    first_store.apply_update(updates[-1])
    await asyncio.sleep(5)
    assert not any(target_state.rate_limiter.is_throttling for target_state in first_store.list_target_states())
