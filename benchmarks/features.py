"""Measure the CPU time of each feature in each client API, relative to passthrough of a request of the same size."""

import itertools
import statistics
from collections import defaultdict

import uvloop

from benchmarks.support.bodies import MESSAGE_BUILDERS, MODEL, build_body, build_history
from benchmarks.support.cli import add_selection_option, create_parser, format_number, print_progress, print_table
from benchmarks.support.load import Workload, encode_request, measure_cpu_ms, run_static_upstream, send_requests
from benchmarks.support.processes import run_proxy

PASSTHROUGH = "Passthrough"
PASSTHROUGH_STREAM = "Passthrough, 200-chunk stream"
TRANSLATED_STREAM = "Translation, 200-chunk stream"

_REQUEST_CONNECTION_COUNT = 8
_STREAM_CONNECTION_COUNT = 32
_BYTES_PER_TOKEN = 4
# A later turn is larger by this factor than the turn for which the compaction plan was made.
_HISTORY_GROWTH = 1.05
# Each key is a client API, and its value is the provider, which serves only the API that it is named for.
_TRANSLATION_TARGETS = {"chat": "messages", "responses": "chat", "messages": "chat"}
# The upstream returns one of these messages if the request's `x-reject` header is its key, and the body has that text.
_REJECTION_MESSAGES = {
    "top_p": "Unsupported parameter: 'top_p' is not supported with this model.",
    "call_0": "Tool call id was call_0 but must be a-z, A-Z, 0-9, with a length of 9.",
}
_SETTINGS_TEMPLATE = """
providers.chat = {{ base_url = "{url}", apis = ["chat"] }}
providers.messages = {{ base_url = "{url}", apis = ["messages"] }}
models.retained.fallback = "chat:backup"
"""

# This model has a fallback at another provider, so the proxy retains its turns.
_RETAINED_MODEL = "retained"
# The new conversations differ in the length of their task, by up to this many characters.
_MAX_TASK_PADDING_CHARS = 4000
_HISTORY_FILL_S = 4

_account_numbers = itertools.count()


def find_upstream_error(headers, body):
    """Return the error message that the request's `x-reject` or `x-context-window` header asks for, or None."""
    rejected_text = headers.get("x-reject")
    if rejected_text and f'"{rejected_text}"'.encode() in body:
        return _REJECTION_MESSAGES[rejected_text]
    input_tokens = len(body) // _BYTES_PER_TOKEN
    context_window = int(headers.get("x-context-window", input_tokens))
    if input_tokens > context_window:
        return f"Exceeded the context window of {context_window} tokens with {input_tokens} input tokens."
    return None


def create_account_headers():
    """Return headers with a new API key. The proxy caches plans and repairs by key, so nothing is cached for it."""
    return {"authorization": f"Bearer sk-mock-{next(_account_numbers)}"}


def make_header_check(action=None, *, attempt_count=1, is_translated=False):
    """Return a function that checks that a response's headers report exactly the given processing."""

    def check_headers(headers):
        return (
            headers.get("x-recovery-actions") == action
            and headers["x-recovery-attempts"] == str(attempt_count)
            and ("x-recovery-translated" in headers) == is_translated
        )

    return check_headers


async def prepare_retention_workloads(proxy_url, api, size_kb):
    """Return the workloads of turns that the proxy retains. By default, only the Responses API stores them."""
    if api != "responses":
        return {}
    body = build_body(api, build_history(api, size_kb, task="TASK"), model=_RETAINED_MODEL)
    request = encode_request(api, body, {})
    before_task, _, after_task = body.partition(b"TASK")
    padding_lengths = itertools.cycle(range(_MAX_TASK_PADDING_CHARS))

    def build_new_conversation():
        # The padding shifts the history, so that it shares no block with a retained one.
        padding = b"x" * next(padding_lengths)
        return encode_request(api, b"".join([before_task, padding, after_task]), {})

    new_history = Workload(build_new_conversation, _REQUEST_CONNECTION_COUNT, make_header_check())
    # This fills the store, so that each measured turn also evicts one, as in a proxy that has run for some time.
    await send_requests(proxy_url, new_history, _HISTORY_FILL_S)
    return {
        "Retention of a later turn": Workload(lambda: request, _REQUEST_CONNECTION_COUNT, make_header_check()),
        "Retention of a new history": new_history,
    }


