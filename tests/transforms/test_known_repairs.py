"""A cached repair may come from a replica of a newer release. A repair that this release cannot apply is ignored."""

import pytest

from proxy.transforms.repairs import Repair, apply_repair, apply_repairs, get_tool_names_by_alias, is_known_repair
from tests.support.histories import build_request_body

UNKNOWN_REPAIRS = [
    Repair("rule_from_a_newer_release"),
    Repair("developer_role", "unexpected detail"),
    Repair("tool_names", "64:lowercase"),
    Repair("tool_names", "0"),
    Repair("tool_names", "64", is_post_translation=True),
    Repair("call_ids", ""),
    Repair("refused_reasoning", "2-5"),
    Repair("unreadable_documents", "document<12"),
    Repair("schema_keywords", "type"),
    Repair("thinking_mode", "interleaved"),
    Repair("effort", "high"),
]


@pytest.mark.parametrize(
    "repair",
    [
        Repair("developer_role"),
        Repair("developer_role", is_post_translation=True),
        Repair("unreadable_documents", "document#0123456789abcdef"),
        Repair("refused_attachments", "audio"),
        Repair("refused_attachments", "image/svg"),
        Repair("unknown_fields", "*.cache_control"),
        Repair("unknown_fields", "function_call.status"),
        Repair("refused_reasoning", "0"),
        Repair("call_ids", "9"),
        Repair("call_ids", "40"),
        Repair("tool_names", "128"),
        Repair("schema_keywords", "top"),
        Repair("schema_keywords", "$ref"),
        Repair("schema_keywords", "format=uri"),
        Repair("thinking_mode", "adaptive"),
        Repair("effort", "xhigh>high"),
        Repair("effort", "low>"),
    ],
    ids=str,
)
def test_repair_with_supported_detail_is_known(repair):
    assert is_known_repair(repair)


@pytest.mark.parametrize("repair", UNKNOWN_REPAIRS, ids=str)
def test_repair_with_unsupported_name_or_detail_is_ignored(repair):
    request = build_request_body("chat", [{"role": "developer", "content": "Be brief."}])
    assert not is_known_repair(repair)
    assert apply_repair(request, repair) is request
    assert get_tool_names_by_alias(request, [repair]) == {}


def test_unknown_repairs_do_not_prevent_a_known_repair():
    request = build_request_body("chat", [{"role": "developer", "content": "Be brief."}])
    repaired = apply_repairs(request, [*UNKNOWN_REPAIRS, Repair("developer_role")])
    assert repaired.items[-1] == {"role": "system", "content": "Be brief."}
