"""Simulate a model: select the part of a scenario's output that a request gets, as blocks of tokens."""

from proxy.mock_provider.responses import Block
from proxy.mock_provider.scenario import RecordedRequest, Scenario, Turn, split_tokens

_INTERLEAVED_BLOCK_TEXT = frozendict(message="", reasoning="Let me check that.", search='{"query": "recent news"}')


def generate_blocks(scenario: Scenario, request: RecordedRequest) -> list[Block]:
    """Return the output for `request`. If its history ends with a prefix of the text, the output continues that."""
    output = scenario.output(request) if callable(scenario.output) else scenario.output
    start = _find_start_offset(scenario, request.turns, output.text)
    blocks = [Block("reasoning", split_tokens(output.reasoning))]
    for offset, kind in sorted(output.interleaved_blocks.items()):
        if offset > start:
            blocks.append(Block("text", split_tokens(output.text[start:offset])))
            blocks.append(Block(kind, split_tokens(_INTERLEAVED_BLOCK_TEXT[kind])))
            start = offset
    blocks.append(Block("text", split_tokens(output.text[start:])))
    for tool_call in output.tool_calls:
        blocks.append(Block("call", split_tokens(tool_call.arguments), tool_call.name))
    return [block for block in blocks if block.tokens]


def truncate_blocks(blocks: list[Block], max_tokens: int) -> tuple[list[Block], bool]:
    """Return the first `max_tokens` tokens of `blocks`, and whether any token was removed."""
    kept_blocks = []
    remaining_tokens = max_tokens
    for block in blocks:
        if remaining_tokens > 0:
            kept_blocks.append(Block(block.kind, block.tokens[:remaining_tokens], block.name))
        remaining_tokens -= len(block.tokens)
    return kept_blocks, remaining_tokens < 0


def _find_start_offset(scenario: Scenario, turns: list[Turn], text: str) -> int:
    """Return the offset in `text` at which the output starts. It is 0 unless `turns` request a continuation."""
    partial_text = _find_partial_text(turns)
    if not partial_text or not text.startswith(partial_text):
        return 0
    last_turn = turns[-1]
    if last_turn.role == "assistant":
        return len(partial_text) if scenario.prefill == "continued" else 0
    if scenario.repeated_tokens == "as asked":
        return _find_quoted_suffix_offset(partial_text.rstrip(), last_turn.text)
    tokens_in_reverse = split_tokens(partial_text)[::-1]
    repeated_chars = sum(len(token) for token in tokens_in_reverse[: scenario.repeated_tokens])
    return len(partial_text) - repeated_chars


def _find_partial_text(turns: list[Turn]) -> str:
    """Return the text of an assistant message in the last two turns, or an empty string if there is none."""
    for turn in turns[-2:]:
        if turn.role == "assistant" and not turn.tool_call_ids:
            return turn.text
    return ""


def _find_quoted_suffix_offset(partial_text: str, prompt: str) -> int:
    """Return the offset of the longest suffix of `partial_text` that `prompt` ends with."""
    for offset in range(len(partial_text)):
        if prompt.endswith(partial_text[offset:]):
            return offset
    return len(partial_text)
