"""Inject seeded faults between the recovery loop and a real upstream, to test an agent against them (`--inject`).

A fault replaces the sending of one attempt, and returns a response in the upstream's API. Parsing, translation,
classification and recovery therefore run exactly as they do for a real failure. `kinds` is the table of faults, and
`injector` selects the fault for each attempt.
"""

from proxy.faults.injector import FaultInjection
from proxy.faults.rates import parse_fault_rates

__all__ = ["FaultInjection", "parse_fault_rates"]
