"""These tests check when a cached constraint is kept, evicted or ignored."""

from proxy.core.enums import FailureCategory
from proxy.mock_provider import HttpError
from proxy.state.updates import StateUpdate
from proxy.transforms.constraints import RepairConstraint
from proxy.transforms.repairs import Repair
from tests.support.harness import RESPONSE_TEXT, buffered_chat_only, expect_sdk_error

UNRELATED_ERROR = HttpError(400, "Something else is wrong.")


@buffered_chat_only
async def test_unrelated_rejection_keeps_cached_constraints(harness, start_proxy):
    scenario = harness.set_scenario(max_output_tokens=4000)
    client = await start_proxy()
    await client.send_request(limit=32_000)

    scenario.faults = [UNRELATED_ERROR, UNRELATED_ERROR]
    await expect_sdk_error(client.send_request(limit=32_000))

    await client.send_request(limit=32_000)
    assert client.get_recovery_header("attempts") == "1"


@buffered_chat_only
async def test_constraint_is_evicted_once_unedited_request_is_accepted(harness, start_proxy):
    scenario = harness.set_scenario(max_output_tokens=4000, unsupported_parameters=("temperature",))
    client = await start_proxy()
    await client.send_request(limit=32_000)
    await client.send_request(limit=1000, temperature=0.5)

    # The provider now requires the parameter that it used to reject.
    scenario.unsupported_parameters = ()
    scenario.persistent_fault = lambda request: None if "temperature" in request.body else UNRELATED_ERROR
    await client.send_request(limit=1000, temperature=0.5)
    assert client.get_recovery_header("attempts") == "2"

    # The output cap was not applied to that request, so it is still cached.
    await client.send_request(limit=32_000, temperature=0.5)
    assert client.get_recovery_header("attempts") == "1"
    assert scenario.requests[-1].output_limit == 4000


@buffered_chat_only
async def test_unknown_repair_from_newer_replica_is_ignored(harness, start_proxy):
    client = await start_proxy()
    await client.send_request()
    state_store = harness.proxy.services.state_store
    [target_state] = state_store.list_target_states()
    repair = Repair("rule_of_a_later_release", "", is_post_translation=True)
    state_store.apply_update(
        StateUpdate(target_state.key, 3600, RepairConstraint(FailureCategory.INVALID_REQUEST, (repair,)))
    )
    assert (await client.send_request()).text == RESPONSE_TEXT
    assert client.get_recovery_header("outcome") == "clean"
