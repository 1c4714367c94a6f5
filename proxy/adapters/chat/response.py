"""Parse and join buffered Chat Completions responses. `ClientApi` documents the public functions."""

from proxy.adapters.chat.events import CALL_FIELDS, get_truncation_reason, has_failed, record_message
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol.history_editor import extract_text
from proxy.protocol.response import FinishReason, ParsedResponse
from proxy.protocol.validation import convert_shape_errors


@convert_shape_errors
def record_output(body: Json, response: ParsedResponse) -> None:
    """Record every choice of `body` in `response`. One failed or truncated choice applies to the entire response."""
    finish_reason = None
    for index, choice in enumerate(body.get("choices") or ()):
        if has_failed(choice):
            default_error = {"message": f"finish_reason: {choice['finish_reason']}"}
            response.error = {"error": choice.get("error") or default_error}
            return
        # A choice can have only a finish reason, after a content filter or if reasoning used up the output limit.
        if choice.get("message") is not None or choice.get("finish_reason"):
            record_message(choice.get("message") or {}, index, response)
            truncation_reason = get_truncation_reason(choice)
            if truncation_reason:
                finish_reason = truncation_reason
            elif finish_reason is None:
                finish_reason = FinishReason.COMPLETE
    if finish_reason:
        response.record_finish(finish_reason)


@convert_shape_errors
def get_response_text(body: Json) -> str:
    message = body["choices"][0].get("message") or {}
    return extract_text(message.get("content"))


@convert_shape_errors
def remove_calls_and_mark_truncated(body: Json) -> Json:
    return body | {"choices": [_remove_truncated_calls(choice) for choice in body["choices"]]}


@convert_shape_errors
def join_responses(earlier: Json, later: Json, added_text: str) -> Json:
    earlier_message = earlier["choices"][0]["message"]
    later_choice = later["choices"][0]
    # The earlier reasoning and its signatures are kept, because the later reasoning is about the continuation prompt.
    earlier_fields = {name: value for name, value in earlier_message.items() if value}
    text = get_response_text(earlier) + added_text
    message = later_choice["message"] | earlier_fields | {"content": text}
    choice = later_choice | {"message": message}
    if "logprobs" in choice:  # The later log probabilities are conditioned on the continuation prompt.
        choice["logprobs"] = None
    return later | {"choices": [choice]}


def _remove_truncated_calls(choice: Json) -> Json:
    """Return a truncated `choice` without its tool calls, and with a finish reason that shows the truncation."""
    parsed_choice = ParsedResponse()
    record_output({"choices": [choice]}, parsed_choice)
    if not (parsed_choice.is_truncated and parsed_choice.has_tool_calls):
        return choice
    # Some servers report "tool_calls" or "stop" for a call that the output limit truncated.
    finish_reason = choice["finish_reason"] if get_truncation_reason(choice) else "length"
    return choice | {"message": omit_keys(choice["message"], *CALL_FIELDS), "finish_reason": finish_reason}
