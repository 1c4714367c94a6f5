"""Reduce a request's images, video and audio to the provider's limits."""

from msgspec.structs import replace

from proxy.core.enums import Action
from proxy.policy.context import DecisionContext, PolicyContext
from proxy.policy.decisions import CacheConstraint, CacheContent, NextAttempt, Prerequisite, Proposal, define_strategy
from proxy.transforms.constraints import MediaConstraint
from proxy.transforms.media.audio_video import AudioVideoTransform
from proxy.transforms.media.images import ImageTransform
from proxy.transforms.media.limits import MediaLimits, compute_limits_for_body, estimate_limits, get_reported_limits
from proxy.transforms.pipeline import apply_variant_edits

# A body with inline media contains one of these. Audio and files can be base64 without that label.
_MEDIA_MARKERS = ("base64", "audio", "video", "file_data")
# Later turns are about as large as the rejected request, or larger.
_MIN_LATER_TURN_FRACTION = 0.9
_NO_LIMITS = MediaLimits()


@define_strategy(Action.SHRINK_MEDIA)
def shrink_media(context: DecisionContext) -> Proposal:
    """Apply the limits that the error reports, or estimated limits if it reports none."""
    body = context.variant.repaired_body
    limits = get_reported_limits(body, context.details)
    if limits == _NO_LIMITS:
        return _shrink_for_this_request(context, estimate_limits(body, context.details.media_kind))
    if context.details.is_request_specific:
        return _shrink_for_this_request(context, limits)
    return _add_constraint(_apply_limits(context, limits), MediaConstraint(limits))


@define_strategy(Action.SHRINK_MEDIA)
def shrink_media_to_fit_body(context: DecisionContext) -> Proposal:
    """Shrink the attachments of a body that is too large, if they are most of it."""
    limits = compute_limits_for_body(apply_variant_edits(context.variant), context.details.max_bytes)
    return _shrink_for_this_request(context, limits) if limits else None


def apply_media_constraint(context: PolicyContext, constraint: MediaConstraint) -> Proposal:
    """Apply cached limits, and reuse the attachments that earlier turns have shrunk."""
    if not constraint.limits.max_images and not any(map(context.variant.unedited_body.may_contain, _MEDIA_MARKERS)):
        return None
    return _apply_limits(context, constraint.limits)


def _shrink_for_this_request(context: DecisionContext, limits: MediaLimits) -> Proposal:
    """Apply `limits` without caching them. Later turns only reuse the shrunk attachments."""
    min_request_bytes = int(_MIN_LATER_TURN_FRACTION * context.variant.unedited_body.size_bytes)
    return _add_constraint(_apply_limits(context, limits), MediaConstraint(_NO_LIMITS, min_request_bytes))


def _add_constraint(proposal: Proposal, constraint: MediaConstraint) -> Proposal:
    if not isinstance(proposal, NextAttempt):
        return proposal
    return replace(proposal, effects=(*proposal.effects, CacheConstraint(constraint)))


def _apply_limits(context: PolicyContext, limits: MediaLimits) -> Proposal:
    state = context.state
    variant = context.variant
    if variant.media_limits:
        limits = limits.merge(variant.media_limits)
    audio_video = AudioVideoTransform(limits, context.target.find_cached, state.transcode_results)
    body = audio_video.transform_request(variant.unedited_body)
    if audio_video.jobs:
        return Prerequisite(audio_video.jobs)
    max_decoded_pixels = context.settings.server.limits.max_megapixels * 1e6
    images = ImageTransform(limits, context.target.find_cached, max_decoded_pixels, context.client.is_cancelled)
    items = images.transform_request(body).items
    if items == variant.body.items:
        return audio_video.stop_reason
    state = state.edit_variant(body=variant.body.replace_items(items), media_limits=limits)
    return NextAttempt(state, effects=(CacheContent(images.shrunk_images),))
