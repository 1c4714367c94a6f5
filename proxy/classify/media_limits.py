"""Recognize errors about the size of audio and video, and identify the kind of media that an error names."""

import re
from enum import StrEnum

from proxy.classify.patterns import compile_patterns, find_first_match


class MediaKind(StrEnum):
    IMAGE = "image"
    VIDEO = "video"
    AUDIO = "audio"


_MEDIA = r"(?:video|audio|recording)"
_EXCEEDS = r"(?:too.(?:large|big)|exceed|(?:larger|bigger|greater) than|over the|above the|oversize)"
_BYTE_SIZE = r"[\d.,]+ ?(?:[kmg]i?b|(?:mega)?bytes)"

AUDIO_VIDEO_TOO_LARGE = compile_patterns(
    rf"{_MEDIA}.{{0,60}}{_EXCEEDS}",
    rf"{_EXCEEDS}.{{0,60}}{_MEDIA}",
    rf"{_MEDIA}.{{0,60}}(?:at most|up to|(?:less|smaller|more) than|under|below|within|limit|max)~{_BYTE_SIZE}",
    rf"max\w{{0,4}} (?:\w+ ){{0,2}}{_MEDIA} (?:file )?size",
    rf"(?:{_MEDIA}[\w.]{{0,12}}|file_data): string too long",
    r"(?:视频|音频).{0,12}(?:过大|太大|超过|超出)",
)
# Transcoding preserves the duration and reduces only the byte size, so it fixes none of these errors.
NON_BYTE_LIMIT = compile_patterns(
    r"token|context|duration|\d ?(?:s|secs?|seconds?|min|minutes?|hours?)\b|时长",
    r"frames|number of|retries|deadline|time.?(?:d )?out",
)
AUDIO_VIDEO_TOO_LONG = compile_patterns(
    rf"{_MEDIA}.{{0,80}}(?:duration|\d ?(?:seconds|minutes)\b)", rf"duration~{_MEDIA}|(?:视频|音频)时长"
)
# These patterns show that an error which mentions a duration has another cause.
NON_DURATION_CAUSE = compile_patterns(rf"{_BYTE_SIZE}|token|context|time.?out|timed out|try again|retry")
# JSON parsers limit the length of a string, and only an inline attachment is long enough to reach that limit.
JSON_STRING_TOO_LONG = compile_patterns(r"string (?:value )?length \(\d+\) exceeds")

_MAX_CHARS = compile_patterns(
    r"string with maximum length (\d{5,12})",
    r"string (?:value )?length \(\d+\) exceeds~\((\d{5,12})",
)
_MAX_MEGABYTES = re.compile(r"(?:at most|up to|within|超过|超出)[^\d|]{0,20}(\d{1,6}) ?mi?b")
_KIND_PATTERNS = {
    MediaKind.IMAGE: r"image|picture|图片|图像",
    MediaKind.VIDEO: r"video|视频",
    MediaKind.AUDIO: r"audio|音频",
}


def find_media_kind(text: str) -> MediaKind | None:
    """Return the kind of media that `text` names, or None unless it names exactly one."""
    kinds = [kind for kind, pattern in _KIND_PATTERNS.items() if re.search(pattern, text)]
    return kinds[0] if len(kinds) == 1 else None


def extract_max_inline_bytes(text: str) -> int | None:
    """Return the maximum size of an inline attachment that `text` reports, in bytes."""
    match = _MAX_MEGABYTES.search(text)
    if match:
        return int(match[1]) * 1_000_000
    match = find_first_match(_MAX_CHARS, text)
    return int(match[1]) if match else None
