"""Find the retained history that a request may need, and retain its response for later requests."""

from functools import partial

from proxy.core import jsonio
from proxy.core.errors import UnexpectedShapeError
from proxy.core.offload import run_cpu_bound
from proxy.policy import RecoveryState
from proxy.protocol.request import RequestBody
from proxy.protocol.server_history import DeliveredOutput, ItemKind, ServerHistoryApi, is_generated_id
from proxy.recovery.context import RequestContext
from proxy.results import HttpResponse
from proxy.routing.targets import Target
from proxy.transforms.expansion import Origin, RetainedHistory, RetainedTurn, can_store_history, has_stored_turn
from proxy.transforms.pipeline import attach_history
from proxy.transforms.variant import RequestVariant
from proxy.translation import select_target_api
from proxy.upstream.attempt import UpstreamAttempt
from proxy.upstream.http.compression import SUPPORTED_ENCODINGS, CorruptEncodingError, Decompressor
from proxy.upstream.stream import EventStream

_NO_FIELDS = b"{}"


def find_previous_turn(context: RequestContext, previous_id: str | None) -> RetainedTurn | None:
    """Return the turn with `previous_id`, if its entire history is retained."""
    if not previous_id:
        return None
    turn = context.services.state_store.history_store.find_turn(context.account_hash, previous_id)
    return turn if turn and turn.input_blocks is not None else None


async def attach_retained_history(
    context: RequestContext, variant: RequestVariant, previous_turn: RetainedTurn | None, fallbacks: tuple[Target, ...]
) -> RequestVariant:
    """Return the primary's `variant` with the history that is available to the request, if a target could need any."""
    body = variant.body
    api = body.api.server_history
    if api is None or not api.can_be_referenced(body.metadata):
        return variant
    store = context.services.state_store.history_store
    account = store.get_account(context.account_hash)
    if not (previous_turn or account.displaced_count or _may_lack_history(context, variant.target, fallbacks)):
        return variant
    history = RetainedHistory(
        previous_turn,
        is_complete=_has_complete_history(api, body, previous_turn),
        find_turn=partial(store.find_turn, context.account_hash),
        max_bytes=context.settings.server.limits.max_body_bytes,
        cost_bytes=account.size_bytes,
    )
    target = history.pin_key(variant.target)
    has_previous_turn = previous_turn is None or has_stored_turn(body, target, previous_turn)
    needs_expansion = not has_previous_turn or not can_store_history(body, target)
    if account.displaced_count and not needs_expansion:
        search_body = partial(api.may_have_item_references, body.raw)
        needs_expansion = await run_cpu_bound(body.field_edit_cost_bytes, search_body)
    if not needs_expansion:
        return RequestVariant(target, body, body, history=history)  # A healthy request's items are not parsed.
    variant = await run_cpu_bound(body.size_bytes + history.cost_bytes, partial(attach_history, variant, history))
    if not has_previous_turn and not variant.is_expanded:
        raise api.build_not_found_error()  # The history is too large to send.
    return variant


def create_turn_recorder(context: RequestContext, initial_state: RecoveryState) -> TurnRecorder | None:
    """Return a recorder for the request, or None if no later request can depend on its response."""
    body = context.request.body
    api = body.api.server_history
    if api is None or not api.can_be_referenced(body.metadata):
        return None
    if not body.is_generation and context.request.path.api_path not in api.other_paths:
        return None
    return TurnRecorder(context, api, initial_state)


def _has_complete_history(api: ServerHistoryApi, body: RequestBody, previous_turn: RetainedTurn | None) -> bool:
    if previous_turn is None and api.get_previous_id(body.metadata):
        return False
    return not api.has_untracked_history(body.metadata)


def _may_lack_history(context: RequestContext, primary: Target, fallbacks: tuple[Target, ...]) -> bool:
    """Return whether a later turn could go to a target that cannot resolve this response, or could need compaction."""
    upstream = primary.upstream
    if len(upstream.keys) > 1 or not can_store_history(context.request.body, primary):
        return True
    if not context.request.body.is_generation:  # Only generations fall back, but they can depend on this response.
        fallbacks = context.services.router.list_fallbacks(primary, context.options.fallback_model)
    if any(fallback.upstream != upstream for fallback in fallbacks):
        return True
    return context.settings.get_profile(primary.model).context_window is not None


