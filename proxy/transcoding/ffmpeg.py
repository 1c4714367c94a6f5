"""Run ffmpeg on untrusted input from a client. These functions block, so call them from a worker thread."""

import os
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from typing import IO, NamedTuple

MAX_MEMORY_MB = 384
# Only self-contained formats are allowed. Playlists, concat scripts and image sequences can refer to other files.
_ALLOWED_DEMUXERS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,wav,mp3,aac,flac,aiff,amr,caf"
# A shell sets the resource limits, because Python can set them safely only after the subprocess has started.
# The CPU time limit terminates the subprocess if the proxy is killed.
_ULIMIT_SCRIPT = 'ulimit -c 0; ulimit -d "$1"; ulimit -t "$2"; shift 2; exec "$@"'
_CPU_LIMIT_MARGIN_S = 2
_POLL_INTERVAL_S = 0.05


class TranscodingError(Exception):
    """The media is unreadable, cannot be made small enough, or exceeded a time or memory limit."""


class Ffmpeg(NamedTuple):
    """This is the ffmpeg executable, with the deadline and cancellation flag that all runs of one job share."""

    path: str
    deadline: float  # A `time.monotonic()` timestamp.
    cancelled: threading.Event

    def run(self, source: IO[bytes], options: list[str], output: IO[bytes] | None = None) -> float:
        """Run ffmpeg on `source` with the output `options`, and return the seconds of media that it processed."""
        self._raise_if_stopped()
        file_descriptors = [source.fileno()]
        if output:
            file_descriptors.append(output.fileno())
        with subprocess.Popen(
            self._build_command(source, options, output),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=file_descriptors,
            env={},  # The proxy's environment contains API keys.
            cwd="/",
        ) as process:
            try:
                progress_report = self._wait_for_exit(process)
            finally:
                process.kill()
        if process.returncode:
            raise TranscodingError(f"ffmpeg exited with status {process.returncode}")
        return _parse_processed_duration_s(progress_report)

    def _build_command(self, source: IO[bytes], options: list[str], output: IO[bytes] | None) -> list[str]:
        max_memory_kb = MAX_MEMORY_MB * 1024
        max_cpu_s = int(self.deadline - time.monotonic()) + _CPU_LIMIT_MARGIN_S
        source_path = _rewind_and_get_path(source)
        output_path = _rewind_and_get_path(output) if output else "-"
        return [
            *("/bin/sh", "-c", _ULIMIT_SCRIPT, "sh", str(max_memory_kb), str(max_cpu_s)),
            *(self.path, "-nostdin", "-y", "-v", "quiet", "-progress", "pipe:1", "-filter_threads", "1"),
            *("-protocol_whitelist", "file", "-format_whitelist", _ALLOWED_DEMUXERS),
            *("-threads", "1", "-i", source_path),
            *options,
            output_path,
        ]

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> bytes:
        """Return the standard output of `process` when it exits. Poll for cancellation and the deadline until then."""
        while True:
            with suppress(subprocess.TimeoutExpired):
                stdout, _ = process.communicate(timeout=_POLL_INTERVAL_S)
                return stdout
            self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self.cancelled.is_set() or time.monotonic() > self.deadline:
            raise TranscodingError("the job was cancelled or passed its deadline")


def create_temporary_file() -> IO[bytes]:
    """Return an anonymous file. A pipe would not work, because MP4 requires seeking.

    On Linux the file is in memory, so no writable directory is required.
    """
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("media"), "w+b")
    return tempfile.TemporaryFile()


def _rewind_and_get_path(file: IO[bytes]) -> str:
    file.seek(0)  # Seeking also flushes buffered writes.
    return f"/dev/fd/{file.fileno()}"


def _parse_processed_duration_s(progress_report: bytes) -> float:
    """Return the last `out_time_us` value of the `-progress` output in seconds, or 0 if there is none."""
    _, _, last_entry = progress_report.rpartition(b"out_time_us=")
    microseconds, _, _ = last_entry.partition(b"\n")
    if not microseconds.isdigit():
        return 0
    return int(microseconds) / 1e6
