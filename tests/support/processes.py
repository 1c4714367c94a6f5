"""This module runs the `recovery-proxy` command in a subprocess."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

PROXY_COMMAND = [sys.executable, "-m", "proxy"]
SETTINGS_VARIABLE_PREFIXES = ("RECOVERY_", "OTEL_")

_COMMAND_TIMEOUT_S = 60
# The banner prints the upstream URL, then the dashboard URL, and then the URL that clients use.
_CLIENT_URL_PATTERN = re.compile(r"/recovery/.*?(http://\S+)/v1(?:/chat|\n)", re.DOTALL)


def build_environment(**variables):
    """Return this process's environment without the variables that configure the proxy, and with `variables`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS_VARIABLE_PREFIXES)}
    return inherited | variables


def run_command(*arguments, stdin="", cwd=None, **variables):
    """Run the command with `arguments` and the environment `variables`, and return the `CompletedProcess`."""
    return subprocess.run(
        [*PROXY_COMMAND, *arguments],
        input=stdin,
        cwd=cwd,
        env=build_environment(**variables),
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT_S,
        check=False,
    )


@contextmanager
def run_proxy_process(*arguments, log=subprocess.DEVNULL, cwd=None, **variables):
    """Start the proxy on a free port, yield its `Popen` once it is listening, and kill it on exit.

    The `Popen` has two more attributes: `url` is the proxy's base URL, and `banner` is the standard output up to the
    line with that URL. Standard error goes to `log`. `variables` are added to the environment.
    """
    command = [*PROXY_COMMAND, *arguments, "--port", "0"]
    environment = build_environment(**variables)
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            process.banner, process.url = _read_banner(process.stdout)
            yield process
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _read_banner(stdout):
    """Read `stdout` until the proxy prints its base URL, and return the text read and that URL."""
    banner = ""
    for line in stdout:
        banner += line
        match = _CLIENT_URL_PATTERN.search(banner)
        if match:
            return banner, match[1]
    raise AssertionError(f"the proxy exited before it printed its URL; standard output: {banner!r}")


def is_process_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def wait_until(condition):
    """Poll `condition`, which another process makes true, for up to 30 s."""
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 - no event reports the change
            await asyncio.sleep(0.01)
