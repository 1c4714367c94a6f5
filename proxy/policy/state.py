"""The value that the recovery loop passes from one attempt to the next."""

from msgspec import Struct
from msgspec.structs import replace

from proxy.protocol.request import RequestBody
from proxy.routing.targets import Target
from proxy.splice import OverlapFilter
from proxy.transforms.batching import Batch
from proxy.transforms.continuation import REGENERATE_STYLE, USER_TURN_STYLE
from proxy.transforms.media.audio_video import TranscodeResult
from proxy.transforms.variant import NO_CONTINUATION, Continuation, RequestVariant


class RecoveryState(Struct, frozen=True):
    """What the next attempt sends, and which targets remain after it."""

    original: RequestBody  # The client's body, with the defaults from the settings.
    variant: RequestVariant  # The target and edits of the next attempt.
    untried_targets: tuple[Target, ...] = ()  # The remaining targets, in the order of the fallback chain.
    # The variants of earlier targets that may be retried when their backoff ends.
    deferred_variants: tuple[RequestVariant, ...] = ()
    batch: Batch | None = None  # The batch, if the request is sent in parts. `variant` is then one part.
    continuation: Continuation = NO_CONTINUATION
    # The audio and video that were transcoded for this request, by hash. The shared cache may have evicted them.
    transcode_results: frozendict[bytes, TranscodeResult] = frozendict()
    transcode_elapsed_s: float = 0

    @property
    def target(self) -> Target:
        return self.variant.target

    @property
    def partial_text(self) -> str:
        """The text that the next attempt must continue. It is empty if the response starts from the beginning."""
        return self.continuation.partial_output.text

    @property
    def uses_prefill(self) -> bool:
        """Whether the next attempt ends with an assistant message that holds `partial_text`."""
        return bool(self.partial_text) and self.continuation.style not in (USER_TURN_STYLE, REGENERATE_STYLE)

    @property
    def is_edited(self) -> bool:
        return bool(self.partial_text) or self.variant.is_edited

    def edit_variant(self, **fields: object) -> RecoveryState:
        """Return this state with the given `fields` of its variant replaced."""
        return replace(self, variant=replace(self.variant, **fields))

    def create_overlap_filter(self) -> OverlapFilter | None:
        """Return a filter that removes `partial_text` where the next response repeats it, or None if there is none."""
        if not self.partial_text:
            return None
        is_regenerated = self.continuation.style == REGENERATE_STYLE
        return OverlapFilter(self.partial_text, is_prefilled=self.uses_prefill, is_regenerated=is_regenerated)
