"""These tests cover the limits that are extracted from errors about embeddings batches, audio and video."""

import pytest

from proxy.classify import classify_error


def classify_message(message):
    return classify_error(400, {}, {"error": {"message": message}}, 0)


@pytest.mark.parametrize(
    ("message", "expected_limit"),
    [
        (
            "Invalid 'input': array too long. Wanted an array with maximum length 2048, got length 3000.",
            (2048, None, None),
        ),
        ("Invalid 'input': array length must be 2048 or less.", (2048, None, None)),
        ("Too many inputs. The max number of inputs is 16.", (16, None, None)),
        ("BatchEmbedContentsRequest.requests: at most 100 requests fit in one batch", (100, None, None)),
        ("<400> Value error, batch size is invalid, it must not be larger than 10.: input.contents", (10, None, None)),
        ("invalid request: the number of texts must be at most 96 - received 200", (96, None, None)),
        ("batch size 136 > maximum allowed batch size 32", (32, None, None)),
        ("batchSize is 300 but the supported range is from 1 (inclusive) to 251 (exclusive)", (250, None, None)),
        ("input: List should have at most 1000 items after validation, not 1200", (1000, None, None)),
        ("You sent 500 inputs; only 128 are allowed per request.", (128, None, None)),
        ("input数组最大不得超过64条", (64, None, None)),
        ("Too many inputs in this request, use more batches.", (None, None, None)),
        ("Requested 412345 tokens, max 300000 tokens per request", (None, 300_000, 412_345)),
        ("Too many tokens in batch. Max is 16384 got 20000", (None, 16_384, 20_000)),
        ("'voyage-3' failed. Max allowed tokens per batch is 120000. Yours has 130000.", (None, 120_000, 130_000)),
        ("The input token count is 30000 but the model supports up to 20000", (None, 20_000, 30_000)),
        ("Total tokens across inputs (350,000) exceeds the limit of 300,000.", (None, 300_000, 350_000)),
        ("Too many tokens overall, use more batches.", (None, None, None)),
        ("This model's maximum context length is 512 tokens. You requested 700 tokens in the input.", None),
        ("`inputs` must have less than 512 tokens. Given: 700", None),
        ("input is too large to process. increase the physical batch size", None),
        ("Each input may have at most 8192 tokens in a request.", None),
        ("Invalid 'input[3]': maximum input length is 8192 tokens.", None),
    ],
)
def test_batch_limit_is_extracted_from_message(message, expected_limit):
    limit = classify_message(message).details.batch
    if expected_limit is None:
        assert limit is None
        return
    max_inputs, max_tokens, rejected_tokens = expected_limit
    assert limit.max_inputs == max_inputs
    assert limit.max_tokens == max_tokens
    assert limit.tokens == rejected_tokens


@pytest.mark.parametrize(
    ("message", "expected_kind", "expected_max_bytes"),
    [
        ("Exceeded limit on max bytes per data-uri item : 10485760", None, 10_485_760),
        ("Multimodal file size is too large", None, None),
        ("String value length (28049408) exceeds the maximum allowed (28000000, from a setting)", None, 28_000_000),
        ("Maximum file size exceeded (parameter=audio_filesize_mb, value=27.9)", "audio", None),
        ("'input_audio.data': string too long. Wanted a string with maximum length 20971520.", "audio", 20_971_520),
        ("The audio input is too large.", "audio", None),
        ("Video size exceeds the 50 MB limit", "video", 50_000_000),
        ("An inline video must be smaller than 20MB.", "video", 20_000_000),
        ("base64 video may be at most 8 MB", "video", 8_000_000),
        ("video_url is too large: 3000000 bytes > 1000000 bytes", "video", 1_000_000),
        ("视频大小超过 20MB", "video", 20_000_000),
    ],
)
def test_media_kind_and_size_limit_are_extracted_from_message(message, expected_kind, expected_max_bytes):
    failure = classify_message(message)
    assert failure.category == "media_too_large"
    assert failure.details.media_kind == expected_kind
    assert failure.details.max_bytes == expected_max_bytes


@pytest.mark.parametrize(
    ("message", "expected_category"),
    [
        ("The audio file's duration exceeds the limit of 300 seconds.", "invalid_request"),
        ("The video file is too long.", "invalid_request"),
        ("With its video, the prompt exceeds the context window.", "context_overflow"),
    ],
)
def test_duration_or_context_limit_is_not_classified_as_media_size(message, expected_category):
    assert classify_message(message).category == expected_category
