"""State that is shared between requests. Each value is shared only with the requests that it is evidence about.

- `TargetState` belongs to one account, model and endpoint. It holds the rate limiter and the cached constraints.
- `ModelHealth` belongs to one model at one provider, for all accounts. It holds the circuit breaker and latencies.
- `StateStore` owns both, and the caches. Every collection in it is bounded.
- `replication` shares the values that contain no conversation content with other replicas, through Redis.

Other packages may read these objects' attributes, but change them only through their methods.
"""

from proxy.state.model_health import ModelHealth
from proxy.state.store import StateStore
from proxy.state.target_state import TargetState

__all__ = ["ModelHealth", "StateStore", "TargetState"]
