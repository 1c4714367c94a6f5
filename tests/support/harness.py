"""This module runs a real proxy and a mock provider on loopback, in the event loop of the test."""

import asyncio
import io
import json
from contextlib import AsyncExitStack
from itertools import pairwise

import aiohttp
import pytest

from proxy.config import Settings
from proxy.mock_provider import HttpError, MockProvider, ModelOutput, Scenario, ToolCall
from proxy.server.lifecycle import run_proxy
from tests.support.sdk_clients import SDK_CLIENTS, SDK_ERRORS

# The mock provider counts each of these words as one token.
RESPONSE_WORDS = [f"wörd{number}" for number in range(200)]
RESPONSE_TEXT = " ".join(RESPONSE_WORDS) + "."
TOOL_ARGUMENTS = {"text": RESPONSE_TEXT}
TOOL_CALL = ToolCall("write", json.dumps(TOOL_ARGUMENTS, ensure_ascii=False))
OVERLOADED_ERROR = HttpError(529, "Overloaded", "overloaded_error")
CHAT_REQUEST = {"model": "primary", "messages": [{"role": "user", "content": "Hello"}]}
# The proxy detects the loopback mock provider as a local server, which it does not hedge early or time out quickly.
# This `[upstream]` section makes the proxy treat it as a remote provider.
REMOTE_UPSTREAM = {"local": False}

# aiohttp emits a ResourceWarning for a larger request body unless the body is a file object.
_MAX_BYTES_PAYLOAD_SIZE = 2**20

# These markers, and `parametrize_apis`, restrict the combinations of the `api` and `stream` fixtures.
streaming_only = pytest.mark.parametrize("stream", [True], ids=["stream"])
buffered_only = pytest.mark.parametrize("stream", [False], ids=["buffered"])
# This marker covers each API and each response mode in three combinations instead of six. It suits behavior that
# does not depend on how the two interact, such as a decision that is made before any output.
each_api_once = pytest.mark.parametrize(
    ("api", "stream"),
    [("chat", False), ("responses", False), ("messages", True)],
    ids=["chat-buffered", "responses-buffered", "messages-stream"],
)
# This marker selects one combination, for behavior that depends on neither the API nor the response mode.
buffered_chat_only = pytest.mark.parametrize(("api", "stream"), [("chat", False)], ids=["chat-buffered"])


def parametrize_apis(*apis):
    """Return a marker that runs a test only for the client APIs named in `apis`."""
    return pytest.mark.parametrize("api", apis)


def get_loop_time():
    return asyncio.get_running_loop().time()


def build_rate_limit_error(**headers):
    """Return a 429 error with `headers`, whose names are written with underscores in place of hyphens."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return HttpError(429, "Rate limit reached.", "rate_limit_exceeded", headers)


class ProxyHarness(AsyncExitStack):
    """This context manager owns the mock providers, the proxy and the clients of one test.

    Attributes:
        provider: The mock provider that is the proxy's default upstream.
        fallback_scenario: The scenario of the model "backup" on `provider`.
        http: An aiohttp session with no connection limit and no timeout.
        proxy: The proxy that `start_proxy` started last.
        url: The base URL of `proxy`, without "/v1".
    """

    async def __aenter__(self):
        await super().__aenter__()
        self.provider = await self.add_provider()
        self.fallback_scenario = self.set_scenario(model="backup")
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None))
        self.http = await self.enter_async_context(session)
        return self

    async def add_provider(self, **options):
        """Start and return another mock provider, which responds with `RESPONSE_TEXT` by default."""
        provider = await self.enter_async_context(MockProvider().serve(**options))
        provider.default_scenario = Scenario(ModelOutput(RESPONSE_TEXT))
        return provider

    def set_scenario(self, output=None, *, model="primary", **scenario_fields):
        """Set and return the `Scenario` of `model` on the default provider. `output` defaults to `RESPONSE_TEXT`."""
        scenario = Scenario(output or ModelOutput(RESPONSE_TEXT), **scenario_fields)
        self.provider.scenarios[model] = scenario
        return scenario

    async def start_proxy(self, fault_injection=None, **sections):
        """Start and return a proxy on a free port, with one keyword argument for each settings section.

        `upstream.base_url` defaults to the default provider. Pass `upstream=None` for no default upstream.
        """
        upstream = sections.get("upstream", {})
        if upstream is not None:
            sections["upstream"] = {"base_url": self.provider.url} | upstream
        sections["server"] = {"port": 0} | sections.get("server", {})
        self.proxy = await self.enter_async_context(run_proxy(Settings(**sections), fault_injection))
        self.url = self.proxy.url
        return self.proxy

    def create_client(self, api="chat", stream=False, **options):
        """Return an `SdkClient` that calls the proxy through `api`."""
        client = SDK_CLIENTS[api](self.url, stream, **options)
        self.push_async_callback(client.sdk.close)
        return client

    async def request(self, method, path, **options):
        """Send a request to the proxy, and return the aiohttp response with its complete body in `data`."""
        body = options.get("data")
        if isinstance(body, bytes) and len(body) > _MAX_BYTES_PAYLOAD_SIZE:
            options["data"] = io.BytesIO(body)
        async with self.http.request(method, self.url + path, **options) as response:
            response.data = await response.read()
        return response

    async def post(self, body=CHAT_REQUEST, path="/v1/chat/completions", **options):
        """Send a POST request to the proxy. `body` is encoded as JSON unless it is bytes."""
        if isinstance(body, bytes):
            return await self.request("POST", path, data=body, **options)
        return await self.request("POST", path, json=body, **options)

    async def get_json(self, path):
        response = await self.request("GET", path)
        return json.loads(response.data)

    @property
    def requested_models(self):
        """The model of each request that the default provider received, in order and without probes."""
        return [request.model for request in self.provider.requests]


async def expect_sdk_error(awaitable):
    """Assert that `awaitable` raises an API error of either SDK, and return that error."""
    with pytest.raises(SDK_ERRORS) as exception_info:
        await awaitable
    return exception_info.value


def get_request_intervals(scenario):
    """Return the seconds between consecutive requests to `scenario`, rounded to two decimal places."""
    timestamps = [request.timestamp for request in scenario.requests]
    return [round(later - earlier, 2) for earlier, later in pairwise(timestamps)]
