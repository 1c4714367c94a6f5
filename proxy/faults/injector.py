"""Select the fault for each attempt.

Each request has its own random number generators, seeded with the global seed and the request's arrival index. The
faults of one request therefore depend neither on the retries of other requests nor on how their attempts interleave.
"""

import itertools
import random

from proxy.config import Settings
from proxy.core.enums import FailureCategory
from proxy.core.jsonio import Json
from proxy.faults.context import FaultContext
from proxy.faults.kinds import FAULT_KINDS
from proxy.protocol.request import RequestBody
from proxy.protocol.response import ParsedResponse
from proxy.routing.targets import Target
from proxy.upstream.http.client import UpstreamResponse
from proxy.upstream.injection import Fault, FaultInjector, SendRequest


class FaultInjection:
    """The configuration from `--inject`, `--seed` and `--no-recovery`. A settings reload does not change it."""

    def __init__(self, rates: dict[str, float], *, seed: int = 0, is_recovery_enabled: bool = True) -> None:
        self.rates = rates  # The probability of each fault kind for one attempt.
        self.seed = seed
        self.is_recovery_enabled = is_recovery_enabled
        self._request_indexes = itertools.count()

    def __str__(self) -> str:
        recovery_state = "on" if self.is_recovery_enabled else "OFF"
        if not self.rates:
            return f"injecting nothing; recovery is {recovery_state}"
        rates = ",".join(f"{kind}={rate:g}" for kind, rate in self.rates.items())
        return f"injecting {rates} with seed {self.seed}; recovery is {recovery_state}"

    @property
    def summary(self) -> Json:
        """The configuration as it appears in logs and admin responses."""
        return {"inject": self.rates, "recovery": self.is_recovery_enabled}

    def create_injector(self, settings: Settings) -> FaultInjector:
        """Return the injector for the next request in order of arrival."""
        request_seed = f"{self.seed} {next(self._request_indexes)}"
        return _RequestFaultInjector(self.rates, request_seed, settings)


class _RequestFaultInjector:
    """The `FaultInjector` of one request."""

    def __init__(self, rates: dict[str, float], seed: str, settings: Settings) -> None:
        self._rates = rates
        self._settings = settings
        self._main_random = random.Random(seed)
        # The number of probes depends on timing, so auxiliary requests must not advance the main generator. Changing
        # the suffix would change the faults that an existing `--seed` reproduces.
        self._auxiliary_random = random.Random(f"{seed} aside")
        self._has_main_attempt = False

    def sample_fault(self, target: Target, *, is_auxiliary: bool) -> Fault | None:
        is_first_attempt = not is_auxiliary and not self._has_main_attempt
        if is_first_attempt:
            self._has_main_attempt = True
        if target.is_fallback:  # A fallback represents a healthy provider.
            return None
        generator = self._auxiliary_random if is_auxiliary else self._main_random
        kind = self._select_kind(generator.random())
        if kind is None:
            return None
        if is_first_attempt or FAULT_KINDS[kind].is_outage:
            return _SampledFault(kind, generator.random(), self._settings)
        return None

    def _select_kind(self, random_fraction: float) -> str | None:
        """Return the kind whose interval contains `random_fraction`. The intervals follow `FAULT_KINDS` in order."""
        remainder = random_fraction
        for kind in FAULT_KINDS:
            remainder -= self._rates.get(kind, 0)
            if remainder < 0:
                return kind
        return None


class _SampledFault:
    """The `Fault` of one attempt."""

    def __init__(self, kind: str, random_fraction: float, settings: Settings) -> None:
        self._kind = kind
        self._random_fraction = random_fraction
        self._settings = settings

    async def send(
        self, client_request: RequestBody, upstream_request: RequestBody, send_request: SendRequest
    ) -> UpstreamResponse:
        self._context = FaultContext(
            client_request, upstream_request, send_request, self._settings, self._random_fraction
        )
        return await FAULT_KINDS[self._kind].handler(self._context)

    def get_injected_kind(self, response: ParsedResponse) -> str | None:
        if not self._context.was_injected:
            return None
        is_truncation = FAULT_KINDS[self._kind].category is FailureCategory.TRUNCATED
        if is_truncation and not response.is_truncated:
            return None  # The response finished within the lowered output limit.
        return self._kind
