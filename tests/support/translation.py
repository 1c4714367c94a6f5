"""This module parametrizes tests of translation: `api` is the client's API, and `target` is the provider's API."""

from itertools import permutations

import pytest

from tests.support.sdk_clients import SDK_CLIENTS, TOOL_SCHEMA

TOOLS_BY_API = {
    "chat": [{"type": "function", "function": {"name": "write", "parameters": TOOL_SCHEMA}}],
    "responses": [{"type": "function", "name": "write", "parameters": TOOL_SCHEMA}],
    "messages": [{"name": "write", "input_schema": TOOL_SCHEMA}],
}

all_translation_directions = pytest.mark.parametrize(("api", "target"), list(permutations(SDK_CLIENTS, 2)))


def parametrize_target_api(target, *apis):
    """Return a marker that runs a test once for each client API in `apis`, translated to `target`."""
    return pytest.mark.parametrize(("api", "target"), [(api, target) for api in apis])


@pytest.fixture
def start_translating_proxy(start_proxy, target):
    """Return a variant of `start_proxy` whose upstream supports only the API `target`."""

    async def start_with_target_api(**sections):
        return await start_proxy(upstream={"apis": [target]}, **sections)

    return start_with_target_api
