"""Start and configure the other gateways (peers) that a benchmark compares with recovery-proxy.

A peer is a name and a command. LiteLLM reads its routes from a file, and Portkey reads them from a request header.
The benchmarks supply both forms to every peer, so they do not need to know which gateway a command starts.
"""

import argparse
import asyncio
import json
import shlex
import tempfile
import time
from contextlib import asynccontextmanager
from typing import NamedTuple

from benchmarks.support.processes import create_temporary_file, run_process_group
from tests.support.processes import build_environment, find_free_port

API_KEY = "sk-mock"
PROXY_NAME = "recovery-proxy"

_START_TIMEOUT_S = 180
_POLL_INTERVAL_S = 0.01
_LOG_TAIL_CHARS = 2000
# These variables make LiteLLM read its bundled tables instead of downloading them.
_LITELLM_TABLES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_PEER_VARIABLES = {"NODE_ENV": "production", "LITELLM_LOG": "ERROR"} | {
    f"LITELLM_LOCAL_{table}": "True" for table in _LITELLM_TABLES
}


class Peer(NamedTuple):
    name: str
    command: str  # contains placeholders such as {port}


class Route(NamedTuple):
    """The providers to which a peer sends the requests for `model`. `timeout_s` replaces the peer's default."""

    model: str
    primary_url: str
    fallback_url: str | None = None
    timeout_s: float | None = None

    @property
    def fallback_model(self):
        return f"{self.model}-fallback"

    @property
    def urls_by_model(self):
        urls = {self.model: self.primary_url}
        if self.fallback_url:
            urls[self.fallback_model] = self.fallback_url
        return urls


def add_peer_option(parser):
    parser.add_argument(
        "--peer",
        dest="peers",
        action="append",
        default=[],
        type=_parse_peer,
        metavar="NAME=COMMAND",
        help="another gateway to measure; repeatable",
    )


def build_portkey_headers(route):
    """Return the request headers that make Portkey follow `route`."""
    if not route.fallback_url:
        return {"x-portkey-provider": "openai", "x-portkey-custom-host": route.primary_url}
    targets = []
    for model, url in route.urls_by_model.items():
        target = {"provider": "openai", "api_key": API_KEY, "custom_host": url, "override_params": {"model": model}}
        if route.timeout_s:
            target["request_timeout"] = round(route.timeout_s * 1000)
        targets.append(target)
    return {"x-portkey-config": json.dumps({"strategy": {"mode": "fallback"}, "targets": targets})}


@asynccontextmanager
async def run_peer(peer, routes, **placeholders):
    """Start `peer`, and yield its process once it listens. The process has the additional attribute `url`.

    In the command, {port} is replaced with a free port, {litellm_config} with the path of a LiteLLM configuration for
    `routes`, and each name in `placeholders` with its value.
    """
    config = json.dumps(_build_litellm_config(routes))
    with (
        create_temporary_file("litellm.yaml", config) as config_path,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        port = find_free_port()
        command = peer.command
        for name, value in (placeholders | {"port": port, "litellm_config": config_path}).items():
            command = command.replace(f"{{{name}}}", shlex.quote(str(value)))
        environment = build_environment(**_PEER_VARIABLES)
        async with run_process_group(shlex.split(command), env=environment, stdout=log, stderr=log) as process:
            if not await _wait_until_listening(process, port):
                log.seek(0)
                raise RuntimeError(f"{peer.name} did not listen on port {port}:\n{log.read()[-_LOG_TAIL_CHARS:]}")
            process.url = f"http://127.0.0.1:{port}"
            yield process


def _parse_peer(argument):
    name, _, command = argument.partition("=")
    if not name or "{port}" not in command:
        raise argparse.ArgumentTypeError(f"expected NAME=COMMAND with {{port}} in COMMAND, got {argument!r}")
    return Peer(name, command)


def _build_litellm_config(routes):
    deployments = []
    fallbacks = []
    for route in routes:
        for model, url in route.urls_by_model.items():
            parameters = {"model": f"openai/{model}", "api_base": url, "api_key": API_KEY}
            if route.timeout_s:
                parameters["stream_timeout"] = route.timeout_s
            deployments.append({"model_name": model, "litellm_params": parameters})
        if route.fallback_url:
            fallbacks.append({route.model: [route.fallback_model]})
    return {
        "model_list": deployments,
        "router_settings": {"fallbacks": fallbacks},
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": API_KEY},
    }


async def _wait_until_listening(process, port):
    """Return True when `port` accepts a connection, or False if `process` exits or the start times out."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while process.returncode is None and time.monotonic() < deadline:
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            await asyncio.sleep(_POLL_INTERVAL_S)
        else:
            writer.close()
            return True
    return False
