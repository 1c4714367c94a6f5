"""Every released enum value still exists. `auto()` derives a value from its identifier, so a rename changes it."""

from typing import get_args

import pytest

from proxy.classify.media_limits import MediaKind
from proxy.core.enums import Action, FailureCategory, Outcome, StopReason
from proxy.core.trace import DELIVER, DROP, HOLD, PART, STOP, SUMMARIZE, WaitKind
from proxy.faults.kinds import FAULT_KINDS
from proxy.server.admin.model_status import ModelStatus
from proxy.splice.overlap import OverlapResult
from proxy.transforms.repairs import REPAIR_RULES
from tests.compatibility.names import find_missing_names

RELEASED_VALUES = {
    "categories": """
        rate_limit overloaded server_error network timeout quota model_unavailable output_limit context_overflow
        media_too_large payload_too_large unsupported_parameter unsupported_content invalid_history truncated
        bad_reply auth content_filter invalid_request
    """,
    "actions": "retry fallback compact shrink_media clamp repair escalate continue resume hedge probe",
    "stop_reasons": """
        no_remedy disabled deliberate_limit not_replayable server_held_history not_spliceable client_compacts
        not_translatable max_retries max_attempts max_continuations max_reactive_compact max_recovery wait_budget
        token_budget caller_timeout does_not_fit no_ffmpeg not_transcodable too_many_parts output_cap no_progress
        fails_alone repeat proxy_refused proxy_error shutdown caller_gone
    """,
    "outcomes": "clean recovered passed exhausted",
    "step_decisions": "deliver part stop hold summarise drop",
    "overlap_results": "verified unverified restarted ambiguous",
    "wait_kinds": "call backoff gate breaker transcoding",
    "model_states": "breaker_open failing paced unsteady normal unknown",
    "media_kinds": "image video audio",
    "fault_kinds": """
        rate_limit overloaded server_error network timeout quota context_overflow output_limit media_too_large
        unsupported_parameter truncated bad_reply stream_reset stream_eof stream_error stream_stall
    """,
    "repair_rules": """
        unreadable_documents image_types images_in_results refused_attachments unknown_fields refused_reasoning
        missing_reasoning missing_signatures empty_lists blank_content tool_pairs call_ids item_ids old_arguments
        lone_surrogates developer_role late_instructions adjacent_user_turns content_as_strings cache_marks
        repeated_tools tool_names schema_keywords thinking_mode unfinished_turn effort
    """,
}

CURRENT_VALUES = {
    "categories": FailureCategory,
    "actions": Action,
    "stop_reasons": StopReason,
    "outcomes": Outcome,
    "step_decisions": (DELIVER, PART, STOP, HOLD, SUMMARIZE, DROP),
    "overlap_results": OverlapResult,
    "wait_kinds": get_args(getattr(WaitKind, "__value__", WaitKind)),
    "model_states": ModelStatus,
    "media_kinds": MediaKind,
    "fault_kinds": FAULT_KINDS,
    "repair_rules": [rule.name for rule in REPAIR_RULES],
}


@pytest.mark.parametrize("enum_name", RELEASED_VALUES)
def test_released_enum_values_exist(enum_name):
    assert not find_missing_names(RELEASED_VALUES[enum_name], CURRENT_VALUES[enum_name])
