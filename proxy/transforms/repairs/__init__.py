"""Repair a request that a provider rejected as invalid, with the smallest edit that preserves its meaning.

`rules` has one `RepairRule` for each kind of rejection. A rule matches error messages loosely. That is safe because
its edit returns the same request object unless the request really has the defect. A `Repair` is a rule's name plus one
detail from the error, such as a field name. Applying a repair is a pure function of the request, so every later turn
of a conversation starts with the same bytes.
"""

from collections.abc import Iterable
from typing import TypeGuard

from proxy.classify import Failure
from proxy.protocol.api import UpstreamApi
from proxy.protocol.request import RequestBody
from proxy.transforms.repairs.rule import Repair, RepairRule, RepairScope
from proxy.transforms.repairs.rules import REPAIR_RULES
from proxy.transforms.repairs.tool_calls import build_tool_aliases

__all__ = [
    "REPAIR_RULES",
    "Repair",
    "RepairRule",
    "RepairScope",
    "apply_repair",
    "apply_repairs",
    "find_matching_rules",
    "get_tool_names_by_alias",
    "is_known_repair",
    "is_repairable",
    "sort_repairs",
]

_RULES_BY_NAME = frozendict({rule.name: rule for rule in REPAIR_RULES})
_RULE_INDEXES_BY_NAME = frozendict({rule.name: index for index, rule in enumerate(REPAIR_RULES)})


def find_matching_rules(failure: Failure) -> list[RepairRule]:
    """Return the rules that match `failure`, in the order of `REPAIR_RULES`."""
    return [rule for rule in REPAIR_RULES if rule.matches_failure(failure)]


def is_known_repair(repair: Repair) -> bool:
    """Return whether this release has the rule that `repair` names, and can apply its detail.

    Replicas share cached repairs, so a repair may come from a newer release that has more rules.
    """
    rule = _RULES_BY_NAME.get(repair.rule_name)
    if rule is None:
        return False
    if repair.is_post_translation and not rule.can_follow_translation:
        return False
    return rule.supports_detail(repair.detail)


def is_repairable(request: RequestBody[UpstreamApi]) -> TypeGuard[RequestBody]:
    """Return whether the API of `request` has a history editor, which is all that the rules need from a `ClientApi`."""
    return request.api.history_editor is not None


def apply_repair(request: RequestBody, repair: Repair) -> RequestBody:
    """Return the repaired request, or `request` itself if it lacks the defect or `repair` is unknown."""
    if not is_known_repair(repair):
        return request
    return _RULES_BY_NAME[repair.rule_name].edit(request, repair.detail)


def apply_repairs(request: RequestBody, repairs: Iterable[Repair]) -> RequestBody:
    """Apply the known `repairs` in table order, so that the result does not depend on which rejection came first."""
    for repair in sort_repairs(repairs):
        request = _RULES_BY_NAME[repair.rule_name].edit(request, repair.detail)
    return request


def sort_repairs(repairs: Iterable[Repair]) -> list[Repair]:
    """Return the known `repairs` in the order of `REPAIR_RULES`."""
    return sorted(filter(is_known_repair, repairs), key=_get_rule_index)


def get_tool_names_by_alias(request: RequestBody, repairs: Iterable[Repair]) -> dict[str, str]:
    """Return the client's name for each tool of `request` that `repairs` rename, keyed by the alias."""
    names_by_alias = {}
    for repair in repairs:
        if repair.rule_name == "tool_names" and is_known_repair(repair):
            for name, alias in build_tool_aliases(request, max_length=int(repair.detail)).items():
                names_by_alias[alias] = name
    return names_by_alias


def _get_rule_index(repair: Repair) -> int:
    return _RULE_INDEXES_BY_NAME[repair.rule_name]
