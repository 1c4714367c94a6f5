"""Send the response to the client. This package sends nothing upstream and makes no recovery decision.

`SplicingResponder` combines the output of several attempts into one response. `PassthroughResponder` forwards one
attempt unchanged. Both implement `Responder` and write to a `ClientConnection`.
"""

from proxy.downstream.interfaces import ClientConnection, Responder, ResponseIds
from proxy.downstream.passthrough import PassthroughResponder
from proxy.downstream.splicing import SplicingResponder

__all__ = ["ClientConnection", "PassthroughResponder", "Responder", "ResponseIds", "SplicingResponder"]
