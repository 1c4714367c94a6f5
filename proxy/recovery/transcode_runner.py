"""Run the transcode jobs that a policy decision is waiting for."""

from collections.abc import Mapping

from msgspec.structs import replace

from proxy.policy import RecoveryState
from proxy.recovery.context import RequestContext
from proxy.transcoding import transcode_media
from proxy.transforms.media.audio_video import TranscodeJob

# The total time for all jobs of one request.
MAX_TRANSCODE_S = 120


async def run_transcode_jobs(
    context: RequestContext, state: RecoveryState, jobs: Mapping[bytes, TranscodeJob]
) -> RecoveryState:
    """Run `jobs` and cache their results. Return `state` with those results added."""
    now = context.budget.now
    context.status.report_delay()
    started_at = now()
    deadline = started_at + context.budget.compute_auxiliary_timeout_s(MAX_TRANSCODE_S - state.transcode_elapsed_s)
    results = {}
    # Start with the newest media. If time runs out, older media can be replaced with a text marker.
    for media_hash, job in reversed(list(jobs.items())):
        wait = context.tracer.begin_wait("transcoding", state.target, deadline - now())
        try:
            results[media_hash] = await transcode_media(job, deadline - now())
        finally:
            context.tracer.end_wait(wait)
        context.targets.get_pool_state(state.target).cache_content(media_hash, results[media_hash])
    return replace(
        state,
        transcode_results=state.transcode_results | results,
        transcode_elapsed_s=state.transcode_elapsed_s + now() - started_at,
    )
