"""Check the arguments of a streamed tool call repeatedly, in time that is linear in their length.

Some servers repeat a call's name or a finish reason with every fragment, and each of those requires a check.
"""

import re
from collections import Counter
from enum import Enum, auto

from proxy.core import jsonio

# The second character of an escape is missing if it is in the next fragment.
_STRUCTURAL_TOKEN = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_DEPTH_CHANGES = {"{": 1, "[": 1, "}": -1, "]": -1}


class ArgumentState(Enum):
    """Whether the arguments so far are a JSON value."""

    BLANK = auto()
    VALID = auto()
    TRUNCATED = auto()
    MALFORMED = auto()


class ArgumentChecker:
    """A checker parses the arguments of one call when they are first checked, and again when their value closes."""

    def __init__(self) -> None:
        self.state = ArgumentState.BLANK
        self._has_value_ended = False  # any further text makes the arguments malformed
        self._checked_fragment_count = 0
        self._scanned_fragment_count = 0
        self._depth = 0
        self._is_inside_string = False
        self._pending_escape = ""

    def check_fragments(self, fragments: list[str]) -> ArgumentState:
        """Return the state of `fragments`, which must start with the fragments of the previous call."""
        new_text = "".join(fragments[self._checked_fragment_count :])
        self._checked_fragment_count = len(fragments)
        if not new_text.strip():
            return self.state
        if self._has_value_ended:
            self.state = ArgumentState.MALFORMED
        elif self.state is ArgumentState.BLANK:
            self.state = _parse_state("".join(fragments))
            self._has_value_ended = self.state is ArgumentState.VALID
        elif not self._is_value_open(fragments):
            self.state = _parse_state("".join(fragments))
            self._has_value_ended = self.state is not ArgumentState.TRUNCATED
        return self.state

    def _is_value_open(self, fragments: list[str]) -> bool:
        """Scan the new `fragments`, and return whether they end inside a string, an array or an object."""
        text = self._pending_escape + "".join(fragments[self._scanned_fragment_count :])
        self._scanned_fragment_count = len(fragments)
        self._pending_escape = ""
        for token in _STRUCTURAL_TOKEN.findall(text):
            if token == "\\":
                self._pending_escape = token
            elif token == '"':
                self._is_inside_string = not self._is_inside_string
            elif not self._is_inside_string:
                self._depth += _DEPTH_CHANGES.get(token, 0)
        return self._is_inside_string or self._depth > 0


class CallChecks:
    """The checkers of all tool calls of one response. A check of all calls examines only those that have changed."""

    def __init__(self, fragments_by_key: dict[object, list[str]]) -> None:
        self.changed_keys: set[object] = set()  # the owner of `fragments_by_key` adds the key of each new fragment
        self._fragments_by_key = fragments_by_key
        self._checkers_by_key: dict[object, ArgumentChecker] = {}
        self._state_counts: Counter[ArgumentState] = Counter()
        self._has_checked_all_calls = False

    def check_call(self, call_key: object) -> ArgumentState:
        """Return the state of the arguments under `call_key`."""
        checker = self._checkers_by_key.get(call_key)
        if checker is None:
            checker = self._checkers_by_key[call_key] = ArgumentChecker()
        else:
            self._state_counts[checker.state] -= 1
        state = checker.check_fragments(self._fragments_by_key.get(call_key, []))
        self._state_counts[state] += 1
        return state

    def check_all_calls(self) -> set[ArgumentState]:
        """Return each state that the arguments of at least one call have."""
        if not self._has_checked_all_calls:
            # A checker that has seen a part of an unclosed value cannot tell truncated from malformed. New ones can.
            self._has_checked_all_calls = True
            self._checkers_by_key.clear()
            self._state_counts.clear()
        while self.changed_keys:
            self.check_call(self.changed_keys.pop())
        return {state for state, call_count in self._state_counts.items() if call_count}

    def remove_call(self, call_key: object) -> None:
        """Remove the fragments and the state under `call_key`."""
        self._fragments_by_key.pop(call_key, None)
        if checker := self._checkers_by_key.pop(call_key, None):
            self._state_counts[checker.state] -= 1


def _parse_state(arguments: str) -> ArgumentState:
    if jsonio.is_valid(arguments):
        return ArgumentState.VALID
    return ArgumentState.TRUNCATED if jsonio.is_truncated(arguments) else ArgumentState.MALFORMED
