"""These tests cover resizing and re-encoding a single image."""

import pytest
from PIL import ExifTags, Image

from proxy.transforms.media.image_encoding import ImageLimits, UnreadableImageError, shrink_image
from tests.support.images import decode_image, encode_image, generate_noise_bitmap

MAX_DECODED_PIXELS = 1e8
EXIF_ROTATE_CLOCKWISE = 6


def shrink_to_100_pixels(image):
    """Return the decoded result of shrinking `image` to at most 100 pixels on its longer side."""
    return decode_image(shrink_image(image, ImageLimits(side_pixels=100), MAX_DECODED_PIXELS).base64)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_shrunk_image_fits_limit_and_has_correct_media_type(image_format):
    image = encode_image(generate_noise_bitmap(), image_format, quality=100)
    shrunk_image = shrink_image(image, ImageLimits(base64_chars=10_000), MAX_DECODED_PIXELS)
    bitmap = decode_image(shrunk_image.base64)
    assert len(shrunk_image.base64) <= 10_000
    assert bitmap.get_format_mimetype() == shrunk_image.media_type
    assert bitmap.width / bitmap.height == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP"])
def test_transparency_is_preserved(image_format):
    bitmap = generate_noise_bitmap(mode="RGBA")
    bitmap.paste((0, 0, 0, 0), (0, 0, 100, 100))
    shrunk_bitmap = shrink_to_100_pixels(encode_image(bitmap, image_format))
    *_, alpha = shrunk_bitmap.getpixel((5, 5))
    assert alpha == 0


def test_exif_orientation_is_applied():
    bitmap = Image.new("RGB", (400, 200), "blue")
    bitmap.paste("red", (0, 0, 200, 200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    shrunk_bitmap = shrink_to_100_pixels(encode_image(bitmap, "JPEG", exif=exif))
    assert shrunk_bitmap.size == (50, 100)
    # The red left half is at the top after the rotation.
    red, _, _ = shrunk_bitmap.getpixel((25, 10))
    assert red > 200
    assert ExifTags.Base.Orientation not in shrunk_bitmap.getexif()


def test_16_bit_grayscale_keeps_its_brightness():
    shrunk_bitmap = shrink_to_100_pixels(encode_image(Image.new("I;16", (200, 200), 0x8000)))
    assert shrunk_bitmap.getpixel((5, 5)) == (128, 128, 128)


def test_decompression_bomb_is_not_decoded():
    image = encode_image(Image.new("1", (12_000, 12_000)))
    with pytest.raises(UnreadableImageError):
        shrink_image(image, ImageLimits(side_pixels=8000), MAX_DECODED_PIXELS)
