"""These tests run the proxy in front of llama.cpp.

Set REAL_UPSTREAM to a command that serves a model with a 2,048-token context window on the port in its first argument.
"""

import asyncio
import os
import re
import shlex
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.harness import buffered_chat_only, buffered_only, parametrize_apis, streaming_only
from tests.support.processes import find_free_port
from tests.support.sdk_clients import SDK_CLIENTS

SERVER_COMMAND = os.environ.get("REAL_UPSTREAM", "")
STARTUP_TIMEOUT_S = 300
CONTEXT_WINDOW_TOKENS = 2048
# With the prompt cache disabled, the same prompt always takes the same floating-point operations.
DETERMINISTIC_OPTIONS = {"model": "smollm2", "temperature": 0, "cache_prompt": False}
QUESTION = "Describe the sun in one paragraph."

pytestmark = [
    pytest.mark.real_time,
    pytest.mark.xdist_group("llama"),
    pytest.mark.skipif(not SERVER_COMMAND, reason="needs REAL_UPSTREAM, such as .ci/real-upstream"),
]


class LlamaServer:
    """This class controls a llama.cpp process that can be restarted on the same port."""

    def __init__(self, *flags):
        self._port = find_free_port()
        self._flags = flags
        self._process = None
        self.url = f"http://127.0.0.1:{self._port}"
        self.upstream_settings = {"base_url": f"{self.url}/v1"}

    def start_process(self):
        command = [*shlex.split(SERVER_COMMAND), str(self._port), *self._flags]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill_process(self):
        self._process.kill()
        self._process.wait()

    def wait_until_ready(self):
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        while not self._is_ready():
            assert self._process.poll() is None, f"{SERVER_COMMAND} exited with status {self._process.returncode}"
            assert time.monotonic() < deadline, f"{SERVER_COMMAND} was not ready after {STARTUP_TIMEOUT_S} s"
            time.sleep(0.1)

    def _is_ready(self):
        try:
            urllib.request.urlopen(f"{self.url}/health").close()
        except urllib.error.HTTPError as error:
            error.close()
            return False
        except OSError:
            return False
        return True


@contextmanager
def run_llama_server(*flags):
    server = LlamaServer(*flags)
    server.start_process()
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.kill_process()


@pytest.fixture(scope="module")
def batching_server():
    """Yield a server that evaluates prompts in batches, which is fast."""
    with run_llama_server() as server:
        yield server


@pytest.fixture(scope="module")
def deterministic_server():
    """Yield a server that evaluates prompts one token at a time, as it does during generation.

    Batched evaluation rounds differently, so a continuation would diverge from the uninterrupted response.
    """
    with run_llama_server("--ubatch-size", "1") as server:
        yield server


@pytest.fixture
async def expected_text(deterministic_server, api):
    """Return the server's response to `QUESTION` with no proxy and no truncation."""
    client = SDK_CLIENTS[api](deterministic_server.url, stream=False)
    async with client.sdk:
        result = await send_question(client, output_limit=300)
    assert 50 < result.output_tokens < 300
    return result.text


async def send_question(client, output_limit):
    return await client.send_request([client.build_user_message(QUESTION)], limit=output_limit, **DETERMINISTIC_OPTIONS)


@buffered_only
async def test_history_of_three_context_windows_is_compacted(batching_server, start_proxy):
    client = await start_proxy(upstream=batching_server.upstream_settings)
    history = [client.build_user_message("Keep notes on what I tell you.")]
    for day in range(40):
        history.append(
            client.build_assistant_message(f"On day {day} the harbour was calm and the boats came home. " * 11)
        )
        history.append(client.build_user_message("Go on."))
    result = await client.send_request(history, limit=20, **DETERMINISTIC_OPTIONS)
    assert result.text
    original_tokens = int(re.search(r"tokens=(\d+)->", client.get_recovery_header("compacted"))[1])
    assert original_tokens > 3 * CONTEXT_WINDOW_TOKENS
    assert 700 < result.input_tokens < CONTEXT_WINDOW_TOKENS


@pytest.mark.parametrize(
    ("api", "stream"), [("chat", False), ("chat", True), ("responses", False), ("messages", False), ("messages", True)]
)
async def test_truncated_response_is_continued(deterministic_server, start_proxy, expected_text):
    # An escalation factor of 1 allows no higher output limit, so continuation is the only strategy.
    output_settings = {"escalation_factor": 1, "deliberate_below": 16}
    client = await start_proxy(upstream=deterministic_server.upstream_settings, output=output_settings)
    result = await send_question(client, output_limit=40)
    assert result.text == expected_text
    assert result.is_complete
    assert client.get_recovery_header("actions").startswith("continue")


@buffered_chat_only
async def test_truncated_response_is_escalated(deterministic_server, start_proxy, expected_text):
    client = await start_proxy(upstream=deterministic_server.upstream_settings, output={"deliberate_below": 16})
    result = await send_question(client, output_limit=40)
    assert result.text == expected_text
    assert result.is_complete
    assert client.get_recovery_header("actions").startswith("escalate")


@buffered_chat_only
async def test_request_during_server_outage_succeeds_after_restart(deterministic_server, start_proxy):
    client = await start_proxy(upstream=deterministic_server.upstream_settings)
    deterministic_server.kill_process()
    request_task = asyncio.create_task(client.send_request(limit=8, **DETERMINISTIC_OPTIONS))
    await asyncio.sleep(1)
    deterministic_server.start_process()
    result = await request_task
    assert result.text
    assert client.get_recovery_header("causes").startswith("network")


@parametrize_apis("chat", "messages")
@streaming_only
async def test_stream_is_resumed_after_server_restart(deterministic_server, start_proxy, expected_text):
    client = await start_proxy(upstream=deterministic_server.upstream_settings)
    request_task = asyncio.create_task(send_question(client, output_limit=300))
    while client.response_body.count(b"data:") < 20:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    deterministic_server.kill_process()
    deterministic_server.start_process()
    result = await request_task
    assert result.is_complete
    assert client.get_recovery_header("actions").startswith("resume")
    assert result.text == expected_text


@buffered_chat_only
@pytest.mark.parametrize("compact_settings", [{}, {"summary_model": "smollm2"}], ids=["removal note", "summary"])
async def test_conversation_of_40_turns_never_fails(batching_server, start_proxy, compact_settings, log_events):
    client = await start_proxy(upstream=batching_server.upstream_settings, compact=compact_settings)
    history = []
    for turn in range(40):
        history.append(client.build_user_message(f"Describe crate {turn}."))
        result = await client.send_request(history, limit=8, model="smollm2", temperature=0)
        assert result.text
        # The small model's own responses repeat, like the labels of few-shot examples, which are never compacted.
        answer = f"Crate {turn} holds apples, pears and plums for the market. " * 4
        history.append(client.build_assistant_message(answer))

    steps = [event for event in log_events if event["event"] == "recovery_step"]
    overflow_count = sum(step["status"] == 400 for step in steps)
    assert 1 <= overflow_count <= 2
    has_summary = any(step["decision"] == "summarise" and step["status"] == 200 for step in steps)
    assert has_summary == ("summary_model" in compact_settings)
