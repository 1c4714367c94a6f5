"""Pass Chat Completions responses to a `BufferedAssembler`."""

from proxy.adapters import CHAT
from proxy.core import jsonio
from proxy.protocol.request import RequestBody
from proxy.protocol.response import FinishReason, ParsedResponse
from proxy.splice import BufferedAssembler, OverlapFilter

_RAW_REQUEST = jsonio.dumps({"model": "primary", "messages": [{"role": "user", "content": "Describe Paris."}]})


def create_assembler():
    return BufferedAssembler(RequestBody.from_bytes(CHAT, _RAW_REQUEST, is_generation=True))


def add_response(assembler, text, overlap_filter, *, is_truncated):
    """Pass a response with `text` to `assembler`, and return its `ParsedResponse`."""
    message = {"role": "assistant", "content": text}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": "length" if is_truncated else "stop"}]}
    finish_reason = FinishReason.OUTPUT_LIMIT if is_truncated else FinishReason.COMPLETE
    response = ParsedResponse(has_output=True, finish_reason=finish_reason)
    assembler.begin_segment(response, overlap_filter)
    assembler.consume_body(body, jsonio.dumps(body))
    return response


def evaluate_continuation(partial_text, continuation, *, is_prefilled=False, is_regenerated=False):
    """Return the failure of a `continuation` that ends normally, if it has one, and the joined text."""
    assembler = create_assembler()
    add_response(assembler, partial_text, None, is_truncated=True)
    assembler.commit_partial_text()
    overlap_filter = OverlapFilter(partial_text, is_prefilled=is_prefilled, is_regenerated=is_regenerated)
    add_response(assembler, continuation, overlap_filter, is_truncated=False)
    return assembler.evaluate_segment(), assembler.text
