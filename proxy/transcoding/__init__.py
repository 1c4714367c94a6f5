"""Reduce the size of inline audio or video with ffmpeg.

`presets` selects the ffmpeg options for a bit rate, `ffmpeg` runs the subprocess under resource limits, and
`transcoder` lowers the bit rate until the output fits.
"""

from proxy.transcoding.transcoder import transcode_media

__all__ = ["transcode_media"]
