"""Test how `[[errors]]` tables are validated and matched."""

import pytest

from proxy.classify import classify_error
from proxy.config import Settings, load_settings
from proxy.core.errors import StartupError

WARMUP_RULE = {"status": 400, "contains": "Cluster is warming up", "category": "overloaded"}


def get_category(tables, status, body):
    return classify_error(status, {}, body, 0, Settings(errors=tables).errors).category


@pytest.mark.parametrize(
    ("table", "status", "body", "is_match"),
    [
        (WARMUP_RULE, 422, "cluster is warming up", False),
        (WARMUP_RULE, 400, "cluster is cold", False),
        (WARMUP_RULE | {"status": [400, 422]}, 422, "CLUSTER IS\n warming up", True),
        (WARMUP_RULE, 400, '{"fault": {"why": "cluster is warming up"}}', True),
        (WARMUP_RULE, 200, {"error": {"code": 400, "message": "cluster is warming up"}}, True),
        (WARMUP_RULE | {"contains": "集群预热"}, 400, '{"odd": "\\u96c6\\u7fa4\\u9884\\u70ed"}', True),
        (WARMUP_RULE | {"contains": 'pool "a" (x+)'}, 400, '{"message": "pool \\"a\\" (x+)"}', True),
        (WARMUP_RULE | {"contains": "pre\u0301chauffage\u00a0en cours"}, 400, "Préchauffage en cours", True),
        ({"status": 418, "category": "overloaded"}, 418, "", True),
    ],
)
def test_rule_matches_by_status_and_normalized_text(table, status, body, is_match):
    assert (get_category([table], status, body) == "overloaded") is is_match


def test_first_matching_rule_decides():
    rules = [WARMUP_RULE, {"status": 400, "category": "quota"}]
    assert get_category(rules, 400, "cluster is warming up") == "overloaded"


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ('category = "quota"', "table 2: errors: needs status, contains or both"),
        ("status = 400", "table 2: errors.category: must be set"),
        ('status = 400\ncategory = "busy"', "errors.category: must be 'rate_limit'"),
        ('status = 400\ncategory = "truncated"', "must not be 'truncated'"),
        ('status = 4000\ncategory = "quota"', "errors.status: must be less than"),
        ('contains = " "\ncategory = "quota"', "errors.contains: must contain a letter"),
        ('contain = "x"\ncategory = "quota"', "did you mean errors.contains"),
    ],
)
def test_invalid_rule_is_reported_with_its_key(tmp_path, table, expected_message):
    file = tmp_path / "my.toml"
    file.write_text(f'[[errors]]\nstatus = 400\ncategory = "quota"\n[[errors]]\n{table}')
    with pytest.raises(StartupError, match=expected_message):
        load_settings(file, {"upstream": {"base_url": "http://127.0.0.1:1"}})
