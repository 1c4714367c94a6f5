"""These tests cover inline audio and video that exceed a provider's size limit."""

import asyncio
import base64
import functools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from proxy.mock_provider import HttpError
from proxy.recovery import transcode_runner
from proxy.transcoding import ffmpeg
from tests.support.harness import RESPONSE_TEXT, buffered_only, each_api_once, expect_sdk_error, parametrize_apis
from tests.support.processes import is_process_running, wait_until

FFMPEG_PATH = shutil.which("ffmpeg")
requires_ffmpeg = pytest.mark.skipif(not FFMPEG_PATH, reason="ffmpeg is not on PATH")

MAX_BASE64_CHARS = 60_000
SIZE_LIMIT_ERROR = HttpError(400, f"Exceeded limit on max bytes per data-uri item : {MAX_BASE64_CHARS}")
INVALID_MEDIA = base64.b64encode(b"no video " * MAX_BASE64_CHARS).decode()
DURATION_S = 5
EXPECTED_DURATION_S = pytest.approx(DURATION_S, abs=0.3)
# These ffmpeg options generate noise, which does not compress well.
VIDEO_INPUT = ("-f", "lavfi", "-i", f"color=gray:size=161x121:rate=25:duration={DURATION_S},noise=alls=40:allf=t")
AUDIO_INPUT = ("-f", "lavfi", "-i", f"anoisesrc=duration={DURATION_S}:seed=1")


class MediaInfo(NamedTuple):
    codecs: list[str]
    duration_s: float


@functools.cache
def generate_media(file_name, *options):
    """Run ffmpeg with `options`, and return the output in base64. The extension of `file_name` selects the format."""
    with tempfile.TemporaryDirectory() as output_directory:
        subprocess.run([FFMPEG_PATH, "-v", "error", *options, file_name], cwd=output_directory, check=True)
        return base64.b64encode(Path(output_directory, file_name).read_bytes()).decode()


def generate_video():
    # A MOV file has its index at the end, so reading it requires seeking.
    return generate_media("clip.mov", *VIDEO_INPUT, *AUDIO_INPUT, "-c:v", "mpeg4", "-q:v", "4")


def generate_silent_video(file_name):
    return generate_media(file_name, *VIDEO_INPUT, "-q:v", "4")


def generate_audio():
    return generate_media("clip.wav", *AUDIO_INPUT)


