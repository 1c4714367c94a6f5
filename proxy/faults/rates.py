"""Parse the argument of `--inject`."""

import math
from difflib import get_close_matches

from proxy.core.errors import StartupError
from proxy.faults.kinds import FAULT_KINDS

# The sum is rounded so that floating-point error cannot push rates that add up to 1 above it.
_SUM_DECIMAL_DIGITS = 9


def parse_fault_rates(text: str) -> dict[str, float]:
    """Parse `KIND=RATE,...` into a rate for each fault kind. Raise `StartupError` if `text` is invalid."""
    rates: dict[str, float] = {}
    for entry in text.split(","):
        kind, _, rate_text = entry.partition("=")
        kind = kind.strip()
        _validate_kind(kind)
        if kind in rates:
            raise StartupError(f"--inject names {kind} twice")
        rates[kind] = _parse_rate(kind, rate_text)
    total_rate = round(sum(rates.values()), _SUM_DECIMAL_DIGITS)
    if total_rate > 1:
        raise StartupError(
            f"--inject: the rates add up to {total_rate}, which is more than 1; an attempt gets at most one fault"
        )
    return rates


def _validate_kind(kind: str) -> None:
    if kind in FAULT_KINDS:
        return
    similar_kinds = get_close_matches(kind.lower(), FAULT_KINDS, n=1, cutoff=0.5)
    suggestion = f"; did you mean {similar_kinds[0]}?" if similar_kinds else "."
    raise StartupError(f"--inject: unknown kind {kind!r}{suggestion} The kinds are {', '.join(FAULT_KINDS)}")


def _parse_rate(kind: str, text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise StartupError(f"--inject: {kind} needs a rate from 0 to 1, as in {kind}=0.2, not {text!r}")
    return rate
