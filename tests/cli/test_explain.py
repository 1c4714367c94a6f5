"""These tests cover the `explain` command."""

import json

from tests.support.processes import run_command


def test_explain_prints_one_result_for_each_nonblank_line():
    rate_limit = {"status": 429, "headers": {"Retry-After": 7}, "body": {"error": {"message": "Slow down."}}}
    input_lines = [json.dumps(rate_limit), "", "invalid JSON", '{"status": 401}']
    result = run_command("explain", stdin="\n".join(input_lines) + "\n")
    rate_limit_output, invalid_output, auth_output = map(json.loads, result.stdout.splitlines())
    assert rate_limit_output == {
        "category": "rate_limit",
        "facts": {"retry_after_s": 7},
        "remedies": ["resume", "retry", "fallback"],
    }
    assert "line 3" in invalid_output["error"]
    assert auth_output["category"] == "auth"
    assert result.returncode == 1


def test_explain_applies_custom_error_rules_from_config_file(tmp_path):
    config_path = tmp_path / "my.toml"
    config_path.write_text('[[errors]]\ncontains = "warming up"\ncategory = "overloaded"')
    result = run_command("explain", "--config", str(config_path), stdin='{"status": 400, "body": "Warming up."}')
    assert json.loads(result.stdout)["category"] == "overloaded"
