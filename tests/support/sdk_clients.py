"""This module gives the official SDK of each API one common interface.

A streamed response passes through the SDK's own accumulator, and then through assertions on the order of its events,
so every test that uses an `SdkClient` also checks that the stream is well formed.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

import anthropic
import httpx2
import openai

SYSTEM_PROMPT = "You are a careful coding agent."
CLIENT_API_KEY = "sk-client"
TASK_PROMPT = "Port the billing module and keep its tests green."
TOOL_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
SDK_ERRORS = (openai.APIError, anthropic.APIError)

_SDK_TIMEOUT_S = 3600
# The Messages API requires `max_tokens`.
_DEFAULT_MESSAGES_OUTPUT_LIMIT = 1000


@dataclass(kw_only=True)
class SdkResult:
    """This record holds the response that an SDK returned, in a form that is the same for every API."""

    text: str
    texts: list  # The text of each message or content block.
    reasoning: str
    tool_calls: list  # The parsed arguments of each tool call.
    search_completeness: list  # A flag for each hosted search, which is true if all of its parts arrived.
    is_complete: bool  # False if the output limit truncated the response.
    model: str
    id: str
    input_tokens: int
    output_tokens: int
    headers: dict = field(default_factory=dict)


class _RecordingStream(httpx2.AsyncByteStream):
    """This stream appends each chunk of `source` to `client.response_body` as the SDK reads it."""

    def __init__(self, source, client):
        self._source = source
        self._client = client

    async def __aiter__(self):
        async for chunk in self._source:
            self._client.response_body += chunk
            yield chunk

    async def aclose(self):
        await self._source.aclose()


def _has_tool_calls(history):
    encoded_history = json.dumps(history)
    return any(marker in encoded_history for marker in ('"tool_calls"', '"function_call"', '"tool_use"'))


class SdkClient(ABC):
    """This base class sends requests through an official SDK and builds history items in the format of its API.

    Attributes:
        sdk: The SDK's own client object.
        stream: Whether `send_request` requests a streamed response.
        request_bodies: The body of every request sent, as bytes.
        headers: The headers of the last response.
        response_body: The bytes read so far from the last response.
    """

    api: ClassVar[str]
    path: ClassVar[str]
    history_key: ClassVar[str]  # The request field that holds the history.
    limit_field: ClassVar[str]  # The request field that holds the output limit.
    structured_output_fields: ClassVar[dict]  # Request fields that ask for JSON output.
    hosted_tool_fields: ClassVar[dict]  # Request fields that offer a hosted tool with side effects.

    def __init__(self, url, stream, key=CLIENT_API_KEY, max_retries=0):
        self.stream = stream
        self.request_bodies = []
        self.headers = {}
        self.response_body = b""
        hooks = {"request": [self._record_request], "response": [self._record_response]}
        http_client = httpx2.AsyncClient(event_hooks=hooks, verify=False, trust_env=False)
        self.sdk = self._create_sdk(
            url, api_key=key, max_retries=max_retries, http_client=http_client, timeout=_SDK_TIMEOUT_S
        )

    async def send_request(self, history=None, *, model="primary", limit=None, headers=None, **body):
        """Request a generation and return its `SdkResult`.

        `history` defaults to one user message with `TASK_PROMPT`. `limit` is the output limit in tokens. Other keyword
        arguments are added to the request body. Like an agent, a history with tool calls has `tools` by default.
        """
        history = history or [self.build_user_message(TASK_PROMPT)]
        if _has_tool_calls(history):
            body = {"tools": [self.build_tool("read"), self.build_tool("write")]} | body
        options = {"model": model, "extra_headers": headers, "extra_body": body}
        result = await self._call_sdk(history, limit, options)
        result.headers = self.headers
        return result

    def get_recovery_header(self, name):
        """Return the value of `x-recovery-<name>` in the last response, or None.

        A stream's trailing SSE comment, if there is one, replaces the HTTP headers.
        """
        lines = self.response_body.split(b"\n")
        comments = [line.removeprefix(b": ").decode() for line in lines if line.startswith(b": x-recovery-")]
        assert len(comments) <= 1
        headers = self.headers
        if comments:
            headers = dict(pair.split(": ", 1) for pair in comments[0].split("; "))
        return headers.get(f"x-recovery-{name}")

    def build_user_message(self, content):
        return {"role": "user", "content": content}

    def build_assistant_message(self, text):
        return {"role": "assistant", "content": text}

    def build_tool(self, name, schema=TOOL_SCHEMA):
        """Return the definition of a function tool."""
        if self.api == "messages":
            return {"name": name, "input_schema": schema}
        function = {"name": name, "parameters": schema}
        if self.api == "chat":
            return {"type": "function", "function": function}
        return {"type": "function"} | function

    def build_tool_history(self, steps, size=2000):
        """Return the task followed by `steps` pairs of parallel tool calls, with about `size` characters a result."""
        history = [self.build_user_message(TASK_PROMPT)]
        for step in range(steps):
            lines = f"step {step}: " + "a line of tool output\n" * (size // 20)
            output = lines[:size] + f" end of step {step}"
            history += self.build_tool_exchange({f"call_{step}_a": output, f"call_{step}_b": output})
        return history

    @abstractmethod
    def build_tool_exchange(self, outputs, text=None):
        """Return the history items for parallel calls of the tool "read" and their results.

        `outputs` maps each call id to its result. `text` is assistant text that precedes the calls.
        """

    @abstractmethod
    def build_image_part(self, media_type, data):
        """Return a content part for an inline image whose base64 encoding is `data`."""

    @abstractmethod
    async def _call_sdk(self, history, output_limit, options):
        """Call the SDK with the keyword arguments in `options`, and return an `SdkResult`."""

    def _create_sdk(self, url, **options):
        return openai.AsyncOpenAI(base_url=f"{url}/v1", **options)

    async def _record_request(self, request):
        self.request_bodies.append(request.content)

    async def _record_response(self, response):
        self.headers = dict(response.headers)
        self.response_body = b""
        response.stream = _RecordingStream(response.stream, self)


class ChatClient(SdkClient):
    """This client calls the Chat Completions API through OpenAI's SDK."""

    api = "chat"
    path = "/v1/chat/completions"
    history_key = "messages"
    limit_field = "max_tokens"
    structured_output_fields: ClassVar = {"response_format": {"type": "json_object"}}
    hosted_tool_fields: ClassVar = {"tools": [{"type": "mcp"}]}

    def build_tool_exchange(self, outputs, text=None):
        calls = []
        results = []
        for call_id, output in outputs.items():
            calls.append({"id": call_id, "type": "function", "function": {"name": "read", "arguments": "{}"}})
            results.append({"role": "tool", "tool_call_id": call_id, "content": output})
        return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]

    def build_image_part(self, media_type, data):
        return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}", "detail": "high"}}

    async def _call_sdk(self, history, output_limit, options):
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, *history]
        options |= {"messages": messages, "max_tokens": output_limit or openai.omit}
        if self.stream:
            completion = await self._read_stream(options)
        else:
            completion = await self.sdk.chat.completions.create(**options)
        return self._build_result(completion)

    async def _read_stream(self, options):
        async with self.sdk.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
            completion = stream.current_completion_snapshot
        response_ids = {chunk.id for chunk in chunks}
        assert len(response_ids) == 1
        finish_reasons = [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]
        assert len(finish_reasons) == 1
        return completion

    def _build_result(self, completion):
        choice = completion.choices[0]
        message = choice.message
        assert message.role == "assistant"
        usage = completion.usage
        executed_tools = getattr(message, "executed_tools", ())
        return SdkResult(
            text=message.content or "",
            texts=[message.content] if message.content else [],
            reasoning=getattr(message, "reasoning_content", ""),
            tool_calls=[json.loads(call.function.arguments) for call in message.tool_calls or ()],
            search_completeness=[tool["arguments"].count("{") == 1 for tool in executed_tools],
            is_complete=choice.finish_reason != "length",
            model=completion.model,
            id=completion.id,
            input_tokens=usage.prompt_tokens if usage else 0,
            output_tokens=usage.completion_tokens if usage else 0,
        )


