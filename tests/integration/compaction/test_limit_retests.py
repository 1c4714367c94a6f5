"""If a provider reports no limit, the proxy estimates one, and periodically retests it with an uncompacted request."""

from itertools import pairwise

from proxy.mock_provider import HttpError
from tests.support.harness import buffered_only, parametrize_apis

pytestmark = [parametrize_apis("chat"), buffered_only]


async def send_turns(client, turn_count):
    history = [client.build_user_message("Keep every module as it is.")]
    for turn in range(turn_count):
        await client.send_request(history)
        history.append(client.build_assistant_message(f"Noted rule {turn}. " + "I looked at one more file. " * 40))
        history.append(client.build_user_message("Go on."))


async def test_limit_estimated_from_transient_rejection_is_discarded(harness, start_proxy):
    scenario = harness.set_scenario(faults=[None] * 6 + [HttpError(500, "Context size has been exceeded.")])
    client = await start_proxy()
    await send_turns(client, 30)
    assert scenario.requests[7].raw_body not in client.request_bodies
    assert [request.raw_body for request in scenario.requests[-10:]] == client.request_bodies[-10:]


async def test_retest_interval_doubles_up_to_48_turns(harness, start_proxy):
    scenario = harness.set_scenario(context_window=6000, reports_token_counts=False)
    client = await start_proxy()
    await send_turns(client, 160)
    retest_turns = []
    for request in scenario.requests:
        is_uncompacted = request.raw_body in client.request_bodies
        if is_uncompacted and not request.was_accepted:
            retest_turns.append(client.request_bodies.index(request.raw_body))
    assert [later - earlier for earlier, later in pairwise(retest_turns)] == [10, 20, 40, 48]
