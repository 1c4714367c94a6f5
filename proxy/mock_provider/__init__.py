"""This package is a mock LLM provider for the demo, the tests and the benchmarks.

`MockProvider` serves the Chat Completions, Responses and Messages APIs. It validates requests like a real provider,
and a `Scenario` scripts each model's output, limits and faults. The package shares no code with `proxy.adapters`, so it
is an independent check on the requests that the adapters produce.
"""

from proxy.mock_provider.scenario import (
    HttpError,
    ModelOutput,
    RawResponse,
    RecordedRequest,
    Scenario,
    StreamFault,
    ToolCall,
)
from proxy.mock_provider.server import MockProvider

__all__ = [
    "HttpError",
    "MockProvider",
    "ModelOutput",
    "RawResponse",
    "RecordedRequest",
    "Scenario",
    "StreamFault",
    "ToolCall",
]
