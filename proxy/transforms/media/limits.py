"""Derive the limits on a request's attachments from a provider's rejection."""

import math
from collections.abc import Collection

import msgspec
from msgspec import Struct

from proxy.classify import ErrorDetails
from proxy.classify.media_limits import MediaKind
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.protocol.media import InlineMedia, find_inline_media
from proxy.protocol.request import RequestBody
from proxy.protocol.tokens import compute_size_cap

_AUDIO_AND_VIDEO = ("audio", "video")
_DEFAULT_MAX_SIDE_PIXELS = 2000
# An attachment with fewer base64 characters is too degraded to be useful.
_MIN_USEFUL_CHARS = 20_000
# A body is reduced to this fraction of its limit, which leaves capacity for the attachments of later turns.
_BODY_TARGET_FRACTION = 0.7


class MediaLimits(Struct, frozen=True, omit_defaults=True):
    """Limits on attachments. None means no limit. Sizes in bytes count base64 characters."""

    max_bytes: int | None = None  # The maximum size of one image.
    max_side_pixels: int | None = None
    max_pixels: int | None = None
    max_images: int | None = None
    max_video_bytes: int | None = None
    max_audio_bytes: int | None = None
    max_document_bytes: int | None = None

    def to_dict(self) -> dict[str, int]:
        """Return the limits that are set, by field name."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value}

    def merge(self, other: MediaLimits) -> MediaLimits:
        """Return the lower of each limit."""
        merged = self.to_dict()
        for name, value in other.to_dict().items():
            merged[name] = min(value, merged.get(name, value))
        return MediaLimits(**merged)


def get_reported_limits(request: RequestBody, details: ErrorDetails) -> MediaLimits:
    """Return the limits that an error reports.

    A limit in bytes applies to the kind of attachment that the error names. If the error names none, it applies to
    images, to documents and to each kind of audio or video that exceeds it.
    """
    max_bytes = details.max_bytes or math.inf
    candidates = _list_audio_video(request, details.media_kind)
    oversized_kinds = {media.kind for media in candidates if len(media.text) > max_bytes}
    audio_video_limits = _build_audio_video_limits(oversized_kinds, details.max_bytes)
    if details.media_kind in _AUDIO_AND_VIDEO:
        return audio_video_limits
    image_limits = MediaLimits(details.max_bytes, details.max_side_pixels, details.max_pixels, details.max_images)
    if details.media_kind is MediaKind.IMAGE:
        return image_limits
    return image_limits.merge(audio_video_limits).merge(MediaLimits(max_document_bytes=details.max_bytes))


def estimate_limits(request: RequestBody, media_kind: MediaKind | None) -> MediaLimits:
    """Return limits for an error that reports none: half the size of the largest attachment of `media_kind`.

    A document cannot be shrunk, only removed, so its limit excludes only the largest one.
    """
    largest_image_chars = max(list_image_sizes(request), default=0)
    largest_media = max(_list_audio_video(request, media_kind), key=lambda media: len(media.text), default=None)
    largest_media_chars = len(largest_media.text) if largest_media else 0
    largest_document_chars = 0 if media_kind else max(_list_document_sizes(request), default=0)
    if largest_document_chars > max(largest_image_chars, largest_media_chars, _MIN_USEFUL_CHARS):
        return MediaLimits(max_document_bytes=largest_document_chars - 1)
    if largest_media and (media_kind or largest_media_chars > largest_image_chars):
        max_bytes = max(largest_media_chars // 2, _MIN_USEFUL_CHARS)
        return _build_audio_video_limits({largest_media.kind}, max_bytes)
    max_bytes = max(largest_image_chars // 2, _MIN_USEFUL_CHARS)
    return MediaLimits(max_bytes=max_bytes, max_side_pixels=_DEFAULT_MAX_SIDE_PIXELS)


def compute_limits_for_body(request: RequestBody, max_body_bytes: int | None) -> MediaLimits | None:
    """Return the limit on each attachment that makes the body fit `max_body_bytes`.

    Return None if attachments are less than half of the body, or would become too small to be useful.
    """
    sizes = list_image_sizes(request) + [len(media.text) for media in _list_audio_video(request, media_kind=None)]
    body_bytes = len(request.raw)
    if sum(sizes) < body_bytes / 2:
        return None
    target_bytes = _BODY_TARGET_FRACTION * min(max_body_bytes or body_bytes, body_bytes)
    other_bytes = body_bytes - sum(sizes)
    size_cap = compute_size_cap(list(map(float, sizes)), target_bytes - other_bytes)
    if size_cap < _MIN_USEFUL_CHARS:
        return None
    max_bytes = int(size_cap)
    return MediaLimits(max_bytes=max_bytes, max_video_bytes=max_bytes, max_audio_bytes=max_bytes)


def list_image_sizes(request: RequestBody) -> list[int]:
    """Return the number of base64 characters in each inline image."""
    editor = request.api.history_editor
    sizes = []
    for item in request.items:
        for part in editor.iter_attachments(item):
            if not find_inline_media(part) and (image := editor.get_inline_image(part)):
                sizes.append(len(image.base64))
    return sizes


def _list_document_sizes(request: RequestBody) -> list[int]:
    """Return the size in bytes of each attachment part that is not an inline image, audio or video."""
    editor = request.api.history_editor
    parts = [*editor.iter_attachments(item) for item in request.items]
    documents = [part for part in parts if not find_inline_media(part) and not editor.get_inline_image(part)]
    return [len(jsonio.dumps(document)) for document in documents]


def _list_audio_video(request: RequestBody, media_kind: MediaKind | None) -> list[InlineMedia]:
    """Return the inline audio and video of `media_kind`, or of any kind if it is None, including in tool results."""
    found = []

    def visit_part(part: Json) -> Json:
        media = find_inline_media(part)
        if media and media_kind in (None, media.kind):
            found.append(media)
        return part

    for item in request.items:
        request.api.history_editor.map_parts(item, visit_part)
    return found


def _build_audio_video_limits(kinds: Collection[str], max_bytes: int | None) -> MediaLimits:
    return MediaLimits(
        max_video_bytes=max_bytes if "video" in kinds else None,
        max_audio_bytes=max_bytes if "audio" in kinds else None,
    )
