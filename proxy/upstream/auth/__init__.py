"""Add a provider's credentials to a request. Each kind of credential has one `Authenticator`."""

from typing import Protocol

from proxy.routing.targets import Target
from proxy.upstream.auth.api_key import ApiKeyAuthenticator
from proxy.upstream.request import OutboundRequest


class Authenticator(Protocol):
    """The last step before a request is sent, so that a signature can cover the final path, headers and body."""

    async def authenticate_request(self, request: OutboundRequest, target: Target) -> OutboundRequest:
        """Return `request` with the credentials for `target`. This may wait for a token to be refreshed."""


_API_KEY_AUTHENTICATOR = ApiKeyAuthenticator()


def select_authenticator(target: Target) -> Authenticator | None:
    """Return the authenticator for `target`, or None if the proxy has no credential for it."""
    if target.key:
        return _API_KEY_AUTHENTICATOR
    return None
