"""This module groups the injectable fault kinds and sends a request to which a given kind applies."""

import base64
import io
import random

from PIL import Image

from proxy.faults import FaultInjection
from proxy.faults.kinds import FAULT_KINDS
from tests.support.rejections import build_tool

OUTAGE_KINDS = [name for name, kind in FAULT_KINDS.items() if kind.is_outage]
REJECTION_KINDS = ["context_overflow", "output_limit", "media_too_large", "unsupported_parameter"]
STREAM_FAULT_KINDS = [name for name in FAULT_KINDS if name.startswith("stream_")]


def build_single_outage(kind):
    """Return a `FaultInjection` whose rate and seed fail the first request's first attempt but not the next three."""
    return FaultInjection({kind: 0.2}, seed=62)


def send_request_for_fault(client, kind):
    """Return a coroutine that sends a request into which the fault `kind` can be injected."""
    if kind == "context_overflow":
        return client.send_request(client.build_tool_history(10))
    if kind == "media_too_large":
        image_part = client.build_image_part("image/png", _build_noise_png())
        return client.send_request([client.build_user_message([image_part])])
    if kind == "bad_reply":
        return client.send_request(tools=[build_tool(client, "write")])
    return client.send_request(limit=1000, temperature=0)


def _build_noise_png():
    """Return an incompressible PNG image in base64."""
    width, height = 160, 120
    pixels = random.Random(0).randbytes(width * height * 3)
    buffer = io.BytesIO()
    Image.frombytes("RGB", (width, height), pixels).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