class ResponsesClient(SdkClient):
    """This client calls the Responses API through OpenAI's SDK."""

    api = "responses"
    path = "/v1/responses"
    history_key = "input"
    limit_field = "max_output_tokens"
    structured_output_fields: ClassVar = {"text": {"format": {"type": "json_object"}}}
    hosted_tool_fields: ClassVar = {"tools": [{"type": "mcp", "server_label": "shop"}]}

    def build_assistant_message(self, text):
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}

    def build_tool_exchange(self, outputs, text=None):
        items = [self.build_assistant_message(text)] if text else []
        for call_id in outputs:
            items.append({"type": "function_call", "call_id": call_id, "name": "read", "arguments": "{}"})
        for call_id, output in outputs.items():
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        return items

    def build_image_part(self, media_type, data):
        return {"type": "input_image", "image_url": f"data:{media_type};base64,{data}"}

    async def _call_sdk(self, history, output_limit, options):
        options |= {"instructions": SYSTEM_PROMPT, "input": history, "max_output_tokens": output_limit or openai.omit}
        if self.stream:
            response = await self._read_stream(options)
        else:
            response = await self.sdk.responses.create(**options)
        return self._build_result(response)

    async def _read_stream(self, options):
        async with self.sdk.responses.stream(**options) as stream:
            events = [event async for event in stream]
        response = events[-1].response
        self._check_event_order(events)
        self._check_events_match_response(events, response)
        return response

    def _check_event_order(self, events):
        """Assert that `events` form one response, with one first event, one last event and no sequence gap."""
        assert self._filter_events(events, "created") == events[:1]
        assert self._filter_events(events, "completed") + self._filter_events(events, "incomplete") == events[-1:]
        response_ids = {event.response.id for event in events if hasattr(event, "response")}
        assert len(response_ids) == 1
        for earlier, later in pairwise(events):
            assert later.sequence_number == earlier.sequence_number + 1

    def _check_events_match_response(self, events, response):
        """Assert that the item and text events in `events` add up to the final `response`."""
        items = response.output
        added_indexes = [event.output_index for event in self._filter_events(events, "output_item.added")]
        assert added_indexes == list(range(len(items)))
        done_items = [event.item for event in self._filter_events(events, "output_item.done")]
        assert [item.id for item in done_items] == [item.id for item in items]
        assert [self._get_texts(item) for item in done_items] == [self._get_texts(item) for item in items]
        for event in events:
            if hasattr(event, "item_id"):
                assert event.item_id == items[event.output_index].id
        deltas = [event.delta for event in self._filter_events(events, "output_text.delta")]
        assert "".join(deltas) == response.output_text
        done_texts = [event.text for event in self._filter_events(events, "output_text.done")]
        assert "".join(done_texts) == response.output_text

    def _build_result(self, response):
        items = response.output
        summary_parts = [*item.summary for item in items if item.type == "reasoning"]
        return SdkResult(
            text=response.output_text,
            texts=[*self._get_texts(item) for item in items],
            reasoning="".join(part.text for part in summary_parts),
            tool_calls=[json.loads(item.arguments) for item in items if item.type == "function_call"],
            search_completeness=[item.action is not None for item in items if item.type == "web_search_call"],
            is_complete=response.status == "completed",
            model=response.model,
            id=response.id,
            input_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
        )

    @staticmethod
    def _filter_events(events, type_suffix):
        event_type = f"response.{type_suffix}"
        return [event for event in events if event.type == event_type]

    @staticmethod
    def _get_texts(item):
        if item.type != "message":
            return []
        return [part.text for part in item.content]


