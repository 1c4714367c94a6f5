"""Resize and re-encode one image with Pillow. This is slow, so it must run in a worker thread."""

import base64
import io
import math
from typing import NamedTuple

from PIL import Image, ImageOps

from proxy.core.text import decode_base64
from proxy.protocol.history_editor import InlineImage

# `shrink_image` applies `server.limits.max_megapixels` before it decodes anything.
Image.MAX_IMAGE_PIXELS = None
_SUPPORTED_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MIN_SIDE_PIXELS = 64
_MAX_JPEG_SIDE_PIXELS = 65_000
_LOSSY_QUALITY = 85
# The encoded size is only roughly proportional to the pixel count, so each further try aims a little lower.
_SCALE_MARGIN = 0.95
_OPAQUE_ALPHA = 255


class ImageLimits(NamedTuple):
    """The maximum size of one image."""

    base64_chars: float = math.inf
    side_pixels: float = math.inf
    total_pixels: float = math.inf


class UnreadableImageError(Exception):
    """The image is corrupt, has an unsupported format, is too large to decode, or cannot be made to fit."""


def shrink_image(image: InlineImage, limits: ImageLimits, max_decoded_pixels: float) -> InlineImage:
    """Return a copy of `image` that is within `limits`, or `image` itself if it already is.

    Raises `UnreadableImageError` instead of decoding more than `max_decoded_pixels`.
    """
    try:
        with Image.open(io.BytesIO(decode_base64(image.base64)), formats=_SUPPORTED_FORMATS) as source:
            long_side = max(source.size)
            pixel_count = source.width * source.height
            scale = min(1, limits.side_pixels / long_side, math.sqrt(limits.total_pixels / pixel_count))
            if scale == 1 and len(image.base64) <= limits.base64_chars:
                return image
            if pixel_count > max_decoded_pixels:
                raise UnreadableImageError
            scale = min(scale, _MAX_JPEG_SIDE_PIXELS / long_side)
            return _encode_within_limit(_normalize_bitmap(source), source.format, scale, limits.base64_chars)
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError from error


def _normalize_bitmap(bitmap: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, and convert to RGB, or to RGBA if any pixel is transparent.

    A copy can take 400 MB, so a conversion is skipped where the mode already matches.
    """
    ImageOps.exif_transpose(bitmap, in_place=True)
    if bitmap.mode.startswith("I"):
        # A plain conversion would clip 16-bit grayscale to white.
        bitmap = bitmap.point(lambda value: value / 256)
    if bitmap.has_transparency_data:
        if bitmap.mode != "RGBA":
            bitmap = bitmap.convert("RGBA")
        min_alpha = bitmap.getchannel("A").getextrema()[0]
        if min_alpha != _OPAQUE_ALPHA:
            return bitmap
    if bitmap.mode != "RGB":
        bitmap = bitmap.convert("RGB")
    return bitmap


def _select_compact_format(bitmap: Image.Image, original_format: str | None) -> str:
    """Return the smallest format that the provider surely reads: PNG, JPEG, or the format that the client sent."""
    if original_format == "WEBP":
        return "WEBP"
    return "PNG" if bitmap.mode == "RGBA" else "JPEG"


def _encode_within_limit(
    bitmap: Image.Image, original_format: str | None, scale: float, max_base64_chars: float
) -> InlineImage:
    """Encode `bitmap` at `scale`, and at smaller scales until the result has at most `max_base64_chars`."""
    compact_format = _select_compact_format(bitmap, original_format)
    formats = [compact_format]
    is_original_lossless = original_format in ("PNG", "GIF")
    if scale < 1 and is_original_lossless and compact_format != "PNG":
        # Text stays sharpest in PNG, which may fit if only the dimensions were too large.
        formats = ["PNG", compact_format]
    while True:
        size = (max(int(bitmap.width * scale), 1), max(int(bitmap.height * scale), 1))
        resized = bitmap.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
        for format_name in formats:
            output = io.BytesIO()
            resized.save(output, format_name, quality=_LOSSY_QUALITY)
            encoded = base64.b64encode(output.getbuffer()).decode()
            if len(encoded) <= max_base64_chars:
                return InlineImage(f"image/{format_name.lower()}", encoded)
        if max(size) <= _MIN_SIDE_PIXELS:
            raise UnreadableImageError
        formats = [compact_format]
        scale *= _SCALE_MARGIN * math.sqrt(max_base64_chars / len(encoded))
