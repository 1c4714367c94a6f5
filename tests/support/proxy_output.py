"""Read the proxy's own output: error codes, recovery headers, traces and log events."""

import json
import re


def parse_error(response):
    """Return the HTTP status and the `error.code` of a response from `ProxyHarness.request`."""
    return response.status, json.loads(response.data)["error"]["code"]


def parse_recovery_headers(response):
    """Return the `x-recovery-*` headers without their prefix. A stream's closing comment takes precedence."""
    comment = re.search(rb"^: (x-recovery-id: .*)$", response.data, re.MULTILINE)
    headers = response.headers
    if comment:
        headers = dict(pair.split(": ", 1) for pair in comment[1].decode().split("; "))
    prefix = "x-recovery-"
    return {name.removeprefix(prefix): value for name, value in headers.items() if name.startswith(prefix)}


async def fetch_trace(harness, response):
    """Return the trace of the request behind `response`. An `SdkClient` stands for its most recent response."""
    return await harness.get_json(f"/recovery/requests/{response.headers['x-recovery-id']}")


def filter_events(log_events, name):
    """Return the log events whose `event` field equals `name`."""
    return [event for event in log_events if event["event"] == name]
