"""`redact_message` removes keys and quoted prompt text from the error message of a provider."""

import json

import pytest

from proxy.upstream.redaction import redact_message

API_KEY = "Zq81mXw0Tn4LbV7c2RkYd9Hs"
PROMPT = 'My account is "overdrawn" again, and the bank on Hill Street will not say why.'
CHINESE_PROMPT = "我的账户又透支了而且银行不肯说明原因我已经打了三次电话都没有人接听请帮我"


def redact_keys(message):
    return redact_message(message, [API_KEY.encode(), b"1"], b'{"max_completion_tokens": 9}')


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (f"Bad key: {API_KEY[:10]}...", "Bad key: [key]"),
        (f"Bad key ...{API_KEY[-9:]}, sorry", "Bad key [key], sorry"),
        ("Incorrect key: sk-pro********d9Hs. See the docs", "Incorrect key: [key] See the docs"),
        ("Our own key sk-ant-0123456789abcdef failed", "Our own key [key] failed"),
        pytest.param("x " * 295 + API_KEY, "x " * 295 + "[key]", id="key_at_length_limit"),
    ],
)
def test_complete_and_partial_keys_are_redacted(message, expected):
    assert redact_keys(message) == expected


@pytest.mark.parametrize("message", ["max_completion_tokens is too large for task-0123456789abcdef", "No."])
def test_message_without_key_is_unchanged(message):
    assert redact_keys(message) == message


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:30], CHINESE_PROMPT], ids=["long", "short", "chinese"])
def test_quoted_prompt_is_fully_redacted_at_any_offset(prompt, ensure_ascii):
    body = json.dumps({"messages": [{"content": prompt}]}, ensure_ascii=ensure_ascii).encode()
    for offset in range(10):
        redacted = redact_message(f"Refused by rule 12345678901234567890{'.' * offset}{prompt}", [], body)
        assert redacted.startswith("Refused by rule 1"), offset
        assert set(redacted.removeprefix("Refused by rule ")) <= set("0123456789.[…]"), offset
