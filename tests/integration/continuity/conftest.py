"""These fixtures run a primary provider, and a fallback at another provider."""

import itertools

import pytest

from proxy.mock_provider import ModelOutput, Scenario


@pytest.fixture
def primary(harness):
    """Return the primary's scenario, which answers a request that ends with "question N" with "primary N."."""
    return harness.set_scenario(lambda request: ModelOutput(f"primary {request.turns[-1].text.split()[-1]}."))


@pytest.fixture
async def fallback(harness):
    """Return another provider, whose responses have other ids than those of the primary."""
    provider = await harness.add_provider()
    provider._response_numbers = itertools.count(101)
    provider.default_scenario = Scenario(ModelOutput("fallback answer."))
    return provider


@pytest.fixture
def start_with_fallback(start_proxy, fallback):
    """Return a function that starts the proxy with `fallback` as a target of `fallback_api`, and returns a client."""

    async def start(fallback_api, **sections):
        entry = {"base_url": fallback.url, "model": "backup", "apis": [fallback_api]}
        return await start_proxy(model={"fallback": [entry]}, **sections)

    return start