class TurnRecorder:
    """Retains a request's turn from the bytes that the client receives.

    The turn is retained in the call that writes its last event, so the client cannot refer to it too early.
    """

    def __init__(self, context: RequestContext, api: ServerHistoryApi, initial_state: RecoveryState) -> None:
        self._context = context
        self._api = api
        self._history = initial_state.variant.history
        self._primary = initial_state.target
        self._collector = api.create_output_collector()
        self._state = initial_state
        self._attempt: UpstreamAttempt | None = None
        self._attempt_count = 0
        if self._history and _may_lack_history(context, self._primary, initial_state.untried_targets):
            context.connection.set_body_observer(self._observe_body)

    def record_attempt(self, state: RecoveryState, attempt: UpstreamAttempt) -> None:
        """Record that the responder is about to consume `attempt`."""
        self._state = state
        self._attempt = attempt
        self._attempt_count += 1
        if state.partial_text and self._api.is_stored(state.original.metadata):
            # No provider stores a spliced response as the client receives it.
            self._context.connection.set_body_observer(self._observe_body)

    def _observe_body(self, data: bytes) -> None:
        try:
            if output := self._collect_output(data):
                self._context.connection.set_body_observer(None)
                self._retain_turn(output)
        except UnexpectedShapeError, CorruptEncodingError:
            self._context.connection.set_body_observer(None)

    def _collect_output(self, data: bytes) -> DeliveredOutput | None:
        body = self._attempt.body if self._attempt else None
        if body is None or isinstance(body, EventStream):
            return self._collector.feed(data)
        if isinstance(body, HttpResponse) and not body.is_decoded:
            data = self._decode_content(data, dict(body.headers).get(b"content-encoding", b""))
        return self._api.parse_output(data)

    def _decode_content(self, data: bytes, encoding: bytes) -> bytes:
        if encoding not in SUPPORTED_ENCODINGS:
            return data
        content = bytearray()
        for chunk in Decompressor(encoding).feed(data):
            content += chunk
            if len(content) > self._context.settings.server.limits.max_body_bytes:
                raise UnexpectedShapeError("the decoded response exceeds server.limits.max_body_mb")
        return bytes(content)

    def _retain_turn(self, output: DeliveredOutput) -> None:
        context = self._context
        request = context.request.body
        is_referenceable = request.is_generation and self._api.is_stored(request.metadata)
        items = output.items
        if not is_referenceable:
            items = [item for item in items if self._api.get_item_kind(item) is ItemKind.COMPACTION]
        item_keys = [key for item in items if (key := self._api.get_item_key(item))]
        if not is_referenceable and not item_keys:
            return

        turn = self._build_turn(output)
        is_at_primary = turn.origin is not None and turn.origin.find_key_index(self._primary) is not None
        is_resolvable = is_at_primary and (turn.is_stored or not is_referenceable)
        # Every request to a translated primary is searched for references, so its turns need not cause a search.
        is_displaced = not is_resolvable and can_store_history(request, self._primary)
        keys = [output.response_id, *item_keys] if is_referenceable else item_keys
        max_bytes = context.settings.server.limits.max_history_bytes
        state_store = context.services.state_store
        state_store.history_store.add_turn(context.account_hash, turn, keys, max_bytes, is_displaced=is_displaced)
        if is_referenceable and not self._was_stored_upstream() and not is_generated_id(output.response_id):
            # After eviction, this id must not go to a provider that could ignore it.
            state_store.record_stored_response(context.account_hash, output.response_id, stored=None)

    def _build_turn(self, output: DeliveredOutput) -> RetainedTurn:
        assert self._attempt is not None
        request = self._context.request.body
        target = self._state.target
        parent = self._history.previous_turn if self._history else None
        input_blocks = None
        if _has_complete_history(self._api, request, parent):
            store = self._context.services.state_store.history_store
            input_blocks = store.split_into_blocks(self._context.account_hash, request.history_bytes)
        is_unspliced = self._attempt_count == 1 and self._attempt.response.id in (None, output.response_id)
        return RetainedTurn(
            parent,
            input_blocks,
            self._merge_inherited_fields(parent),
            jsonio.dumps(output.items),
            origin=None if select_target_api(request, target.upstream.apis) else Origin.from_target(target),
            is_stored=is_unspliced and self._was_stored_upstream(),
        )

    def _was_stored_upstream(self) -> bool:
        assert self._attempt is not None
        prepared = self._attempt.prepared
        return prepared.translator is None and self._api.is_stored(prepared.body.metadata)

    def _merge_inherited_fields(self, parent: RetainedTurn | None) -> bytes:
        """Return the fields that later turns inherit. They are the parent's own object if they are unchanged."""
        parent_fields = parent.inherited_fields if parent else _NO_FIELDS
        if not self._api.inherited_fields:
            return parent_fields
        fields = self._context.request.body.fields
        own_fields = {name: fields[name] for name in self._api.inherited_fields if name in fields}
        merged_fields = jsonio.dumps(jsonio.loads(parent_fields) | own_fields)
        return parent_fields if merged_fields == parent_fields else merged_fields
