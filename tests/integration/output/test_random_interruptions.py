"""Randomized tests that interrupt responses at arbitrary positions, and check what each SDK receives."""

import json
import random
from functools import partial

import pytest

from proxy.mock_provider import ModelOutput, StreamFault, ToolCall
from proxy.mock_provider.scenario import split_tokens
from proxy.splice.text_state import is_inside_code_block
from tests.support.random_text import generate_prose, split_randomly
from tests.support.sdk_clients import SDK_ERRORS

STREAM_FAULT_TYPES = ["reset", "eof", "error", "stall", "length"]


def generate_output(rng):
    """Return random model output with text, tool calls, reasoning and interleaved blocks."""
    tool_calls = []
    for _ in range(rng.choice([0, 0, 1, 2])):
        arguments = {"text": generate_prose(rng, rng.randint(0, 20))}
        tool_calls.append(ToolCall("write", json.dumps(arguments)))
    min_word_count = 0 if tool_calls else 1
    text = generate_prose(rng, rng.randint(min_word_count, 60))
    if text:  # An interruption after the last word is recovered only if the text looks finished.
        text += "\n```" if is_inside_code_block(text) else " Done."
    reasoning = rng.choice(["", generate_prose(rng, 8)])
    block_offsets = [rng.randrange(len(text) + 1) for _ in range(rng.choice([0, 1, 3]))]
    blocks = {offset: rng.choice(["message", "reasoning", "search"]) for offset in block_offsets}
    return ModelOutput(text, tuple(tool_calls), reasoning, blocks)


def generate_faults(rng, output):
    """Return one to four stream faults at random positions of `output`."""
    arguments = "".join(call.arguments for call in output.tool_calls)
    token_count = len(split_tokens(output.reasoning + output.text + arguments)) + 4 * len(output.interleaved_blocks)
    fault_count = rng.randint(1, 4)
    return [StreamFault(rng.choice(STREAM_FAULT_TYPES), rng.randint(0, token_count + 1)) for _ in range(fault_count)]


def generate_continuation_behavior(rng):
    """Return the scenario fields that determine how the model continues partial text."""
    [repeated_tokens] = rng.choices([0, 3, 8, 1000, "as asked"], weights=[1, 1, 1, 3, 6])
    prefill_fields = {"prefill": rng.choice(["continued", "echoed", "rejected"]), "headers": {"server": "llama.cpp"}}
    return {"repeated_tokens": repeated_tokens, **rng.choice([{}, prefill_fields])}


@pytest.mark.parametrize("seed", range(4))
async def test_interrupted_response_is_completed_exactly_or_reported_as_failed(harness, start_proxy, seed):
    client = await start_proxy()
    rng = random.Random(seed)
    complete_count = 0
    for index in range(12):
        model = f"model-{index}"
        output = generate_output(rng)
        harness.set_scenario(
            output,
            model=model,
            faults=generate_faults(rng, output),
            split_frame=partial(split_randomly, rng),
            **generate_continuation_behavior(rng),
        )
        try:
            result = await client.send_request(model=model, limit=1000)
        except SDK_ERRORS:
            continue
        if result.is_complete:
            assert result.text == output.text
            assert result.tool_calls == [json.loads(call.arguments) for call in output.tool_calls]
            assert all(result.search_completeness)
            assert all(result.texts)
            assert len(result.texts) <= 1 + len(output.interleaved_blocks)
            complete_count += 1
        else:
            assert output.text.startswith(result.text)
            assert result.tool_calls == []
    assert complete_count >= 6
