"""`ArgumentChecker` agrees with a full parse, but parses the arguments of a call only a few times."""

import json
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from proxy.core import jsonio
from proxy.protocol.argument_checker import ArgumentChecker, ArgumentState

STRINGS = st.text('a"\\{}[] ', max_size=6)
VALUES = st.recursive(STRINGS | st.integers(), lambda values: st.lists(values) | st.dictionaries(STRINGS, values))


@given(st.dictionaries(STRINGS, VALUES, max_size=3), st.integers(1, 5))
def test_arguments_are_valid_only_after_last_fragment(value, fragment_chars):
    arguments = json.dumps(value)
    checker = ArgumentChecker()
    fragments = []
    for start in range(0, len(arguments), fragment_chars):
        fragments.append(arguments[start : start + fragment_chars])
        is_valid = checker.check_fragments(fragments) is ArgumentState.VALID
        assert is_valid == ("".join(fragments) == arguments)
    assert checker.check_fragments([*fragments, " "]) is ArgumentState.VALID
    assert checker.check_fragments([*fragments, " ", "{}"]) is ArgumentState.MALFORMED


def test_check_after_each_fragment_parses_arguments_twice(monkeypatch):
    is_valid = Mock(wraps=jsonio.is_valid)
    monkeypatch.setattr(jsonio, "is_valid", is_valid)
    checker = ArgumentChecker()
    fragments = []
    for fragment in ['{"code": "', *["{}"] * 1000, '"}']:
        fragments.append(fragment)
        checker.check_fragments(fragments)
    assert checker.state is ArgumentState.VALID
    assert is_valid.call_count == 2
