"""Encode canonical blocks as a Chat Completions response."""

from proxy.core.jsonio import Json
from proxy.protocol import sse
from proxy.protocol.canonical.response import TextBlock, TextType, ToolCallBlock
from proxy.protocol.canonical.response_encoder import ResponseEncoder
from proxy.protocol.response import FinishReason
from proxy.protocol.usage import Usage

_FIELDS_BY_TEXT_TYPE = {TextType.TEXT: "content", TextType.REASONING: "reasoning_content", TextType.REFUSAL: "refusal"}
_TRUNCATION_REASONS: dict[FinishReason | None, str] = {
    FinishReason.OUTPUT_LIMIT: "length",
    FinishReason.CONTEXT_LIMIT: "length",
    FinishReason.FILTERED: "content_filter",
}


class ChatResponseEncoder(ResponseEncoder):
    """This encoder builds a response with one choice."""

    includes_reasoning = True

    def build_body(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self.calls else ""}
        text_blocks = [block for block in self.blocks if isinstance(block, TextBlock)]
        for text_type, field in _FIELDS_BY_TEXT_TYPE.items():
            text = "".join(block.text for block in text_blocks if block.text_type is text_type)
            if text:
                message[field] = text
        if self.calls:
            message["tool_calls"] = [_encode_tool_call(call) for call in self.calls]

        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._encode_finish_reason()}
        body = self._build_identity_fields("chat.completion") | {"choices": [choice]}
        if self.usage:
            body["usage"] = _encode_usage(self.usage)
        return body

    def _emit_ping(self) -> None:
        self._emit_delta({})

    def _emit_response_start(self) -> None:
        self._emit_delta({"role": "assistant", "content": ""})

    def _emit_text_start(self, block: TextBlock) -> None:
        """Emit nothing, because this API has no such event."""

    def _emit_text_delta(self, text_type: TextType, text: str) -> None:
        self._emit_delta({_FIELDS_BY_TEXT_TYPE[text_type]: text})

    def _emit_text_end(self, block: TextBlock) -> None:
        """Emit nothing, because this API has no such event."""

    def _emit_call_start(self, call: ToolCallBlock) -> None:
        self._emit_call_delta(_encode_tool_call(call))

    def _emit_arguments_delta(self, call: ToolCallBlock, fragment: str) -> None:
        if call.is_freeform:
            self._emit_call_delta({"custom": {"input": fragment}})
        else:
            self._emit_call_delta({"function": {"arguments": fragment}})

    def _emit_call_end(self, call: ToolCallBlock) -> None:
        """Emit nothing, because this API has no such event."""

    def _emit_response_end(self) -> None:
        self._emit_delta({}, self._encode_finish_reason())
        if self.usage and self.includes_usage:
            self._emit_chunk({"choices": [], "usage": _encode_usage(self.usage)})
        self.frames.append(b"data: [DONE]\n\n")

    def _encode_finish_reason(self) -> str:
        if self.finish_reason in _TRUNCATION_REASONS:
            return _TRUNCATION_REASONS[self.finish_reason]
        return "tool_calls" if self.calls else "stop"

    def _build_identity_fields(self, object_type: str) -> Json:
        identity = self.identity
        return {
            "id": f"chatcmpl-{identity.id}",
            "object": object_type,
            "created": identity.created,
            "model": identity.model,
        }

    def _emit_call_delta(self, fields: Json) -> None:
        self._emit_delta({"tool_calls": [{"index": len(self.calls) - 1} | fields]})

    def _emit_delta(self, delta: Json, finish_reason: str | None = None) -> None:
        self._emit_chunk({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    def _emit_chunk(self, fields: Json) -> None:
        if self.is_streaming:
            self.frames.append(sse.encode_frame(self._build_identity_fields("chat.completion.chunk") | fields))


def _encode_tool_call(call: ToolCallBlock) -> Json:
    if call.is_freeform:
        return {"id": call.id, "type": "custom", "custom": {"name": call.tool.name, "input": call.text}}
    return {"id": call.id, "type": "function", "function": {"name": call.tool.name, "arguments": call.text}}


def _encode_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.total,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_written},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
