"""These tests cover `--help`, `--version`, and the reporting of startup errors."""

import re
import socket
import sys

import pytest

from proxy import __version__
from proxy.cli import main
from tests.support.processes import run_command

UNREACHABLE_UPSTREAM = ("--upstream", "http://127.0.0.1:1/v1")


def assert_startup_error(exit_status, stderr, expected_message):
    assert exit_status == 2
    assert stderr.count("\n") == 1
    assert expected_message in stderr


def test_version_flag_prints_version():
    assert run_command("--version").stdout == f"recovery-proxy {__version__}\n"


def test_help_lists_commands_without_importing_dependencies():
    result = run_command("--help", PYTHONPROFILEIMPORTTIME="1")
    for command in ("demo", "run", "check", "explain"):
        assert command in result.stdout
    assert not re.search("pydantic|aiohttp|fastapi", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), "no upstream"),
        (("--upstream", "api.example.test"), "must be an http"),
        ((*UNREACHABLE_UPSTREAM, "--config", "missing.toml"), "missing.toml: No such file"),
        (("run", *UNREACHABLE_UPSTREAM), "specify the command"),
        ((*UNREACHABLE_UPSTREAM, "--inject", "quota=0.1", "--inject", "quota=0.2"), "names quota twice"),
        ((*UNREACHABLE_UPSTREAM, "--seed", "3"), "--seed needs --inject"),
        (("--no-recovery", "check", *UNREACHABLE_UPSTREAM), "not for check"),
    ],
)
def test_invalid_arguments_exit_with_one_line_error(monkeypatch, capsys, arguments, expected_message):
    # These errors occur before logging and the event loop are set up, so `main` can run in the test's process.
    monkeypatch.setattr(sys, "argv", ["recovery-proxy", *arguments])
    with pytest.raises(SystemExit) as raised:
        main()
    assert_startup_error(raised.value.code, capsys.readouterr().err, expected_message)


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [({"RECOVERY_UPSTREAM__API_KEY_ENV": "NOT_SET"}, "NOT_SET"), ({"SSL_CERT_FILE": "missing.pem"}, "SSL_CERT_FILE")],
)
def test_invalid_environment_exits_with_one_line_error(variables, expected_message):
    result = run_command(*UNREACHABLE_UPSTREAM, "--port", "0", **variables)
    assert_startup_error(result.returncode, result.stderr, expected_message)


def test_port_in_use_exits_with_one_line_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        result = run_command(*UNREACHABLE_UPSTREAM, "--port", str(port))
    assert_startup_error(result.returncode, result.stderr, "already in use")


def test_redis_url_without_redis_extra_exits_with_one_line_error(tmp_path):
    # `python -m` searches the working directory first, so this file hides the installed package.
    (tmp_path / "redis.py").write_text("raise ModuleNotFoundError('redis')")
    redis_url = "redis://127.0.0.1:1"
    result = run_command(*UNREACHABLE_UPSTREAM, "--port", "0", cwd=tmp_path, RECOVERY_STATE__REDIS_URL=redis_url)
    assert_startup_error(result.returncode, result.stderr, "needs the redis extra")
