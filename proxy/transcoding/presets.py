"""Select the ffmpeg options for a bit rate. The output is H.264 in MP4, or MP3, which most providers accept."""

from collections.abc import Callable
from typing import NamedTuple

# These options read every packet without decoding it, which finds the duration even if the header is missing or wrong.
_MEASUREMENT_OPTIONS = ["-c", "copy", "-f", "null"]
# With one thread and no version metadata, every replica produces the same bytes, so the prompt cache stays valid.
_DETERMINISTIC_OPTIONS = ["-threads", "1", "-map_metadata", "-1", "-map_chapters", "-1", "-fflags", "+bitexact"]


class _VideoQuality(NamedTuple):
    min_bps: int
    max_side_pixels: int
    max_fps: int


# Models sample only a few frames per second, so the frame rate falls faster than the resolution.
_VIDEO_QUALITIES = (
    _VideoQuality(600_000, 1280, 15),
    _VideoQuality(250_000, 960, 10),
    _VideoQuality(100_000, 640, 8),
    _VideoQuality(30_000, 480, 4),
    _VideoQuality(8_000, 320, 2),
)
_MAX_VIDEO_BPS = 4_000_000
_MIN_AUDIO_TRACK_BPS = 12_000
_MAX_AUDIO_TRACK_BPS = 64_000
# MP3 supports only certain bit rates. Each maps to a suitable sample rate in hertz, highest bit rate first.
_MP3_SAMPLE_RATES_BY_BPS = {
    128_000: 44_100,
    96_000: 44_100,
    64_000: 32_000,
    48_000: 24_000,
    32_000: 16_000,
    24_000: 16_000,
    16_000: 16_000,
    8_000: 8_000,
}
_MIN_STEREO_BPS = 64_000


class EncodingPreset(NamedTuple):
    """A preset defines the output format for one kind of media."""

    media_type: str
    format: str
    stream_options: list[str]  # These options select the input streams to keep.
    # This function takes a rate in bits per second. It returns None if the rate is too low for usable output.
    build_codec_options: Callable[[int], list[str] | None]

    @property
    def measurement_options(self) -> list[str]:
        """These options make ffmpeg measure the duration of its input and write no output."""
        return [*self.stream_options, *_MEASUREMENT_OPTIONS]

    def build_encoding_options(self, bps: int, max_bytes: int) -> list[str] | None:
        """Return the options to encode at `bps` and stop after `max_bytes`, or None if `bps` is too low."""
        codec_options = self.build_codec_options(bps)
        if codec_options is None:
            return None
        return [*self.stream_options, *codec_options, *_DETERMINISTIC_OPTIONS, "-fs", str(max_bytes), "-f", self.format]


def _build_video_options(total_bps: int) -> list[str] | None:
    # The audio track gets one fifth of the bit rate, within its bounds.
    audio_bps = max(total_bps // 5, _MIN_AUDIO_TRACK_BPS)
    audio_bps = min(audio_bps, _MAX_AUDIO_TRACK_BPS)
    video_bps = min(total_bps - audio_bps, _MAX_VIDEO_BPS)
    quality = next((quality for quality in _VIDEO_QUALITIES if video_bps >= quality.min_bps), None)
    if quality is None:
        return None

    side = quality.max_side_pixels
    fps_filter = f"fps='min({quality.max_fps},source_fps)':eof_action=pass"
    scale_filter = f"scale='min({side},iw)':'min({side},ih)':force_original_aspect_ratio=decrease:force_divisible_by=2"
    sample_rate_hz = 16_000 if audio_bps < _MAX_AUDIO_TRACK_BPS / 2 else 32_000
    return [
        *("-vf", f"{fps_filter},{scale_filter}", "-pix_fmt", "yuv420p"),
        # Without B-frames, packets are in display order, so the timestamp of the last packet is the duration.
        *("-c:v", "libx264", "-preset", "veryfast", "-bf", "0"),
        *("-crf", "23", "-maxrate", str(video_bps), "-bufsize", str(video_bps)),
        *("-c:a", "aac", "-ac", "1", "-ar", str(sample_rate_hz), "-b:a", str(audio_bps)),
    ]


def _build_audio_options(max_bps: int) -> list[str] | None:
    for bps, sample_rate_hz in _MP3_SAMPLE_RATES_BY_BPS.items():
        if bps <= max_bps:
            options = ["-c:a", "libmp3lame", "-b:a", str(bps), "-ar", str(sample_rate_hz)]
            if bps < _MIN_STEREO_BPS:
                options += ["-ac", "1"]
            return options
    return None


PRESETS = frozendict(
    video=EncodingPreset("video/mp4", "mp4", ["-map", "0:V:0", "-map", "0:a:0?"], _build_video_options),
    audio=EncodingPreset("audio/mpeg", "mp3", ["-map", "0:a:0"], _build_audio_options),
)
