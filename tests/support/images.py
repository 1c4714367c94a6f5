"""This module generates, encodes and decodes images for tests."""

import base64
import io
import random

from PIL import Image

from proxy.protocol.history_editor import InlineImage


def generate_noise_bitmap(size=(240, 160), mode="RGB", seed=0):
    """Return a bitmap of random pixels, which no format can compress well."""
    width, height = size
    pixel_bytes = random.Random(seed).randbytes(width * height * len(mode))
    return Image.frombytes(mode, size, pixel_bytes)


def encode_image(bitmap, image_format="PNG", **save_options):
    file = io.BytesIO()
    bitmap.save(file, image_format, **save_options)
    return InlineImage(f"image/{image_format.lower()}", base64.b64encode(file.getvalue()).decode())


def decode_image(base64_data):
    return Image.open(io.BytesIO(base64.b64decode(base64_data)))
