"""This test covers the `demo` command."""

import re
import urllib.request

from tests.support.processes import run_proxy_process


def test_demo_recovers_from_every_fault_and_keeps_serving():
    with run_proxy_process("demo") as demo:
        table, _, usage_hint = demo.banner.partition("\n\n")
        _header, _separator, *rows = table.splitlines()
        assert len(rows) == 9
        assert sum("translated chat->messages" in row for row in rows) == 1
        for row in rows:
            # Only the proxy's column, which lists the actions in parentheses, has a complete response.
            assert row.count("complete response") == 1
            assert "complete response (" in row

        url, body = re.search(r"curl -i (\S+) .* -d '(.*)'", usage_hint).groups()
        with urllib.request.urlopen(url, body.encode()) as response:
            assert response.headers["x-recovery-outcome"] == "recovered"

        demo.terminate()
        assert demo.wait(10) == 0
