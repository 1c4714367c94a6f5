"""The table of faults that `--inject` accepts."""

from typing import NamedTuple

from proxy.core.enums import FailureCategory
from proxy.faults import invalid_responses, outages, rejections, streams
from proxy.faults.context import FaultHandler
from proxy.faults.rejections import create_rejection_handler
from proxy.faults.streams import create_stream_handler


class FaultKind(NamedTuple):
    """One row of `FAULT_KINDS`."""

    category: FailureCategory  # The category that the recovery loop assigns to the fault.
    handler: FaultHandler
    # An outage can affect any attempt, so it is permanent at a rate of 1. Any other fault affects only the first
    # attempt of a request: a provider does not reject a repaired request again, and a response that is truncated on
    # every attempt never completes.
    is_outage: bool = False


# The order of the rows determines which faults a seed selects.
FAULT_KINDS = frozendict(
    rate_limit=FaultKind(FailureCategory.RATE_LIMIT, outages.RATE_LIMIT.reject_request, is_outage=True),
    overloaded=FaultKind(FailureCategory.OVERLOADED, outages.OVERLOADED.reject_request, is_outage=True),
    server_error=FaultKind(FailureCategory.SERVER_ERROR, outages.SERVER_ERROR.reject_request, is_outage=True),
    network=FaultKind(FailureCategory.NETWORK, outages.refuse_connection, is_outage=True),
    timeout=FaultKind(FailureCategory.TIMEOUT, outages.wait_forever, is_outage=True),
    quota=FaultKind(FailureCategory.QUOTA, outages.QUOTA.reject_request, is_outage=True),
    context_overflow=FaultKind(
        FailureCategory.CONTEXT_OVERFLOW, create_rejection_handler(rejections.build_context_overflow_error)
    ),
    output_limit=FaultKind(FailureCategory.OUTPUT_LIMIT, create_rejection_handler(rejections.build_output_limit_error)),
    media_too_large=FaultKind(
        FailureCategory.MEDIA_TOO_LARGE, create_rejection_handler(rejections.build_image_size_error)
    ),
    unsupported_parameter=FaultKind(
        FailureCategory.UNSUPPORTED_PARAMETER, create_rejection_handler(rejections.build_parameter_error)
    ),
    truncated=FaultKind(FailureCategory.TRUNCATED, invalid_responses.truncate_response),
    bad_reply=FaultKind(FailureCategory.INVALID_RESPONSE, invalid_responses.return_empty_response),
    stream_reset=FaultKind(FailureCategory.NETWORK, create_stream_handler(streams.reset_connection)),
    stream_eof=FaultKind(FailureCategory.NETWORK, create_stream_handler(streams.close_stream)),
    stream_error=FaultKind(FailureCategory.OVERLOADED, create_stream_handler(streams.send_error_event)),
    stream_stall=FaultKind(FailureCategory.TIMEOUT, create_stream_handler(streams.stall_stream)),
)