async def prepare_workloads(proxy_url, api, size_kb):
    """Return the workload of each feature by its title, after sending the requests that fill the proxy's caches."""
    history = build_history(api, size_kb)
    body = build_body(api, history)
    translated_model = f"{_TRANSLATION_TARGETS[api]}:{MODEL}"
    earlier_body = build_body(api, build_history(api, size_kb / _HISTORY_GROWTH))
    window_headers = {"x-context-window": len(earlier_body) // _BYTES_PER_TOKEN // 2}

    def build_workload(body, headers=frozendict(), connection_count=_REQUEST_CONNECTION_COUNT, **expected):
        request = encode_request(api, body, headers)
        return Workload(lambda: request, connection_count, make_header_check(**expected))

    def build_stream_workload(model, **expected):
        stream_body = build_body(api, build_history(api), model=model, stream=True)
        return build_workload(stream_body, connection_count=_STREAM_CONNECTION_COUNT, **expected)

    async def prepare_cached_workload(action, first_body, later_body, headers):
        headers = headers | create_account_headers()
        await send_requests(proxy_url, build_workload(first_body, headers, 1, action=action, attempt_count=2))
        return build_workload(later_body, headers, action=action)

    parameter_body = build_body(api, history, top_p=0.5)
    return {
        PASSTHROUGH: build_workload(body),
        **await prepare_retention_workloads(proxy_url, api, size_kb),
        "Translation": build_workload(build_body(api, history, model=translated_model), is_translated=True),
        "Cached compaction plan": await prepare_cached_workload("compact", earlier_body, body, window_headers),
        "Cached repair of a parameter": await prepare_cached_workload(
            "repair", parameter_body, parameter_body, {"x-reject": "top_p"}
        ),
        "Cached repair of every tool call id": await prepare_cached_workload(
            "repair", body, body, {"x-reject": "call_0"}
        ),
        "Compaction": Workload(
            lambda: encode_request(api, body, window_headers | create_account_headers()),
            _REQUEST_CONNECTION_COUNT,
            make_header_check("compact", attempt_count=2),
        ),
        PASSTHROUGH_STREAM: build_stream_workload(MODEL),
        TRANSLATED_STREAM: build_stream_workload(translated_model, is_translated=True),
    }


async def measure_api(upstream_url, api, options):
    """Return the median CPU milliseconds of each feature in `api` by its title."""
    print_progress(f"Measuring {api}")
    samples = defaultdict(list)
    async with run_proxy(upstream_url, _SETTINGS_TEMPLATE.format(url=upstream_url)) as proxy:
        workloads = await prepare_workloads(proxy.url, api, options.kilobytes)
        # The warm-up is not measured, because it includes lazy imports.
        for workload in workloads.values():
            await send_requests(proxy.url, workload)
        # The features alternate, so that machine noise affects all of them.
        for _ in range(options.rounds):
            for title, workload in workloads.items():
                samples[title].append(await measure_cpu_ms(proxy, workload, options.seconds))
    return {title: statistics.median(values) for title, values in samples.items()}


def print_results(cpu_ms_by_api):
    cells_by_title = defaultdict(lambda: dict.fromkeys(cpu_ms_by_api, ""))
    for api, cpu_ms_by_title in cpu_ms_by_api.items():
        for title, cpu_ms in cpu_ms_by_title.items():
            baseline = PASSTHROUGH_STREAM if title in (PASSTHROUGH_STREAM, TRANSLATED_STREAM) else PASSTHROUGH
            cell = format_number(cpu_ms)
            if title != baseline:
                cell += f" ({cpu_ms / cpu_ms_by_title[baseline]:.2f}x)"
            cells_by_title[title][api] = cell
    rows = [[title, *cells.values()] for title, cells in cells_by_title.items()]
    print_table(["CPU per request, ms", *map(str.capitalize, cpu_ms_by_api)], rows)


def main():
    parser = create_parser("features", __doc__)
    add_selection_option(parser, "--apis", MESSAGE_BUILDERS)
    parser.add_argument("--kilobytes", type=int, default=400, help="the size of the history (%(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the duration of each measurement (%(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="the measurements of each figure (%(default)s)")
    options = parser.parse_args()
    with run_static_upstream(find_upstream_error) as upstream_url:
        print_results({api: uvloop.run(measure_api(upstream_url, api, options)) for api in options.apis})


if __name__ == "__main__":
    main()
