"""The command line keeps its released commands, flags and output."""

import asyncio
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.compatibility.inputs import QUOTA_ERROR, RELEASED_CONFIG
from tests.compatibility.names import find_missing_names
from tests.support.harness import CHAT_REQUEST
from tests.support.processes import find_free_port, run_command, run_proxy_process

EXPLAIN_CASES = Path(__file__).with_name("explain_cases.json")
SERVE_FLAGS = "--upstream --provider --fallback --config --host --port --inject --seed --no-recovery"
RELEASED_ARGUMENTS = {
    "": f"demo run check explain --version {SERVE_FLAGS}",
    "run": f"--anthropic --log-file {SERVE_FLAGS}",
    "check": "--upstream --provider --fallback --config --host --port",
    "demo": "--host --port --once",
    "explain": "--config",
}
# This program posts to the base URL in the variable `argv[1]` plus the path `argv[2]`, and prints the model used.
CLIENT_PROGRAM = f"""
import os, sys, urllib.request
url = os.environ[sys.argv[1]] + sys.argv[2]
print(urllib.request.urlopen(url, {json.dumps(CHAT_REQUEST).encode()!r}).headers["x-recovery-model"])
"""


@pytest.mark.parametrize("command", RELEASED_ARGUMENTS)
def test_help_lists_released_commands_and_flags(command):
    help_text = run_command(*command.split(), "--help").stdout
    usage = help_text.partition("examples:")[0]
    assert not find_missing_names(RELEASED_ARGUMENTS[command], re.findall(r"[\w-]+", usage))


def test_explain_prints_released_fields():
    cases = json.loads(EXPLAIN_CASES.read_text(encoding="utf-8"))
    stdin = "".join(json.dumps(case["input"]) + "\n" for case in cases)
    outputs = map(json.loads, run_command("explain", stdin=stdin).stdout.splitlines())
    for case, output in zip(cases, outputs, strict=True):
        expected = dict(case["output"])
        assert output["facts"].items() >= expected.pop("facts").items(), case["input"]
        assert output.items() >= expected.items(), case["input"]


def test_explain_prints_documented_example_and_reports_invalid_line():
    example = '{"status": 400, "body": "prompt is too long: 9000 tokens > 8192 maximum"}'
    result = run_command("explain", stdin=f"{example}\nnot JSON\n")
    example_output, error_output = result.stdout.splitlines()
    assert example_output == (
        '{"category":"context_overflow","facts":{"context_limit":8192,"input_tokens":9000},'
        '"remedies":["clamp","compact","fallback"]}'
    )
    assert "error" in json.loads(error_output)
    assert result.returncode == 1


@pytest.mark.real_time
async def test_serve_applies_flags_and_prints_spans(harness, tmp_path):
    harness.set_scenario(persistent_fault=QUOTA_ERROR)
    harness.set_scenario(model="second", persistent_fault=QUOTA_ERROR)
    flags = ["--upstream", harness.provider.url, "--fallback", "second", "--fallback", "backup"]
    flags += ["--host", "127.0.0.1", "--config", str(RELEASED_CONFIG)]
    trace_id = "ab" * 16
    log_path = tmp_path / "log"
    with (
        log_path.open("w") as log_file,
        run_proxy_process(*flags, log=log_file, OTEL_TRACES_EXPORTER="console") as process,
    ):
        harness.url = process.url
        await harness.post(headers={"traceparent": f"00-{trace_id}-{'cd' * 8}-01"})
        process.terminate()
        stdout, _ = await asyncio.to_thread(process.communicate)
    assert process.returncode == 0
    assert harness.requested_models == ["primary", "second", "backup"]
    assert stdout.count("SpanKind.SERVER") == 1
    assert stdout.count("SpanKind.CLIENT") == 3
    assert stdout.count(trace_id) == 4
    assert '"gen_ai.request.model": "backup"' in stdout
    last_event = json.loads(log_path.read_text().splitlines()[-1])
    assert last_event["event"] == "request_finished"


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("api_flags", "variable", "path"),
    [([], "OPENAI_BASE_URL", "/chat/completions"), (["--anthropic"], "ANTHROPIC_BASE_URL", "/v1/messages")],
)
async def test_run_sets_base_url_and_prints_summary(harness, tmp_path, api_flags, variable, path):
    harness.set_scenario(persistent_fault=QUOTA_ERROR)
    log_path = tmp_path / "log"
    flags = [*api_flags, "--upstream", harness.provider.url, "--fallback", "backup", "--log-file", str(log_path)]
    program = [sys.executable, "-c", CLIENT_PROGRAM, variable, path]
    result = await asyncio.to_thread(run_command, "run", *flags, "--", *program)
    assert result.returncode == 0
    assert result.stdout == "backup\n"
    assert "1 recovered" in result.stderr
    assert "recovery_step" in log_path.read_text()


@pytest.mark.real_time
async def test_check_prints_settings_without_secrets_and_warns_of_unknown_fallback(harness):
    variables = {"RECOVERY_CONFIG": str(RELEASED_CONFIG), "RECOVERY_SERVER__AUTH_TOKEN": "a-secret"}
    flags = ["--upstream", harness.provider.url, "--fallback", "typo"]
    result = await asyncio.to_thread(run_command, "check", *flags, **variables)
    assert result.returncode == 0
    assert tomllib.loads(result.stdout)["retry"]["max_attempts"] == 16
    assert 'warning: "typo"' in result.stdout
    assert "a-secret" not in result.stdout


def test_check_exits_with_status_2_for_unreachable_upstream():
    result = run_command("check", "--upstream", f"http://127.0.0.1:{find_free_port()}/v1")
    assert result.returncode == 2