class MessagesClient(SdkClient):
    """This client calls the Messages API through Anthropic's SDK."""

    api = "messages"
    path = "/v1/messages"
    history_key = "messages"
    limit_field = "max_tokens"
    structured_output_fields: ClassVar = {"output_config": {"format": {"type": "json_schema", "schema": TOOL_SCHEMA}}}
    hosted_tool_fields: ClassVar = {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}

    def build_tool_exchange(self, outputs, text=None):
        blocks = [{"type": "text", "text": text}] if text else []
        results = []
        for call_id, output in outputs.items():
            blocks.append({"type": "tool_use", "id": call_id, "name": "read", "input": {}})
            results.append({"type": "tool_result", "tool_use_id": call_id, "content": output})
        return [self.build_assistant_message(blocks), self.build_user_message(results)]

    def build_image_part(self, media_type, data):
        return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}

    def _create_sdk(self, url, **options):
        return anthropic.AsyncAnthropic(base_url=url, **options)

    async def _call_sdk(self, history, output_limit, options):
        max_tokens = output_limit or _DEFAULT_MESSAGES_OUTPUT_LIMIT
        options |= {"system": SYSTEM_PROMPT, "messages": history, "max_tokens": max_tokens}
        if self.stream:
            message = await self._read_stream(options)
        else:
            message = await self.sdk.messages.create(**options)
        return self._build_result(message)

    async def _read_stream(self, options):
        async with self.sdk.messages.stream(**options) as stream:
            events = [event async for event in stream]
            message = await stream.get_final_message()
        event_types = [event.type for event in events]
        for boundary in ("start", "stop"):
            assert event_types.count(f"message_{boundary}") == 1
            block_indexes = [event.index for event in events if event.type == f"content_block_{boundary}"]
            assert block_indexes == list(range(len(message.content)))
        return message

    def _build_result(self, message):
        assert message.stop_reason
        blocks = message.content
        texts = [block.text for block in blocks if block.type == "text"]
        # The id of a complete search occurs twice: in its call block and in its result block.
        search_id_counts = Counter(block.id for block in blocks if block.type == "server_tool_use")
        search_id_counts.update(block.tool_use_id for block in blocks if block.type == "web_search_tool_result")
        usage = message.usage
        return SdkResult(
            text="".join(texts),
            texts=texts,
            reasoning="".join(block.thinking for block in blocks if block.type == "thinking"),
            tool_calls=[block.input for block in blocks if block.type == "tool_use"],
            search_completeness=[count == 2 for count in search_id_counts.values()],
            is_complete=message.stop_reason != "max_tokens",
            model=message.model,
            id=message.id,
            input_tokens=usage.input_tokens + (usage.cache_read_input_tokens or 0),
            output_tokens=usage.output_tokens,
        )


SDK_CLIENTS = {client_class.api: client_class for client_class in (ChatClient, ResponsesClient, MessagesClient)}
