"""Transcode audio or video at decreasing bit rates until its full duration fits in a size limit."""

import asyncio
import base64
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from proxy.core.enums import StopReason
from proxy.core.text import decode_base64
from proxy.protocol.media import EncodedMedia, InlineMedia
from proxy.transcoding.ffmpeg import Ffmpeg, TranscodingError, create_temporary_file
from proxy.transcoding.presets import PRESETS
from proxy.transforms.media.audio_video import TranscodeJob, TranscodeResult

# Each thread runs one ffmpeg process at a time, so `max_workers` is also the limit on concurrent processes.
_EXECUTOR = ThreadPoolExecutor(max_workers=2, thread_name_prefix="ffmpeg")
_MAX_ENCODING_PASSES = 3
# The bit rate targets this fraction of the size limit. The rest covers container overhead and encoder overshoot.
_TARGET_SIZE_FRACTION = 0.88
# The output may measure this much shorter than the input, because its last frame and audio packet are not counted.
_DURATION_TOLERANCE_S = 1
# Base64 is processed in chunks, so that the worker thread can release the GIL to the event loop between them.
# The size is a multiple of both 3 and 4, so no chunk needs padding.
_BASE64_CHUNK_SIZE = 768 * 1024


async def transcode_media(job: TranscodeJob, timeout_s: float) -> TranscodeResult:
    """Run `job` in a worker thread. `timeout_s` includes the wait for a thread. Cancellation kills the subprocess."""
    cancelled = threading.Event()
    deadline = time.monotonic() + timeout_s
    future = asyncio.get_running_loop().run_in_executor(_EXECUTOR, _run_job, job, deadline, cancelled)
    try:
        return await asyncio.wait_for(future, timeout_s)
    except TimeoutError:
        return TranscodeResult(media=None, stop_reason=StopReason.NOT_TRANSCODABLE)
    finally:
        cancelled.set()


def _run_job(job: TranscodeJob, deadline: float, cancelled: threading.Event) -> TranscodeResult:
    path = shutil.which("ffmpeg")
    if path is None:
        return TranscodeResult(media=None, stop_reason=StopReason.NO_FFMPEG)
    try:
        ffmpeg = Ffmpeg(os.path.realpath(path), deadline, cancelled)
        with create_temporary_file() as source, create_temporary_file() as output:
            _write_decoded_media(job.media, source)
            return TranscodeResult(_encode_within_limit(ffmpeg, job, source, output))
    except TranscodingError, OSError:
        # An `OSError` means that the machine has run out of processes, file descriptors or memory.
        return TranscodeResult(media=None, stop_reason=StopReason.NOT_TRANSCODABLE)


def _encode_within_limit(ffmpeg: Ffmpeg, job: TranscodeJob, source: IO[bytes], output: IO[bytes]) -> EncodedMedia:
    preset = PRESETS[job.media.kind]
    max_bytes = job.max_chars // 4 * 3  # Four base64 characters encode three bytes.
    target_bytes = _TARGET_SIZE_FRACTION * max_bytes
    source_duration_s = ffmpeg.run(source, preset.measurement_options)
    bps = 8 * target_bytes / max(source_duration_s, 1)

    for _ in range(_MAX_ENCODING_PASSES):
        # The output may grow to twice the limit, because its size determines the bit rate of the next pass.
        options = preset.build_encoding_options(int(bps), max_bytes=2 * max_bytes)
        if options is None:
            break
        output_duration_s = ffmpeg.run(source, options, output)
        output_bytes = output.seek(0, os.SEEK_END)
        if output_bytes > max_bytes:
            bps *= target_bytes / output_bytes
            continue
        if not output_duration_s or output_duration_s < source_duration_s - _DURATION_TOLERANCE_S:
            raise TranscodingError(f"the output has {output_duration_s} s of the input's {source_duration_s} s")
        return EncodedMedia(preset.media_type, preset.format, _read_as_base64(output))
    raise TranscodingError(f"no usable bit rate fits {source_duration_s} s of media in {max_bytes} bytes")


def _write_decoded_media(media: InlineMedia, file: IO[bytes]) -> None:
    remainder = ""
    for start in range(media.data_start, len(media.text), _BASE64_CHUNK_SIZE):
        chunk = media.text[start : start + _BASE64_CHUNK_SIZE]
        # Some encoders insert line breaks. Without them, the chunk may end inside a four-character group.
        chunk = remainder + "".join(chunk.split())
        aligned_length = len(chunk) // 4 * 4
        file.write(_decode_chunk(chunk[:aligned_length]))
        remainder = chunk[aligned_length:]
    file.write(_decode_chunk(remainder))


def _decode_chunk(chunk: str) -> bytes:
    try:
        return decode_base64(chunk)
    except ValueError:
        raise TranscodingError("the media is not valid base64") from None


def _read_as_base64(file: IO[bytes]) -> str:
    file.seek(0)
    encoded_chunks = []
    while chunk := file.read(_BASE64_CHUNK_SIZE):
        encoded_chunks.append(base64.b64encode(chunk).decode())
    return "".join(encoded_chunks)