def inspect_media(base64_data):
    """Decode `base64_data` with ffmpeg, and return its codecs and the duration that was decoded."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(base64.b64decode(base64_data))
        command = [FFMPEG_PATH, "-i", file.name, "-f", "null", "-"]
        log = subprocess.run(command, capture_output=True, check=True, text=True).stderr
    input_description, _, _ = log.partition("Stream mapping")
    codecs = re.findall(r"(?:Video|Audio): (\w+)", input_description)
    progress_times = re.findall(r"time=00:00:([\d.]+)", log)
    return MediaInfo(codecs, float(progress_times[-1]))


def find_inline_media(request):
    """Return the long base64 strings in the body of `request`."""
    return re.findall(r"[A-Za-z0-9+/=]{2000,}", request.raw_body.decode())


def set_size_limit_scenario(harness, error=SIZE_LIMIT_ERROR):
    def reject_large_media(request):
        is_over_limit = any(len(media) > MAX_BASE64_CHARS for media in find_inline_media(request))
        return error if is_over_limit else None

    return harness.set_scenario(persistent_fault=reject_large_media)


def build_media_part(api, base64_data, media_type="video/quicktime"):
    url = f"data:{media_type};base64,{base64_data}"
    return {
        "chat": {"type": "video_url", "video_url": {"url": url}},
        "responses": {"type": "input_file", "file_data": url},
        "messages": {"type": "video", "source": {"type": "base64", "media_type": media_type, "data": base64_data}},
    }[api]


def build_video_history(client, base64_data):
    return [client.build_user_message([build_media_part(client.api, base64_data)])]


@requires_ffmpeg
@each_api_once
async def test_video_is_transcoded_once_and_reused_on_later_turns(harness, start_proxy, monkeypatch):
    scenario = set_size_limit_scenario(harness)
    client = await start_proxy()
    history = build_video_history(client, generate_video())
    result = await client.send_request(history)
    assert result.text == RESPONSE_TEXT

    # Without ffmpeg, the next turn can succeed only with the cached output.
    monkeypatch.setenv("PATH", "")
    history += [client.build_assistant_message("Noise."), client.build_user_message("And?")]
    result = await client.send_request(history)
    assert result.text == RESPONSE_TEXT
    _, transcoded_request, next_request = scenario.requests
    [video] = find_inline_media(transcoded_request)
    video_info = inspect_media(video)
    assert video_info.codecs == ["h264", "aac"]
    assert video_info.duration_s == EXPECTED_DURATION_S
    assert b"video/mp4" in transcoded_request.raw_body
    assert find_inline_media(next_request) == [video]
    assert client.get_recovery_header("attempts") == "1"
    assert client.get_recovery_header("actions") == "shrink_media"


@requires_ffmpeg
@buffered_only
@pytest.mark.parametrize(
    ("api", "original_template", "expected_template"),
    [
        ("chat", '"input_audio": {"data": "@", "format": "wav"}', '"input_audio": {"data": "@", "format": "mp3"}'),
        ("chat", '"input_audio": {"data": "data:;base64,@"}', '"input_audio": {"data": "data:audio/mpeg;base64,@"}'),
        ("chat", '"input_audio": "@"', '"input_audio": "@"'),
        ("chat", '"audio_url": {"url": "data:audio/wav;base64,@"}', '"audio_url": {"url": "data:audio/mpeg;base64,@"}'),
        ("chat", '"image_url": "data:audio/wav;base64,@"', '"image_url": "data:audio/mpeg;base64,@"'),
        ("chat", '"file": {"file_data": "@", "filename": "a.wav"}', '"file": {"file_data": "@", "filename": "a.mp3"}'),
        ("responses", '"input_audio": {"data": "@", "format": "wav"}', '"input_audio": {"data": "@", "format": "mp3"}'),
    ],
)
async def test_transcoded_audio_keeps_part_structure_and_has_correct_format(
    harness, start_proxy, original_template, expected_template
):
    def build_part(template, base64_data):
        """Return a part with the one JSON field in `template`, in which `@` stands for `base64_data`."""
        fields = json.loads("{" + template.replace("@", base64_data) + "}")
        [part_type] = fields
        return {"type": part_type} | fields

    error = HttpError(400, f"The audio is too large: the limit is {MAX_BASE64_CHARS} bytes.")
    scenario = set_size_limit_scenario(harness, error)
    client = await start_proxy()
    for _ in range(2):
        await client.send_request([client.build_user_message([build_part(original_template, generate_audio())])])
    _, transcoded_request, next_request = scenario.requests
    [audio] = find_inline_media(transcoded_request)
    assert transcoded_request.body[client.history_key][-1]["content"] == [build_part(expected_template, audio)]
    audio_info = inspect_media(audio)
    assert audio_info.codecs == ["mp3"]
    assert audio_info.duration_s == EXPECTED_DURATION_S
    assert next_request.raw_body == transcoded_request.raw_body


@requires_ffmpeg
@parametrize_apis("chat")
@buffered_only
@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("live.mkv", ("-c:v", "mpeg4", "-q:v", "4", "-live", "1")),
        ("clip.webm", ("-deadline", "realtime", "-cpu-used", "8", "-b:v", "1M")),
        ("clip.ts", ("-q:v", "4")),
        ("clip.avi", ("-q:v", "4")),
    ],
    ids=["mkv_without_duration", "webm", "ts", "avi"],
)
async def test_video_in_other_container_is_transcoded(harness, start_proxy, file_name, options):
    scenario = set_size_limit_scenario(harness)
    client = await start_proxy()
    await client.send_request(build_video_history(client, generate_media(file_name, *VIDEO_INPUT, *options)))
    [video] = find_inline_media(scenario.requests[1])
    video_info = inspect_media(video)
    assert video_info.codecs == ["h264"]
    assert video_info.duration_s == EXPECTED_DURATION_S


@requires_ffmpeg
@parametrize_apis("chat")
@buffered_only
@pytest.mark.parametrize("error", [HttpError(413, "Too big."), HttpError(400, "The file is too large.")])
async def test_unreported_limit_is_estimated_and_cached(harness, start_proxy, error):
    max_body_bytes = 0.8 * len(generate_video())

    def reject_large_body(request):
        return error if len(request.raw_body) > max_body_bytes else None

    scenario = harness.set_scenario(persistent_fault=reject_large_body)
    client = await start_proxy()
    for _ in range(2):
        await client.send_request(build_video_history(client, generate_video()))
    _, transcoded_request, next_request = scenario.requests
    [video] = find_inline_media(transcoded_request)
    assert inspect_media(video).duration_s == EXPECTED_DURATION_S
    assert next_request.raw_body == transcoded_request.raw_body


@requires_ffmpeg
@parametrize_apis("chat")
@buffered_only
async def test_cached_video_limit_applies_to_new_video_but_not_to_audio(harness, start_proxy):
    error = HttpError(400, f"The video exceeds the limit of {MAX_BASE64_CHARS} bytes.")
    scenario = harness.set_scenario(faults=[error])
    client = await start_proxy()
    audio_part = build_media_part("chat", generate_audio(), "audio/wav")
    for video in (generate_video(), generate_silent_video("clip.avi")):
        await client.send_request([client.build_user_message([build_media_part("chat", video), audio_part])])
    for request in scenario.requests[1:]:
        sent_video, sent_audio = find_inline_media(request)
        assert len(sent_video) <= MAX_BASE64_CHARS
        assert sent_audio == generate_audio()


@each_api_once
@pytest.mark.parametrize("location", ["tool_result", "answered_message"])
async def test_old_video_is_replaced_with_marker_without_ffmpeg(harness, start_proxy, monkeypatch, location):
    monkeypatch.setenv("PATH", "")
    scenario = set_size_limit_scenario(harness)
    client = await start_proxy()
    video_part = build_media_part(client.api, INVALID_MEDIA)
    if location == "tool_result":
        history = [client.build_user_message("Look."), *client.build_tool_exchange({"look": [video_part]})]
    else:
        history = [client.build_user_message([video_part])]
        history += [client.build_assistant_message("Seen."), client.build_user_message("And?")]
    for _ in range(2):
        result = await client.send_request(history)
        assert result.text == RESPONSE_TEXT
    _, edited_request, next_request = scenario.requests
    assert "[video removed: it is too large for this model]" in edited_request.text
    assert find_inline_media(edited_request) == []
    assert next_request.raw_body == edited_request.raw_body


@each_api_once
async def test_video_in_last_message_returns_provider_error_without_ffmpeg(harness, start_proxy, monkeypatch):
    monkeypatch.setenv("PATH", "")
    scenario = set_size_limit_scenario(harness)
    client = await start_proxy()
    await expect_sdk_error(client.send_request(build_video_history(client, INVALID_MEDIA)))
    assert len(scenario.requests) == 1
    assert client.response_body == scenario.requests[0].response_body
    assert client.get_recovery_header("stop") == "no_ffmpeg"


def encode_padded_script(script):
    """Return `script` in base64, with enough comment lines appended to exceed the size limit."""
    return base64.b64encode((script + "#\n" * MAX_BASE64_CHARS).encode()).decode()


@requires_ffmpeg
@parametrize_apis("chat")
@buffered_only
@pytest.mark.parametrize(
    "case", ["invalid_data", "invalid_base64", "too_long", "out_of_memory", "concat", "playlist", "disallowed_format"]
)
async def test_video_that_cannot_be_transcoded_returns_provider_error(
    harness, start_proxy, tmp_path, monkeypatch, case
):
    # The concat script and the playlist refer to this valid file, which ffmpeg must not open.
    local_path = tmp_path / "local.ts"
    local_path.write_bytes(base64.b64decode(generate_silent_video("clip.ts")))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{local_path}\n#EXT-X-ENDLIST\n"
    build_media = {
        "invalid_data": lambda: INVALID_MEDIA,
        "invalid_base64": lambda: "é" + INVALID_MEDIA,
        "too_long": lambda: generate_media("long.avi", "-f", "lavfi", "-i", "testsrc=size=64x64:rate=1:duration=600"),
        "out_of_memory": generate_video,
        "concat": lambda: encode_padded_script(f"ffconcat version 1.0\nfile {local_path}\n"),
        "playlist": lambda: encode_padded_script(playlist),
        # ffmpeg can read the NUT format, so only the list of allowed demuxers rejects it.
        "disallowed_format": lambda: generate_silent_video("clip.nut"),
    }[case]
    if case == "out_of_memory":
        monkeypatch.setattr(ffmpeg, "MAX_MEMORY_MB", 1)
    scenario = set_size_limit_scenario(harness)
    client = await start_proxy()
    await expect_sdk_error(client.send_request(build_video_history(client, build_media())))
    assert len(scenario.requests) == 1
    assert client.response_body == scenario.requests[0].response_body
    assert client.get_recovery_header("stop") == "not_transcodable"


class HangingFfmpeg:
    """This stub for ffmpeg records its process id and its environment, and then sleeps."""

    def __init__(self, directory):
        self.environment_path = directory / "environment"
        self._pids_path = directory / "pids"
        self._pids_path.touch()
        script_lines = [
            "#!/bin/sh",
            f"export -p >{self.environment_path}",
            f"echo $$ >>{self._pids_path}",
            f"exec {shutil.which('sleep')} 60",
        ]
        executable_path = directory / "ffmpeg"
        executable_path.write_text("\n".join(script_lines))
        executable_path.chmod(0o755)

    def read_pids(self):
        return [int(pid) for pid in self._pids_path.read_text().split()]

    def have_all_exited(self):
        return not any(is_process_running(pid) for pid in self.read_pids())


@pytest.fixture
def hanging_ffmpeg(monkeypatch, tmp_path):
    stub = HangingFfmpeg(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    return stub


@pytest.mark.real_time
@parametrize_apis("chat")
async def test_ffmpeg_runs_at_most_twice_concurrently_without_keys_and_is_killed_on_disconnect(
    harness, start_proxy, hanging_ffmpeg, monkeypatch
):
    monkeypatch.setenv("SOME_KEY", "sk-secret")
    scenario = set_size_limit_scenario(harness)
    client = await start_proxy()
    history = build_video_history(client, INVALID_MEDIA)
    tasks = [asyncio.create_task(client.send_request(history)) for _ in range(3)]
    await wait_until(lambda: len(scenario.requests) == 3 and len(hanging_ffmpeg.read_pids()) == 2)
    unrelated_result = await client.send_request()
    assert unrelated_result.text == RESPONSE_TEXT
    assert len(hanging_ffmpeg.read_pids()) == 2
    assert "sk-secret" not in hanging_ffmpeg.environment_path.read_text()
    for task in tasks:
        task.cancel()
    await wait_until(hanging_ffmpeg.have_all_exited)


@pytest.mark.real_time
@parametrize_apis("chat")
@buffered_only
async def test_ffmpeg_is_killed_after_timeout(harness, start_proxy, hanging_ffmpeg, monkeypatch):
    monkeypatch.setattr(transcode_runner, "MAX_TRANSCODE_S", 0.5)
    set_size_limit_scenario(harness)
    client = await start_proxy()
    await expect_sdk_error(client.send_request(build_video_history(client, INVALID_MEDIA)))
    assert client.get_recovery_header("stop") == "not_transcodable"
    await wait_until(hanging_ffmpeg.have_all_exited)
